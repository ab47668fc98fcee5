"""Sets up the shm transport."""

import ctypes
import secrets

from ..._base import settings
from ..._base.bootstrap import Bootstrap
from ..._memory.processes import Process
from .transport import ShmTransport, try_cross_memory

_probe = ctypes.c_uint64(secrets.randbits(64))


def connect(boot: Bootstrap, processes: list[Process]) -> ShmTransport:
    """Collective. Cross-memory attach is used only if it works between every pair of ranks."""
    reasons = boot.share(_why_no_cross_memory(boot, processes))
    reason = next((reason for reason in reasons if reason), None)
    return ShmTransport(boot.rank, [process.pid for process in processes], reason)


def _why_no_cross_memory(boot: Bootstrap, processes: list[Process]) -> str | None:
    probes = boot.share(settings.CMA.get() and (ctypes.addressof(_probe), _probe.value))
    if not all(probes):
        return f"{settings.CMA.name}=0 on rank {probes.index(False)}"
    for peer, (process, probe) in enumerate(zip(processes, probes, strict=True)):
        if peer != boot.rank and (problem := try_cross_memory(process.pid, *probe)):
            return (
                f"from rank {boot.rank} to rank {peer}, {problem}; the usual causes are "
                "kernel.yama.ptrace_scope and a container's seccomp profile"
            )
    return None
