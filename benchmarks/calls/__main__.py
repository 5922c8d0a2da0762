"""`python -m benchmarks.calls` prints rows 9 and 10, and plots error against network calls."""

from __future__ import annotations

import argparse
import itertools
from collections import defaultdict
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.calls import chains, gaussian, spaces

# By process and law, then by solver: the error at each number of calls.
Curves = dict[tuple[str, str], dict[str, dict[int, float]]]

_FLOW_CALLS, _PEER_CALLS = (5, 7, 10, 14, 20), (10, 20)
_CALLS, _EULER_CALLS = (16, 28, 48), (16, 32, 96)
_COLOURS = {"peer": "tab:grey", "dmmc": "tab:blue", "dmmc, fitted grid": "tab:orange"}


def _verdict(ours: float, theirs: float) -> str:
    return f"{ours:.4f}" if ours <= theirs else f"**{ours:.4f}**"


def _row_9(curves: Curves) -> None:
    print("| Law | Peer at 10 | dmmc at 10 | Fitted at 5 | Peer at 20 | dmmc at 20 | Fitted at 10 |")
    print("|---|" + "--:|" * 6)
    for law in gaussian.LAWS:
        data = gaussian.Mixture(law)
        peer, ours = ({calls: solve(calls) for calls in _FLOW_CALLS} for solve in (data.peer, data.ours))
        fitted = {calls // 2: data.ours(calls // 2, fitted=True) for calls in _PEER_CALLS}
        cells = [(f"{peer[n]:.4f}", _verdict(ours[n], peer[n]), _verdict(fitted[n // 2], peer[n])) for n in _PEER_CALLS]
        print("|", " | ".join([law, *itertools.chain(*cells)]), "|", flush=True)
        curves["variance_preserving", law] = dict(zip(_COLOURS, (peer, ours, fitted), strict=True))


def _row_10(curves: Curves) -> None:
    print("\n| Process | Law | Euler at 96 | dmmc at 48 | Euler at 32 | dmmc at 28 |\n|---|---|" + "--:|" * 4)
    for process, law, model, net, shape, error in itertools.chain(chains.cases(), spaces.cases()):
        found: dict[str | None, dict[int, float]] = defaultdict(dict)
        firsts = [solver for solver in ("euler", "leap") if solver in model.solvers]
        for solver, calls in [*itertools.product(firsts, _EULER_CALLS), *itertools.product([None], _CALLS)]:
            samples = model.sample(net, shape, steps=calls, solver=solver, generator=torch.Generator().manual_seed(1))
            found[solver][calls] = error(samples)
        euler, ours = {n: min(found[solver][n] for solver in firsts) for n in _EULER_CALLS}, found[None]
        cells = [f"{euler[96]:.4f}", _verdict(ours[48], euler[96]), f"{euler[32]:.4f}", _verdict(ours[28], euler[32])]
        print("|", " | ".join([f"`{process}`", law, *cells]), "|", flush=True)
        curves[process, law] = {"peer": euler, "dmmc": ours}


def _plot(curves: Curves, path: Path) -> None:
    processes = list(dict.fromkeys(process for process, _ in curves))
    columns = min(5, len(processes))
    rows = -(-len(processes) // columns)
    figure = Figure((2.6 * columns, 2.4 * rows + 0.4), layout="constrained")
    panels = {name: figure.add_subplot(rows, columns, place + 1, title=name) for place, name in enumerate(processes)}
    lines = {}
    for (process, _), by_solver in curves.items():
        for solver, errors in by_solver.items():
            (lines[solver],) = panels[process].loglog(errors.keys(), errors.values(), ".-", color=_COLOURS[solver])
    for panel in panels.values():
        ticks = panel.lines[0].get_xdata()  # the peer's
        panel.set_xticks(ticks, ticks)
        panel.set_xticks([], minor=True)
    figure.supxlabel("network calls")
    figure.supylabel("error, a line per data law")
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines))
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("calls.png"), help="the plot (%(default)s)")
    options = parser.parse_args()
    torch.manual_seed(0)
    curves: Curves = {}
    _row_9(curves)
    _row_10(curves)
    _plot(curves, options.output)
    print(f"\nFigures in bold miss their target. Saved {options.output}.")


if __name__ == "__main__":
    main()
