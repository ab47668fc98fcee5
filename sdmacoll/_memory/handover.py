"""Passes memory files between the ranks of one machine, over short-lived Unix sockets."""

import contextlib
import errno
import os
import secrets
import socket
import struct
from functools import partial

from .._base.bootstrap import Bootstrap
from .memfile import MemoryFile

# The kernel counts descriptors in flight against a user's `ulimit -n`.
_MOST_IN_FLIGHT = 256
_CREDENTIALS = struct.Struct("iII")
_GREETING = struct.Struct("32si")  # the receiver's secret, and the sender's rank


def hand_over(boot: Bootstrap, file: MemoryFile | None) -> dict[int, tuple[MemoryFile, int]]:
    """Collective: give `file`, if any, to all other ranks. Return {rank: (its file, its pid)}.

    Ranks agree after each stage and no socket call blocks, so a failure reaches all of them.
    """
    with contextlib.closing(_Mailbox()) as mailbox:
        posts = boot.attempt("open a Unix socket", lambda: (*mailbox.open(), file is not None))
        givers = [rank for rank, (_, _, gives) in enumerate(posts) if gives]
        batch = max(1, _MOST_IN_FLIGHT // len(givers))

        def send(distances: range) -> None:
            if file is None:
                return
            for distance in distances:
                name, secret, _ = posts[(boot.rank + distance) % boot.size]
                _send(name, _GREETING.pack(secret.encode(), boot.rank), file)

        for first in range(1, boot.size, batch):
            distances = range(first, min(first + batch, boot.size))
            due = {rank for rank in givers if (boot.rank - rank) % boot.size in distances}
            boot.attempt("pass shared memory over a Unix socket", partial(send, distances))
            boot.attempt("receive shared memory", partial(mailbox.collect, due))
        return mailbox.received


class _Mailbox:
    def __init__(self) -> None:
        self.received: dict[int, tuple[MemoryFile, int]] = {}
        self._secret = secrets.token_hex(16)

    def open(self) -> tuple[str, str]:
        name = f"sdmacoll-{secrets.token_hex(16)}"
        self._listener = _new_socket()
        self._listener.bind(f"\0{name}")  # abstract: it goes away with the socket
        self._listener.listen(2 * _MOST_IN_FLIGHT)
        return name, self._secret

    def close(self) -> None:
        if hasattr(self, "_listener"):
            self._listener.close()

    def collect(self, due: set[int]) -> None:
        """Take the files that ranks have sent, and drop any other connection."""
        while not due <= self.received.keys():
            with self._listener.accept()[0] as connection, contextlib.suppress(BlockingIOError):
                pid, uid = _credentials(connection)
                if uid == os.geteuid():
                    self._receive(connection, pid)

    def _receive(self, connection: socket.socket, pid: int) -> None:
        connection.setblocking(False)
        greeting, descriptors, _, _ = socket.recv_fds(connection, _GREETING.size, 1)
        files = [MemoryFile(descriptor) for descriptor in descriptors]
        if len(greeting) != _GREETING.size:
            return
        secret, rank = _GREETING.unpack(greeting)
        if not secrets.compare_digest(secret, self._secret.encode()):
            return
        if not files:
            raise OSError(errno.EMFILE, "too many open files; raise `ulimit -n`")
        os.set_inheritable(files[0].fileno(), False)
        self.received[rank] = files[0], pid


def _send(name: str, greeting: bytes, file: MemoryFile) -> None:
    with _new_socket() as connection:
        connection.connect(f"\0{name}")
        _, uid = _credentials(connection)
        if uid != os.geteuid():
            raise PermissionError(f"a peer runs as user {uid}, and this rank as {os.geteuid()}")
        socket.send_fds(connection, [greeting], [file.fileno()])


def _new_socket() -> socket.socket:
    created = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    created.setblocking(False)
    return created


def _credentials(connection: socket.socket) -> tuple[int, int]:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return pid, uid
