"""Tells a local peer that came by address when the context at that address has ended.

Over shared memory UCX only checks now and then that the process exists, which it does as a zombie
and after closing its context. So the context holds a pipe open, and the peer waits for its end.
"""

import asyncio
import os
import struct
from collections.abc import Callable

from .._base.cpus import kernel_id
from ._driver import Driver

NAME = struct.Struct("36sIIQ")  # the machine's boot id, the process, the descriptor, the inode
NAMELESS = bytes(NAME.size)


def _boot_id() -> bytes:
    return kernel_id().encode()[:36].ljust(36)


def hold(driver: Driver) -> bytes:
    """Keep a pipe open until the driver closes, and return its name."""
    unused, kept = os.pipe()
    os.close(unused)
    driver.on_close.append(lambda: os.close(kept))
    return NAME.pack(_boot_id(), os.getpid(), kept, os.fstat(kept).st_ino)


def watch(driver: Driver, name: bytes, on_end: Callable[[], None]) -> Callable[[], None] | None:
    """Returns what stops the watch, or None if the pipe is out of reach and UCX alone must tell."""
    boot_id, process, number, inode = NAME.unpack(name)
    path = f"/proc/{process}/fd/{number}"
    try:
        if boot_id != _boot_id() or os.readlink(path) != f"pipe:[{inode}]":
            return None
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    loop: asyncio.AbstractEventLoop | None = None

    def leave() -> None:
        if loop and not loop.is_closed():
            loop.remove_reader(descriptor)

    def follow() -> None:
        nonlocal loop
        leave()
        loop = asyncio.get_running_loop()
        loop.add_reader(descriptor, on_end)

    def stop() -> None:
        driver.on_attach.discard(follow)
        leave()
        os.close(descriptor)

    driver.on_attach.add(follow)
    follow()
    return stop
