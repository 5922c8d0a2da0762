PYTHON ?= python3
BIN := .venv/bin
SHOWN := variance_preserving geometric_brownian masking uniform

.PHONY: demo test sweep builds gpu lint benchmarks kernels gallery check-install

demo: .venv/core
	$(BIN)/dmmc demo

test: .venv/dev .venv/examples
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

sweep: .venv/dev .venv/examples
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal --all-cases -m thinned

builds: .venv/dev
	$(BIN)/python tests/triton_builds.py --all

gpu: .venv/dev
	$(BIN)/python -m benchmarks.gpu

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmarks: .venv/benchmarks
	$(BIN)/python -m benchmarks

kernels: .venv/core
	for name in $(SHOWN); do \
	  $(BIN)/python -c "import dmmc; print(dmmc.compile(dmmc.processes.$$name()).source('triton'), end='')" \
	    > kernels/$$name.py || exit 1; \
	done

gallery: .venv/core
	$(BIN)/python docs/gallery.py

check-install:
	PYTHON=$(PYTHON) tests/check_install.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/dev .venv/examples .venv/benchmarks: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[$(@F)]"
	touch $@
