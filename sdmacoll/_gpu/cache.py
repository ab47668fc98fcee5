"""Compiled kernels on disk. Any trouble with the folder only costs a compilation."""

import fcntl
import hashlib
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_LOCK_SECONDS = 30.0  # then compile anyway: the holder may be stopped
_DIGEST_BYTES = 32


def cached(folder: Path | None, key: bytes, build: Callable[[], bytes]) -> bytes:
    """Return what `build` gives for `key`. Of many processes that ask at once, one builds."""
    directory = _open_private(folder)
    if directory is None:
        return build()
    name = hashlib.sha256(key).hexdigest()
    try:
        code = _read(directory, name)
        if code is None:
            with _turn(directory, name):
                code = _read(directory, name)
                if code is None:
                    code = build()
                    _write(directory, name, code)
        return code
    finally:
        os.close(directory)


def _is_private(status: os.stat_result) -> bool:
    """Whoever can write an entry can run code on our GPU."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _open_private(folder: Path | None) -> int | None:
    if folder is None:
        return None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    if _is_private(os.fstat(directory)):
        return directory
    os.close(directory)
    return None


def _open(directory: int, name: str, flags: int) -> int:
    return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=directory)


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read(directory: int, name: str) -> bytes | None:
    with suppress(OSError), open(name, "rb", opener=lambda *how: _open(directory, *how)) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and _is_private(status):
            digest, code = file.read(_DIGEST_BYTES), file.read()
            if digest == _digest(name, code):
                return code
    return None


def _write(directory: int, name: str, code: bytes) -> None:
    draft = f"{name}.{secrets.token_hex(8)}"
    try:
        with open(_open(directory, draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb") as file:
            file.write(_digest(name, code) + code)
        os.replace(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
    except OSError:
        with suppress(OSError):
            os.unlink(draft, dir_fd=directory)


@contextmanager
def _turn(directory: int, name: str) -> Iterator[None]:
    """Hold the entry's lock if it can be had. It saves work; the rename gives the safety."""
    with ExitStack() as stack:
        with suppress(OSError):
            lock = _open(directory, f"{name}.lock", os.O_RDWR | os.O_CREAT)
            stack.callback(os.close, lock)
            deadline = time.monotonic() + _LOCK_SECONDS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
        yield
