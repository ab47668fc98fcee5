from mpi4py import MPI

from ..._ucx.context import Context

class Network:
    name: str
    has_rma: bool
    def connections(self) -> int: ...

class UcxNetwork(Network):
    own_name: int
    context: Context
    addresses: tuple[bytes, bytes]
    def __init__(self, context: Context) -> None: ...
    def meet(self, name: int, watched_address: bytes, rma_address: bytes) -> int: ...

class MpiNetwork(Network):
    def add_communicator(self, comm: MPI.Intracomm) -> int: ...
    def meet(self, name: int, own_name: int, communicator: int, rank: int) -> int: ...

def finish_at_finalize() -> None: ...
