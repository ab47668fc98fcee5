"""The tables and the plot of compare.py."""

from collections import defaultdict
from functools import partial
from statistics import median

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from sdmacoll._base.sizes import format_bytes

ARRAYS = {"numpy": "ordinary", "shared": "peer-mappable"}
SETUPS = [(2, "numpy"), (2, "shared"), (4, "shared")]  # ranks and arrays
LARGE = 1 << 20


class Results:
    """Medians over the rounds. A ratio is taken within a job first, except against IMB-MPI1."""

    def __init__(self, jobs):
        self.names = {job["peer"]: job["MPI"] for job in jobs}
        self.mpis = [peer for peer in self.names if peer not in ("imb", "gloo")]
        self.machine = next((job["machine"] for job in jobs if "machine" in job), "This machine")
        self._rounds = defaultdict(dict)
        for job in jobs:
            for result in job["results"]:
                case = job["ranks"], job["touch"], result["operation"], result["bytes"]
                self._rounds[job["peer"], case][job["round"]] = result
        self._cases = list(self._rounds)
        self.sizes = sorted({case[3] for _, case in self._cases})

    def operations(self, peers):
        return list(dict.fromkeys(case[2] for peer, case in self._cases if peer in peers))

    def _median(self, value, peers, *case):
        values = [value(result) for peer in peers for result in self._rounds[peer, case].values()]
        return median(filter(None, values)) if any(values) else None

    def speedup(self, peers, arrays, *case):
        """Over whichever peer it is least. `case` is ranks, touch, operation and bytes."""
        ratios = [self._median(lambda r: r[arrays]["ratio"], [peer], *case) for peer in peers]
        return min(filter(None, ratios), default=None)

    def speedup_over_c(self, nbytes):
        """Each IMB-MPI1 job against the job just before it."""
        case = 2, False, "allgather", nbytes
        ours, theirs = self._rounds["intel", case], self._rounds["imb", case]
        both = ours.keys() & theirs.keys()
        ratios = [theirs[n]["mpi_seconds"] / ours[n]["shared"]["seconds"] for n in both]
        return median(ratios) if ratios else None

    def over_floor(self, touch, operation, nbytes):
        def ratio(result):
            return result["floor_seconds"] and result["shared"]["seconds"] / result["floor_seconds"]

        case = 2, touch, operation, nbytes
        return self._median(ratio, self.mpis, *case) if nbytes >= LARGE else None

    def microseconds(self, peers, key, *case):
        def micros(result):
            seconds = result[key]["seconds"] if key in ARRAYS else result[key]
            return seconds and seconds * 1e6

        return self._median(micros, peers, *case)


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.{1 + (value < 10)}f}"


class Table:
    def __init__(self, sizes, *headings):
        self.sizes, self.rows = sizes, []
        self.headings = [*headings, *map(format_bytes, sizes)]

    def add(self, labels, value_at):
        values = list(map(value_at, self.sizes))
        if any(values):
            self.rows.append([*labels, *(figure(value) if value else "" for value in values)])

    def under(self, title, text):
        if not self.rows:
            return ""
        lines = [self.headings, ["---"] * len(self.headings), *self.rows]
        table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
        return f"\n## {title}\n\n{text}\n\n{table}"


def against_mpi(results, touch):
    table = Table(results.sizes, "Call", "Ranks", "Arrays")
    for ranks, arrays in SETUPS:
        for operation in results.operations(results.mpis):
            value_at = partial(results.speedup, results.mpis, arrays, ranks, touch, operation)
            table.add([operation.title(), ranks, ARRAYS[arrays]], value_at)
    if touch:
        text = "Each call's time includes rewriting its input and reading its output with NumPy."
        return table.under("The same with `--touch`", text)
    table.add(["Allgather, against C", 2, ARRAYS["shared"]], results.speedup_over_c)
    return table.under("Against the fastest MPI", "The fastest peer's time over ours.")


def against_floor(results):
    table = Table([size for size in results.sizes if size >= LARGE], "Call", "`--touch`")
    for touch in (False, True):
        for operation in results.operations(results.mpis):
            labels = [operation.title(), "yes" if touch else "no"]
            table.add(labels, partial(results.over_floor, touch, operation))
    text = "Our time on peer-mappable arrays over a local copy's, on 2 ranks. Lower is better."
    return table.under("Against the floor", text)


def against_gloo(results):
    table = Table(results.sizes, "Call", "Tensors")
    for operation in results.operations(["gloo"]):
        for arrays, kind in ARRAYS.items():
            value_at = partial(results.speedup, ["gloo"], arrays, 2, False, operation)
            table.add([f"`{operation}`", kind], value_at)
    return table.under("Against Gloo", "Gloo's time over ours in `torch.distributed`, on 2 ranks.")


def times(results):
    table = Table(results.sizes, "Call", "Ranks", "Contender")
    for ranks in (2, 4):
        rows = [(name, [peer], "mpi_seconds") for peer, name in results.names.items()]
        kinds = [arrays for count, arrays in SETUPS if count == ranks]
        rows += [(f"sdmacoll, {ARRAYS[arrays]}", results.mpis, arrays) for arrays in kinds]
        rows += [("Floor", results.mpis, "floor_seconds")]
        for operation in results.operations(results.names):
            call = f"`{operation}`" if "_" in operation else operation.title()
            for name, peers, key in rows:
                value_at = partial(results.microseconds, peers, key, ranks, False, operation)
                table.add([call, ranks, name], value_at)
    text = "Microseconds, without `--touch`. Rows come from different jobs, so trust the ratios."
    return table.under("Times", text)


def page(results):
    introduction = (
        "# Speed\n\n"
        "`scripts/compare.py` wrote this page. Sizes are each rank's block, and all ranks share\n"
        "two cores.\n\n"
        f"- Machine: {results.machine}\n- Peers: {', '.join(results.names.values())}\n"
    )
    tables = [against_mpi(results, False), against_mpi(results, True), against_floor(results)]
    return "".join([introduction, *tables, against_gloo(results), times(results)])


def draw(results, path):
    operations = results.operations(results.mpis)
    if not operations:
        return
    picture = Figure(figsize=(max(3 * len(operations), 6), 3.1), layout="constrained")
    panels = picture.subplots(1, len(operations), sharey=True, squeeze=False)[0]
    for axes, operation in zip(panels, operations, strict=True):
        axes.axhline(1, color="black", linewidth=0.8)
        for touch in (False, True):
            for arrays, color in (("shared", "#d55e00"), ("numpy", "#0072b2")):
                speedup = partial(results.speedup, results.mpis, arrays, 2, touch, operation)
                style = {"linestyle": ":"} if touch else {"marker": "o", "markersize": 3.5}
                label = f"{ARRAYS[arrays]}{', --touch' if touch else ' arrays'}"
                axes.plot(list(map(speedup, results.sizes)), color=color, label=label, **style)
        labels = [format_bytes(size).replace(" ", "\n") for size in results.sizes]
        axes.set_xticks(range(len(labels)), labels, fontsize=8)
        axes.set(title=operation.title(), yscale="log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}x")
        axes.minorticks_off()
        axes.grid(axis="y", color="#e0e0e0")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Fastest MPI's time over ours")
    lines = panels[0].get_legend_handles_labels()
    picture.legend(*lines, loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sdmacoll"}):
        picture.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
