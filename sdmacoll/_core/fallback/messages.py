"""Point-to-point messages through MPI, on a communicator that the program cannot reach."""

from mpi4py import MPI

from ..._base.errors import TimeoutError
from ..datatypes import Bytes, byte_message
from ..wait import wait_until
from .collectives import MpiCollectives
from .requests import Copies, MpiRequest, adopt, copy_out_at_completion


class MpiMessages:
    """It shares the communicator of `collectives`."""

    def __init__(self, collectives: MpiCollectives, timeout: float | None) -> None:
        self._comm, self._timeout = collectives.comm, timeout
        self.check_open = collectives.check_open

    def send(self, data: Bytes, dest: int, tag: int) -> MpiRequest:
        what = f"a send through MPI from rank {self._comm.rank} to rank {dest}"
        with byte_message(data) as message:
            return adopt(self._comm.Isend(message, dest, tag), what, self._timeout)

    def receive(self, data: Bytes, source: int, tag: int, copies: Copies | None) -> MpiRequest:
        what = f"a receive of up to {data.nbytes} bytes through MPI on rank {self._comm.rank}"
        with byte_message(data) as message:
            request = adopt(self._comm.Irecv(message, source, tag), what, self._timeout)
        copy_out_at_completion(data, copies)
        return request

    def wait_for_receive(self, request: MpiRequest, status: MPI.Status | None) -> None:
        """A blocking receive that times out must not take a later message."""
        try:
            request.Wait(status)
        except (TimeoutError, KeyboardInterrupt):
            if request:
                request.Cancel()
            raise

    def probe(self, source: int, tag: int, status: MPI.Status | None, blocking: bool) -> bool:
        if not blocking:
            return self._comm.Iprobe(source, tag, status)
        what = f"a probe through MPI on rank {self._comm.rank} is waiting for a message"
        wait_until(lambda: self._comm.Iprobe(source, tag, status), what, self._timeout)
        return True
