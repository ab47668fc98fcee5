"""Ends the whole job, but not before the launcher has this rank's last words.

Launchers drop what they have not yet forwarded when a job aborts.
"""

import fcntl
import os
import stat
import sys
import termios
import time
from contextlib import suppress
from typing import NoReturn

from mpi4py import MPI

_LONGEST_READING = 5.0
_FORWARDING = 0.2  # seconds, for what a launcher has read and not yet passed on


def abort(status: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    deadline = time.monotonic() + _LONGEST_READING
    while any(map(_is_unread, (1, 2))) and time.monotonic() < deadline:
        time.sleep(1e-3)
    time.sleep(_FORWARDING)
    MPI.COMM_WORLD.Abort(status)


def _is_unread(descriptor: int) -> bool:
    with suppress(OSError):
        if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    return False
