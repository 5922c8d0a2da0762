"""The `dmmc` command. Each subcommand imports what it needs, so that `show` does not wait for torch."""

from __future__ import annotations

import argparse
import io
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dmmc
from dmmc.errors import Error


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status: 1 for a refusal, 2 for bad usage."""
    try:
        arguments = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every console can encode a formula
    try:
        arguments.run(arguments)
    except (Error, OSError) as error:
        print("dmmc:", *str(error).split(), file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dmmc", description="The denoising Markov model compiler.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    demo = commands.add_parser("demo", help="derive, train and sample geometric Brownian motion")
    demo.add_argument("-o", "--output", type=Path, default="dmmc-demo.png", help="default: %(default)s")
    demo.add_argument("--seed", type=int, default=0, help="of the data, the training and the samples")
    demo.set_defaults(run=_demo)

    show = commands.add_parser("show", help="print a generator's derivation, or write it as LaTeX or HTML")
    show.add_argument("spec", help="spec.py, spec.py:name, or a name from dmmc.processes")
    show.add_argument("-o", "--output", type=Path, help="a .tex or .html file to write, in place of printing")
    show.set_defaults(run=_show)

    check = commands.add_parser("check", help="test a generator numerically; the exit status is 1 if a test fails")
    check.add_argument("spec", help="as for show")
    check.set_defaults(run=_check)

    export = commands.add_parser("compile", help="write a generator's model as a package that runs without dmmc")
    export.add_argument("spec", help="as for show")
    export.add_argument("-o", "--output", type=Path, required=True, help="the package's folder")
    export.add_argument("--predict", help="what the network returns, as in dmmc.compile")
    export.add_argument("--objective", default="auto", help="as in dmmc.compile")
    export.add_argument("--t-min", type=float, help="the earliest time that training covers")
    export.set_defaults(run=_compile)
    return parser


def _demo(arguments: argparse.Namespace) -> None:
    _check_output(arguments.output, ".png", ".pdf", ".svg")
    from dmmc import demo

    demo.run(arguments.output, arguments.seed)


def _show(arguments: argparse.Namespace) -> None:
    if arguments.output is None:
        print(dmmc.derive(_generator(arguments.spec)).text())
    else:
        _check_output(arguments.output, ".tex", ".html")
        derivation = dmmc.derive(_generator(arguments.spec))
        content = derivation.document() if arguments.output.suffix.lower() == ".tex" else derivation.html()
        arguments.output.write_text(content, encoding="utf-8")


def _check(arguments: argparse.Namespace) -> None:
    report = dmmc.check(_generator(arguments.spec))
    print(report)
    if not report.ok:
        raise Error(f"{arguments.spec} failed its check.")


def _compile(arguments: argparse.Namespace) -> None:
    generator = _generator(arguments.spec)
    model = dmmc.compile(generator, arguments.predict, objective=arguments.objective, t_min=arguments.t_min)
    print(f"Wrote the package {model.export(arguments.output)}.")


def _check_output(path: Path, *suffixes: str) -> None:
    """Refuses before the work, rather than after it."""
    if path.suffix.lower() not in suffixes:
        raise Error(f"Cannot write {path}: the output's name must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise Error(f"Cannot write {path}: there is no folder {path.parent}.")


def _generator(spec: str) -> dmmc.Generator | dmmc.Product:
    if spec in dmmc.processes.__all__:
        return getattr(dmmc.processes, spec)()
    file, colon, name = spec.rpartition(":")
    if not (colon and name.isidentifier()):
        file, name = spec, ""
    if not Path(file).is_file():
        raise Error(f"There is no file {file}. Give a Python file or one of {', '.join(dmmc.processes.__all__)}.")
    found = {key: value for key, value in _execute(file).items() if isinstance(value, dmmc.Generator | dmmc.Product)}
    if not found:
        raise Error(f"{file} declares no generator. Assign a dmmc.Generator to a name at its top level.")
    if name and name not in found:
        raise Error(f"{file} has no generator called {name}. It has {', '.join(found)}.")
    if not name:  # a product stands for the generators that it is made of
        parts = {id(part) for value in found.values() for part in getattr(value, "parts", {}).values()}
        found = {key: value for key, value in found.items() if id(value) not in parts}
    if not name and len(set(map(id, found.values()))) > 1:
        raise Error(f"{file} declares several generators: {', '.join(found)}. Pick one with {file}:name.")
    return found[name or next(iter(found))]


def _execute(file: str) -> dict[str, Any]:
    """A file's globals. It can import its neighbours, and its `__main__` block does not run."""
    folder = str(Path(file).resolve().parent)
    sys.path.insert(0, folder)
    try:
        return runpy.run_path(file)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        place = f"{file}:{lines[-1]}" if lines else file
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        raise Error(f"{place}: {kind}{error}") from error
    finally:
        sys.path.remove(folder)
