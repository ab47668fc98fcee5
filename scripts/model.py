"""Prints the cost model's table for a machine: `.venv/bin/python scripts/model.py [RANKS]`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from support.cost_model import Model, regular
from support.planned_calls import allreduce, bcast, call_of

from sdmacoll._base.sizes import format_bytes
from sdmacoll._core.call.operation import Operation

SIZES = [8, 1 << 10, 8 << 10, 16 << 10, 1 << 20]


def main(ranks: int) -> None:
    calls = [("Barrier", 0, call_of(Operation.BARRIER, [0] * ranks))]
    calls += [("Allreduce", nbytes, allreduce(ranks, nbytes)) for nbytes in SIZES]
    calls += [("Bcast", nbytes, bcast(ranks, nbytes, 0)) for nbytes in SIZES[::3] + SIZES[-1:]]
    print("| Call | Remote lines, flat | Ours | µs, flat | Ours | Binomial tree | Ring |")
    print("|---|---|---|---|---|---|---|")
    for name, nbytes, call in calls:
        models = [Model(regular(ranks), has_tree) for has_tree in (False, True)]
        costs, machine = [model.cost(call) for model in models], models[0].machine
        times = [cost.nanoseconds for cost in costs]
        times += [way(call.operation, nbytes) for way in (machine.binomial_tree, machine.ring)]
        cells = [f"{cost.remote_lines:,.1f}" for cost in costs] + [f"{t / 1e3:,.1f}" for t in times]
        print(f"| `{name}`{f' {format_bytes(nbytes)}' * bool(nbytes)} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 128)
