"""How ranks that have only MPI between them hear that one has failed.

Nothing is sent unless something goes wrong. Notices travel on a communicator that is never freed,
since MPI would hand an unread one to whichever communicator got its context next.
"""

import os
import secrets
import time
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from mpi4py import MPI

from ..._base.bootstrap import Bootstrap, ranks_in
from ..._base.errors import Error, MismatchError, PeerLostError
from ..._memory.processes import name_processes
from .. import explain
from ..team import exit_hooks

_SENDING_SECONDS = 0.5  # MPI may not move a message once its sender has gone on to other things


@dataclass(frozen=True)
class Notice:
    finished: int  # the number of the last collective that the rank is done with
    reason: str
    is_mismatch: bool = False
    is_exit: bool = False


@dataclass
class _Line:
    """Serves every communicator whose ranks are all among its own."""

    name: str
    comm: MPI.Intracomm
    heard: dict[str, dict[int, Any]] = field(default_factory=dict)  # by topic and sender
    sends: list[MPI.Request] = field(default_factory=list)  # that have not finished
    receives: deque[MPI.Request] = field(default_factory=deque)  # likewise

    def collect(self) -> dict[str, dict[int, Any]]:
        while message := self.comm.improbe():
            self.receives.append(message.irecv())
        with suppress(IndexError):  # another thread may be taking them too
            for _ in range(len(self.receives)):
                is_done, letter = (request := self.receives.popleft()).test()
                if is_done:
                    topic, sender, content = cast(tuple[str, int, Any], letter)
                    self.heard.setdefault(topic, {})[sender] = content
                else:
                    self.receives.append(request)
        return self.heard


_lines: list[_Line] = []


class Notices:
    """Of one communicator. Making them is collective."""

    def __init__(self, boot: Bootstrap) -> None:
        self.rank, self.processes = boot.rank, name_processes(boot)
        self.finished = 0  # the last call's number, unless one of `_requests` is still active
        self._requests = weakref.WeakValueDictionary[int, MPI.Request]()
        fitting = (line for line in _lines if MPI.UNDEFINED not in ranks_in(line.comm, boot.comm))
        line = next(fitting, None)
        names, (self._topic, *_) = zip(
            *boot.share([line and line.name, secrets.token_hex(8)]), strict=True
        )
        if line is None or len(set(names)) > 1:
            line = _Line(self._topic, boot.blocking(MPI.Intracomm.Dup))
            _lines.insert(0, line)
        self._line, self._addresses = line, ranks_in(line.comm, boot.comm)
        _all.add(self)

    def send(self, subject: str, content: Any, peers: Iterable[int]) -> None:
        line, letter = self._line, (f"{self._topic} {subject}", self.rank, content)
        sends = [line.comm.isend(letter, self._addresses[p]) for p in peers if p != self.rank]
        deadline = time.monotonic() + _SENDING_SECONDS
        while not MPI.Request.Testall(sends) and time.monotonic() < deadline:
            self.received(subject)  # peers may be sending too
            time.sleep(1e-3)
        line.sends += filter(None, sends)

    def received(self, subject: str) -> dict[int, Any]:
        """The latest from each peer."""
        return dict(self._line.collect().get(f"{self._topic} {subject}", {}))

    def note_start(self, number: int, request: MPI.Request) -> None:
        self.finished, self._requests[number] = number, request

    def announce(self, reason: str, is_mismatch: bool = False, is_exit: bool = False) -> None:
        """This rank will make no more calls."""
        if not MPI.Is_finalized():
            active = [number - 1 for number, request in self._requests.items() if request]
            notice = Notice(min(active, default=self.finished), reason, is_mismatch, is_exit)
            self.send("failure", notice, range(len(self.processes)))

    def loss_in_call(self, number: int, doing: str) -> Error | None:
        """The exception to raise if a collective can never finish."""
        for peer, notice in self.received("failure").items():
            if notice.finished < number:
                return self._loss(peer, notice, doing)
        return None

    def loss_of(self, peer: int, doing: str, only_exits: bool = False) -> Error | None:
        """Likewise for a wait for one peer, or for MPI.ANY_SOURCE."""
        for sender, notice in self.received("failure").items():
            if peer in (sender, MPI.ANY_SOURCE) and (notice.is_exit or not only_exits):
                return self._loss(sender, notice, doing)
        return None

    def name(self, peer: int) -> str:
        return "any rank" if peer < 0 else explain.name(peer, self.processes[peer])

    def _loss(self, peer: int, notice: Notice, doing: str) -> Error:
        if notice.is_mismatch:
            return MismatchError(explain.found_by(doing, peer, notice.reason))
        return PeerLostError(explain.loss(doing, self.name(peer), notice.reason, orderly=False))


_all: weakref.WeakSet[Notices] = weakref.WeakSet()


def _announce_exit(farewell: str) -> None:
    for notices in list(_all):
        notices.announce(farewell, is_exit=True)


exit_hooks.append(_announce_exit)
os.register_at_fork(after_in_child=_all.clear)
