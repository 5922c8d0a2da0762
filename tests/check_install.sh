#!/usr/bin/env bash
# Installs dmmc from a wheel built here, and from this repository's last commit, each into a new virtual environment
# outside the checkout, and runs `dmmc demo` there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH

check() {
  local place=$scratch/$1
  mkdir "$place"
  "$python" -m venv "$place/env"
  "$place/env/bin/python" -m pip install --quiet "$2"
  (cd "$place" && DMMC_CACHE=$place/cache env/bin/dmmc demo && test -s dmmc-demo.png)
  rm -rf "$place" # torch is large
  echo "dmmc demo ran, installed from $1."
}

"$python" -m venv "$scratch/builder"
"$scratch/builder/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$scratch/dist" "$checkout"
check wheel "$scratch"/dist/dmmc-*.whl
check git "git+file://$checkout"
