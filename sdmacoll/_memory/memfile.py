"""Memory files. They have no name, so nothing outlives the processes that hold them."""

import contextlib
import errno
import fcntl
import os
import resource
from collections.abc import Iterator

from .._base.sizes import format_bytes
from .headroom import has_room, headroom
from .mapping import create_file


class MemoryFile:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @classmethod
    def create(cls, label: str) -> "MemoryFile":
        with explaining_shortage():
            try:
                file = cls(create_file(f"sdmacoll-{label}"))
            except PermissionError:  # a container's filter
                file = cls(os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600))
        os.fchmod(file.fileno(), 0o600)  # a second guard for its link in /proc
        return file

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
            raise refusal(nbytes, error.errno or 0) from None

    def hold(self) -> None:
        """Take a lock that the kernel drops when this process ends. No child inherits it."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextlib.contextmanager
def explaining_shortage() -> Iterator[None]:
    """Adds the limit and the remedy to an error for want of descriptors."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EMFILE:
            raise
        raise OSError(
            errno.EMFILE,
            f"all {resource.getrlimit(resource.RLIMIT_NOFILE)[0]} file descriptors are in use. "
            "sdmacoll holds one for each rank of the machine and one for each window whose array "
            "is alive; raise `ulimit -n`, or close windows and drop their arrays",
        ) from None


def require_memory(nbytes: int) -> None:
    """Refuse what the kernel would answer by killing a process."""
    if not has_room(min(nbytes, 1 << 62)):
        raise MemoryError(
            f"{_needs(nbytes)}, but only {format_bytes(headroom())} is available; ask for less"
        )


def refusal(nbytes: int, code: int) -> Exception:
    """Explains the errno with which the kernel refused to reserve pages."""
    if code not in (errno.ENOSPC, errno.ENOMEM, errno.EFBIG):
        return OSError(code, os.strerror(code))
    remedy = "raise `ulimit -f`" if code == errno.EFBIG else "free some memory"
    return MemoryError(f"{_needs(nbytes)}: {os.strerror(code)}; {remedy}")


def _needs(nbytes: int) -> str:
    return f"{nbytes} bytes ({format_bytes(nbytes)}) of memory are needed"
