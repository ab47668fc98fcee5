"""Point-to-point messages through MPI, on a communicator that the program cannot reach."""

from functools import partial

from mpi4py import MPI

from ..._base import log
from ..._base.errors import TimeoutError
from ..byte_messages import Bytes, byte_message
from ..wait import wait_until
from .collectives import MpiCollectives
from .requests import Copies, MpiRequest, adopt


class MpiMessages:
    """Pieces of objects take the communicator of `collectives`, so `comm` is another."""

    def __init__(
        self, comm: MPI.Intracomm, collectives: MpiCollectives, timeout: float | None
    ) -> None:
        self._comm, self._timeout = comm, timeout
        self.collectives, self._notices = collectives, collectives.notices
        self.check_open = collectives.check_open
        self._is_logged = log.is_wanted()

    def send(self, data: Bytes, dest: int, tag: int, outlasts_call: bool) -> MpiRequest:
        what = f"a send through MPI on rank {self._comm.rank}"
        if self._is_logged:
            self._write_log(f"sending {data.nbytes} bytes to rank {dest} with tag {tag}")
        with byte_message(data) as message:
            return self._adopt(self._comm.Isend(message, dest, tag), what, dest, outlasts_call)

    def receive(
        self, data: Bytes, source: int, tag: int, copies: Copies | None, outlasts_call: bool
    ) -> MpiRequest:
        what = f"a receive of up to {data.nbytes} bytes through MPI on rank {self._comm.rank}"
        if self._is_logged:
            self._write_log(
                f"receiving up to {data.nbytes} bytes from rank {source} with tag {tag}"
            )
        with byte_message(data) as message:
            started = self._comm.Irecv(message, source, tag)
            return self._adopt(started, what, source, outlasts_call, data, copies)

    def close(self) -> None:
        if not MPI.Is_finalized() and not self.collectives.is_parents:
            self._comm.free()

    def move_piece(self, call: str, peer: int, sends: bool, piece: Bytes) -> None:
        comm = self.collectives.comm
        with byte_message(piece) as message:
            started = (comm.Isend if sends else comm.Irecv)(message, peer, 0)
            self._adopt(started, f"{call} through MPI on rank {comm.rank}", peer, True).Wait()

    def wait_for_send(self, request: MpiRequest) -> None:
        try:
            request.Wait()
        except BaseException as error:
            if request:  # MPI cannot take a send back
                self.collectives.give_up(error)
            raise

    def wait_for_receive(self, request: MpiRequest, status: MPI.Status | None) -> None:
        """A blocking receive that is given up must neither take a later message nor write later."""
        try:
            request.Wait(status)
        except BaseException as error:
            if not request:
                raise
            request.Cancel()
            outcome = MPI.Status() if status is None else status
            request.Wait(outcome)
            if outcome.Is_cancelled() or not isinstance(error, TimeoutError):
                raise

    def probe(self, source: int, tag: int, status: MPI.Status | None, blocking: bool) -> bool:
        if not blocking:
            return self._comm.Iprobe(source, tag, status)
        doing = f"a probe through MPI on rank {self._comm.rank}"
        wait_until(
            lambda: self._comm.Iprobe(source, tag, status),
            f"{doing} is waiting for {self._notices.name(source)}",
            self._timeout,
            partial(self._notices.loss_of, source, doing),
        )
        return True

    def _adopt(
        self,
        started: MPI.Request,
        what: str,
        peer: int,
        keeps: bool,
        received: Bytes | None = None,
        copies: Copies | None = None,
    ) -> MpiRequest:
        name, is_receive = self._notices.name(peer), received is not None
        request = adopt(started, what, name, self._timeout, received, copies, is_receive, keeps)
        request.find_loss = partial(self._notices.loss_of, peer)
        return request

    def _write_log(self, what: str) -> None:
        log.write(self._comm.rank, f"{what}: through MPI, since {self.collectives.reason}")
