"""Memory files. They have no name, so nothing outlives the processes that hold them."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from .._base.sizes import format_bytes

# Reading the machine's limits takes as long as reserving about this much.
_CHECK_EVERY_BYTES = 4 << 20
_unchecked_bytes = 0


class MemoryFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @classmethod
    def create(cls, label: str) -> "MemoryFile":
        return cls(os.memfd_create(f"sdmacoll-{label}"))

    def __del__(self, close: object = os.close) -> None:
        close(self._descriptor)  # type: ignore[operator]  # bound early, for interpreter shutdown

    def fileno(self) -> int:
        return self._descriptor

    def reserve(self, offset: int, nbytes: int) -> None:
        """Back a range with pages now, so that touching it cannot end in SIGBUS."""
        require_memory(nbytes)
        try:
            os.posix_fallocate(self._descriptor, offset, nbytes)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG):
                raise
            remedy = "raise `ulimit -f`" if error.errno == errno.EFBIG else "free some memory"
            raise MemoryError(f"{_needs(nbytes)}: {error.strerror}; {remedy}") from None

    def hold(self) -> None:
        """Take a lock that the kernel drops when this process ends. No child inherits it."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def require_memory(nbytes: int) -> None:
    """Refuse what the kernel would answer by killing a process."""
    global _unchecked_bytes
    _unchecked_bytes += nbytes
    if _unchecked_bytes <= _CHECK_EVERY_BYTES:
        return
    _unchecked_bytes = 0
    available = min(_headrooms(), default=None)
    if available is not None and nbytes + _CHECK_EVERY_BYTES > available:
        raise MemoryError(
            f"{_needs(nbytes)}, but only {format_bytes(available)} is available; ask for less"
        )


def _needs(nbytes: int) -> str:
    return f"{nbytes} bytes ({format_bytes(nbytes)}) of memory are needed"


def _headrooms() -> Iterator[int]:
    """The free memory of the machine, and of each version 2 control group that we are in."""
    with contextlib.suppress(OSError, KeyError):
        machine = _read_table(Path("/proc/meminfo"))
        yield 1024 * (machine["MemAvailable:"] + machine["SwapFree:"])
    with contextlib.suppress(OSError):
        ours = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for name in (ours, *ours.parents):
            group = "/sys/fs/cgroup" / name
            with contextlib.suppress(OSError, KeyError, ValueError):  # no limit reads "max"
                limit = int((group / "memory.max").read_text())
                usage = _read_table(group / "memory.stat")
                yield max(0, limit - usage["anon"] - usage["shmem"])


def _read_table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
