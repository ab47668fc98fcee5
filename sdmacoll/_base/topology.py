"""Where in its machine this process runs."""

import functools
import os
from itertools import takewhile
from pathlib import Path

CPUS = Path("/sys/devices/system/cpu")

Place = tuple[int, ...]  # its socket, NUMA node and L3 cache, as far as it keeps to one of each


@functools.cache
def own_place() -> Place:
    """As it was at the first call. It only guides which ranks work together."""
    try:
        places = [_place_of(CPUS / f"cpu{cpu}") for cpu in os.sched_getaffinity(0)]
    except (OSError, ValueError):
        return ()
    levels = map(set, zip(*places, strict=False))
    return tuple(level.pop() for level in takewhile(lambda level: len(level) == 1, levels))


def _place_of(cpu: Path) -> list[int]:
    socket = int((cpu / "topology" / "physical_package_id").read_text())
    node = next((int(link.name[4:]) for link in cpu.glob("node[0-9]*")), 0)
    for cache in cpu.glob("cache/index*"):
        if int((cache / "level").read_text()) == 3:  # it is named by its first CPU
            first = (cache / "shared_cpu_list").read_text().replace("-", ",").partition(",")[0]
            return [socket, node, int(first)]
    return [socket, node]
