from typing import Any, Literal

from mpi4py import MPI

from .messenger import Messenger
from .task import Counts

class PointToPoint:
    @property
    def _counts(self) -> Counts: ...
    def _connect(
        self,
        messenger: Messenger,
        no_requests: str | None,
        timeout: float | None,
        serves_gpus: bool,
    ) -> None: ...
    def Send(self, buf: Any, dest: int, tag: int = 0) -> None: ...
    def Recv(
        self, buf: Any, source: int = ..., tag: int = ..., status: MPI.Status | None = None
    ) -> None: ...
    def Isend(self, buf: Any, dest: int, tag: int = 0) -> MPI.Request: ...
    def Irecv(self, buf: Any, source: int = ..., tag: int = ...) -> MPI.Request: ...
    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ...,
        recvtag: int = ...,
        status: MPI.Status | None = None,
    ) -> None: ...
    def Probe(
        self, source: int = ..., tag: int = ..., status: MPI.Status | None = None
    ) -> Literal[True]: ...
    def Iprobe(
        self, source: int = ..., tag: int = ..., status: MPI.Status | None = None
    ) -> bool: ...
