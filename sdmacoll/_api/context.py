"""What sdmacoll keeps with an MPI communicator, however often that is wrapped."""

import functools
from dataclasses import dataclass

from mpi4py import MPI

from .._base.bootstrap import Bootstrap
from .._base.errors import Error
from .._base.installation import launcher_mismatch
from .._core.team import watch_finalize
from .._core.wait import wait_request


@dataclass(frozen=True)
class Context:
    private: MPI.Intracomm  # a duplicate, so that set-up never meets the user's messages
    on_one_machine: bool

    def bootstrap(self, timeout: float | None) -> Bootstrap:
        what = _waiting(self.private)
        return Bootstrap(self.private, lambda request: wait_request(request, what, timeout))


def context_of(comm: MPI.Intracomm, timeout: float | None) -> Context:
    """Collective the first time. The context goes when the MPI communicator is freed."""
    context = comm.Get_attr(_key())
    if not isinstance(context, Context):
        private, request = MPI.Intracomm(comm).Idup()
        wait_request(request, _waiting(comm), timeout)
        machine = private.Split_type(MPI.COMM_TYPE_SHARED)
        context = Context(private, machine.size == private.size)
        machine.Free()
        comm.Set_attr(_key(), context)
    return context


def check_launcher() -> None:
    if problem := launcher_mismatch(MPI.COMM_WORLD.size, MPI.get_vendor()[0]):
        raise Error(problem)


@functools.cache
def _key() -> int:
    """Also does what the process needs once, before its first communicator."""
    check_launcher()
    watch_finalize()
    return MPI.Comm.Create_keyval(delete_fn=lambda comm, key, context: context.private.Free())


def _waiting(comm: MPI.Intracomm) -> str:
    return f"sdmacoll's set-up on rank {comm.rank} is waiting for all {comm.size} ranks to join it"
