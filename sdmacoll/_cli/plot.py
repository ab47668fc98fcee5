"""The benchmark's results as a picture."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .._base.sizes import format_bytes
from .timing import Measurement

_MOST_ACROSS = 5
_LINES = {
    "mpi": ("mpi4py", "tab:gray", "-"),
    "numpy": ("sdmacoll, NumPy arrays", "tab:blue", "-"),
    "shared": ("sdmacoll, sdmacoll.empty", "tab:orange", "-"),
    "gpu": ("sdmacoll, ordinary GPU arrays", "tab:blue", "-"),
    "gpu_shared": ("sdmacoll, sdmacoll.empty on the GPU", "tab:orange", "-"),
    "vendor": ("RCCL or NCCL", "tab:green", "-"),
    "floor": ("floor", "black", ":"),
}


def draw(path: Path, facts: dict[str, str], results: list[Measurement]) -> None:
    """Two panels for each operation: times above, and speed-ups below."""
    operations = list(dict.fromkeys(result.operation for result in results))
    across, down = min(len(operations), _MOST_ACROSS), -(-len(operations) // _MOST_ACROSS)
    figure = Figure(figsize=(max(4.5 * across, 8), 7 * down), layout="constrained")
    transport = facts["transport"].partition(",")[0] + " transport"
    hardware = facts["machine"]
    if "GPUs" in facts:
        transport = facts["transport"].partition(":")[0]
        hardware = f"{facts['GPUs'].partition(';')[0].removeprefix('rank 0: ')} and its peers"
    figure.suptitle(
        f"{transport} against {facts['MPI']} on {hardware}\n{facts['method']}",
        fontsize=10,
    )
    cells = figure.add_gridspec(down, across)
    columns: list[Any] = [
        cells[at].subgridspec(2, 1).subplots(sharex=True) for at in range(len(operations))
    ]
    for operation, (above, below) in zip(operations, columns, strict=True):
        rows = sorted((r for r in results if r.operation == operation), key=lambda r: r.nbytes)
        for name, (label, color, dashes) in _LINES.items():
            having = [row for row in rows if name in row.seconds]
            if not having:
                continue
            sizes = [max(row.nbytes, 1) for row in having]
            style = {"color": color, "linestyle": dashes, "marker": ".", "label": label}
            above.plot(sizes, [row.seconds[name] * 1e6 for row in having], **style)
            if name != "floor":
                below.plot(sizes, [row.ratio(name) for row in having], **style)
        above.set(title=operation, yscale="log", ylabel="microseconds per call")
        below.set_xscale("log", base=2)
        below.set(xlabel="bytes per rank", ylabel="mpi4py's time over ours", ylim=(0, None))
        ticks = [row.nbytes for row in rows[:: -(-len(rows) // 6)]]
        below.set_xticks([max(tick, 1) for tick in ticks], map(format_bytes, ticks))
        for axes in (above, below):
            axes.grid(alpha=0.3)
    columns[0][0].legend(fontsize=8)
    figure.savefig(path, dpi=110)
