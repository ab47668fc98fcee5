"""Whether the ranks of this machine outnumber the CPUs that they may use."""

import math
import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")

# Of Hydra, Open MPI, Cray's PALS, MVAPICH and torchrun.
_LOCAL_SIZES = (
    "MPI_LOCALNRANKS",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "LOCAL_WORLD_SIZE",
)
_MASK_BITS = 2048

_masks: dict[int, int] = {}  # of the machine's ranks that we have met, by pid


def cpu_mask() -> int:
    return sum({1 << cpu % _MASK_BITS for cpu in os.sched_getaffinity(0)})


def kernel_id() -> str:
    """Containers that MPI takes for machines have the same, and share its CPUs."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname()


def is_oversubscribed(masks: dict[int, int], in_other_containers: Sequence[int] = ()) -> bool:
    """`masks` are those of a communicator's ranks here. Ranks outside it compete for CPUs too."""
    _masks.update(masks)
    met = [*_masks.values(), *in_other_containers]
    union = 0
    for mask in met:
        union |= mask
    if any(sum(other & ~mask == 0 for other in met) > mask.bit_count() for mask in {union, *met}):
        return True
    return max(len(_masks), _launched()) > min(os.cpu_count() or 1, _allotted(), *_quotas())


def _launched() -> int:
    """The job's ranks on this machine, if the launcher says."""
    if told := max(int(os.environ.get(name) or 0) for name in _LOCAL_SIZES):
        return told
    # Such as "4(x2),3". Under mpirun, it would count the launcher's daemons.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    return sum(tasks[int(os.environ.get("SLURM_NODEID") or 0) :][:1])


def _allotted() -> float:
    """The CPUs that Slurm has given the job here."""
    return float(os.environ.get("SLURM_CPUS_ON_NODE") or math.inf)


def _quotas() -> Iterator[float]:
    """In CPUs, of each control group that we are in, of version 2 or 1."""
    with suppress(OSError):
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            path = Path(group.lstrip("/"))
            for level in (path, *path.parents):
                folder = CGROUPS / controllers / level
                with suppress(OSError, ValueError):  # no limit reads "max", or -1
                    words = " ".join((folder / name).read_text() for name in names).split()
                    quota, period = map(int, words)
                    if quota > 0:
                        yield quota / period
