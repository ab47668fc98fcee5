"""The benchmark's results as a table and as JSON."""

import json

from .._base.sizes import format_bytes
from .everyday import Timing
from .rivals import vendor_name
from .timing import Measurement

_OURS = f"{'us':>10}{'ratio':>7}{'alg':>7}{'bus':>7} {'route':<6}"
_KINDS = {
    "numpy": "NumPy arrays",
    "shared": "sdmacoll.empty arrays",
    "gpu": "ordinary GPU arrays",
    "gpu_shared": "sdmacoll.empty GPU arrays",
}
EVERYDAY_HEADING = (
    "\nratio is mpi4py's time over ours; path is what stats() counts the call under\n"
    f"{'call':<32}{'mpi4py us':>11}{'ours us':>11}{'ratio':>8}  path"
)


def heading(result: Measurement) -> str:
    on_gpu = "gpu" in result.routes
    other = vendor_name() if on_gpu else "floor"
    kinds = " |".join(f"{_KINDS[name]:^38}" for name in result.routes)
    title = result.operation + " (on the host)" * (on_gpu and result.operation == "barrier")
    title += f", what a call adds {result.arrival}" if result.arrival else ""
    return (
        f"\n{title}: ratio is mpi4py's time over ours; alg and bus are bandwidths in GB/s\n"
        f"{'':>9}{'mpi4py':>10}{other:>10} |{kinds}\n"
        f"{'per rank':>9}{'us':>10}{'us':>10}{f' |{_OURS}' * len(result.routes)}"
    )


def row(result: Measurement) -> str:
    micros = {name: f"{seconds * 1e6:.2f}" for name, seconds in result.seconds.items()}
    other = micros.get("floor") or micros.get("vendor", "-")
    cells = [f"{format_bytes(result.nbytes):>9}{micros['mpi']:>10}{other:>10}"]
    cells += [
        f"{micros[name]:>10}{result.ratio(name):>7.2f}{result.algorithm_bandwidth(name):>7.2f}"
        f"{result.bus_bandwidth(name):>7.2f} {result.routes[name]:<6}"
        for name in result.routes
    ]
    return " |".join(cells).rstrip()


def as_json(facts: dict[str, str], ranks: int, touch: bool, results: list[Measurement]) -> str:
    records = [
        {
            "operation": result.operation,
            "bytes": result.nbytes,
            "late_seconds": result.arrival.late if result.arrival else 0,
            "cold": bool(result.arrival and result.arrival.is_cold),
            "mpi_seconds": result.seconds["mpi"],
            "floor_seconds": result.seconds.get("floor"),
            "vendor_seconds": result.seconds.get("vendor"),
            **{name: _record(result, name) for name in result.routes},
        }
        for result in results
    ]
    return (
        json.dumps({**facts, "ranks": ranks, "touch": touch, "results": records}, indent=2) + "\n"
    )


def _record(result: Measurement, name: str) -> dict[str, object]:
    return {
        "seconds": result.seconds[name],
        "ratio": result.ratio(name),
        "algorithm_gb_per_s": result.algorithm_bandwidth(name),
        "bus_gb_per_s": result.bus_bandwidth(name),
        "route": result.routes[name],
    }


def everyday_row(timing: Timing) -> str:
    name, theirs, ours, path = timing
    return (
        f"{name:<32}{theirs * 1e6:>11.2f}{ours * 1e6:>11.2f}{theirs / ours:>8.2f}  {path}".rstrip()
    )


def everyday_json(facts: dict[str, str], ranks: int, timings: list[Timing]) -> str:
    records = [it._asdict() | {"ratio": it.mpi_seconds / it.seconds} for it in timings]
    return json.dumps({**facts, "ranks": ranks, "results": records}, indent=2) + "\n"
