"""Passes memory files between the ranks of one machine, over short-lived Unix sockets.

Any user can see a socket's name and connect to it. So each end checks the other's user, a sender
shows the receiver's secret, and nothing waits for any one connection.
"""

import contextlib
import errno
import os
import secrets
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Container
from functools import partial

from .._base.bootstrap import Bootstrap
from .._base.errors import SetupError
from .memfile import MemoryFile, explaining_shortage

Gifts = dict[int, tuple[MemoryFile, int]]  # rank: its file, and its pid

# The kernel counts descriptors in flight against a user's `ulimit -n`.
_MOST_IN_FLIGHT = 256
_BACKLOG = 2 * _MOST_IN_FLIGHT
_PATIENCE = 0.02  # seconds without progress, after which ranks ask each other whether one failed
_MOST_IDLE_TURNS = 250
_CREDENTIALS = struct.Struct("iII")
_GREETING = struct.Struct("32si")  # the receiver's secret, and the sender's rank


def hand_over(
    boot: Bootstrap, make: Callable[[], MemoryFile | None], unwanted: Container[int] = ()
) -> Gifts:
    """Collective: each rank gives what `make` returns, if anything, to all ranks and itself.

    The files of `unwanted` ranks are closed as they come. No socket call blocks and ranks agree
    after each turn, so a failure reaches all of them. One turn is usually enough.
    """
    with contextlib.closing(_Mailbox(boot.rank, unwanted)) as mailbox:
        mailbox.address(boot.attempt("create shared memory", partial(mailbox.open, make)))
        before, idle_turns = None, 0
        while any(left := boot.attempt("pass shared memory over a Unix socket", mailbox.exchange)):
            before, idle_turns = left, idle_turns + 1 if left == before else 0
            if idle_turns == _MOST_IDLE_TURNS:
                raise SetupError(
                    f"ranks {[rank for rank, count in enumerate(left) if count][:8]} could not "
                    f"pass shared memory for {idle_turns * _PATIENCE:g} s: another process floods "
                    "their Unix sockets, or this user has more descriptors in flight than "
                    "`ulimit -n`. End that process, or raise the limit"
                )
        return mailbox.gifts


class _Mailbox:
    def __init__(self, rank: int, unwanted: Container[int]) -> None:
        self.gifts: Gifts = {}
        self._rank, self._unwanted = rank, unwanted
        self._secret = secrets.token_hex(16)
        self._callers: dict[socket.socket, int] = {}  # of our user, yet to speak, and their pids

    def open(self, make: Callable[[], MemoryFile | None]) -> tuple[str, str, bool]:
        name = f"sdmacoll-{secrets.token_hex(16)}"
        with explaining_shortage():
            self._listener = _new_socket()
        self._listener.bind(f"\0{name}")  # abstract: it goes away with the socket
        self._listener.listen(_BACKLOG)
        if file := make():
            self.gifts[self._rank] = file, os.getpid()
        return name, self._secret, file is not None

    def address(self, posts: list[tuple[str, str, bool]]) -> None:
        """`posts` has what `open` returned on each rank."""
        others = posts[self._rank + 1 :] + posts[: self._rank]
        self._unsent = deque(others if self._rank in self.gifts else ())
        self._due = {rank for rank, (*_, gives) in enumerate(posts) if gives} - {self._rank}
        self._lead = max(1, _MOST_IN_FLIGHT // (len(self._due) + 1))

    def close(self) -> None:
        for caller in self._callers:
            caller.close()
        if hasattr(self, "_listener"):
            self._listener.close()

    def exchange(self) -> int:
        """Send and receive while that gets anywhere. Returns the number of files still to pass."""
        # Sends may run only so far ahead of receipts, which bounds what is in flight.
        lag = len(self._due) - len(self._unsent) + self._lead
        moved_at = time.monotonic()
        with explaining_shortage():
            while left := len(self._unsent) + len(self._due):
                if self._unsent and len(self._due) - len(self._unsent) < lag:
                    self._send()
                self._collect()
                if len(self._unsent) + len(self._due) < left:
                    moved_at = time.monotonic()
                elif time.monotonic() < moved_at + _PATIENCE:
                    self._rest()
                else:
                    break
        return left

    def _rest(self) -> None:
        watched = select.poll()
        for source in (self._listener, *self._callers):
            watched.register(source, select.POLLIN)
        watched.poll(1)

    def _send(self) -> None:
        name, secret, _ = self._unsent[0]
        with _new_socket() as connection:
            try:
                connection.connect(f"\0{name}")
                _, uid = _credentials(connection)
                if uid != os.geteuid():
                    raise PermissionError(
                        f"a peer runs as user {uid}, and this rank as {os.geteuid()}"
                    )
                greeting = _GREETING.pack(secret.encode(), self._rank)
                socket.send_fds(connection, [greeting], [self.gifts[self._rank][0].fileno()])
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS):  # queues are full
                    raise
            else:
                self._unsent.popleft()

    def _collect(self) -> None:
        for caller in list(self._callers):
            self._hear(caller)
        with contextlib.suppress(BlockingIOError):
            for _ in range(_BACKLOG if self._due else 0):
                caller = self._listener.accept()[0]
                pid, uid = _credentials(caller)
                if uid == os.geteuid():
                    caller.setblocking(False)
                    self._callers[caller] = pid
                    self._hear(caller)
                else:
                    caller.close()

    def _hear(self, caller: socket.socket) -> None:
        try:
            greeting, descriptors, _, _ = socket.recv_fds(caller, _GREETING.size, 1)
        except BlockingIOError:
            return
        files = [MemoryFile(descriptor) for descriptor in descriptors]
        pid = self._callers.pop(caller)
        caller.close()
        if len(greeting) != _GREETING.size:
            return
        secret, rank = _GREETING.unpack(greeting)
        if not secrets.compare_digest(secret, self._secret.encode()) or rank not in self._due:
            return
        if not files:  # the kernel had no room for it
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        os.set_inheritable(files[0].fileno(), False)
        self._due.remove(rank)
        if rank not in self._unwanted:
            self.gifts[rank] = files[0], pid


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _credentials(connection: socket.socket) -> tuple[int, int]:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return pid, uid
