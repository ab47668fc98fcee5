"""Programs that start or end in unusual ways: `lifetimes.py NAME [ARGUMENT...]` under mpirun."""

import atexit
import gc
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import ml_dtypes
import mpi4py
import numpy as np

mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
sys.path.insert(0, str(Path(__file__).parents[1]))

from mpi4py import MPI  # noqa: E402
from support.data import values  # noqa: E402

from sdmacoll import AVG, Comm  # noqa: E402

assert not MPI.Is_initialized()


def say(text, write=os.write):
    write(1, f"rank {RANK}: {text}\n".encode())


def connect(path):
    from support.paths import over_mpi

    with over_mpi() if path == "mpi" else nullcontext():
        return Comm(MPI.COMM_WORLD)


class Solver:
    """As a library's object, which frees its resources collectively."""

    def __init__(self, comm, name):
        self.comm, self.name, self.total = comm, name, np.array([RANK + 1])

    def close(self, in_place=MPI.IN_PLACE, say=say):
        self.comm.Iallreduce(in_place, self.total).Wait()
        self.comm.Allreduce(in_place, self.total)
        self.comm.Dup().Free()
        say(f"{self.name} {self.total[0]}")

    def __del__(self):
        self.close()


def collectives_in_clean_up_code(path):
    global survivor
    comm = connect(path)
    cycle = Solver(connect(path), "cycle")
    cycle.itself = cycle
    del cycle
    gc.collect()
    survivor = Solver(comm, "global")
    atexit.register(lambda: Solver(comm, "handler") and None)


def puts_before_an_inherited_call():
    comm, count = connect("mpi"), 1 << 20
    with comm.window(count, "i4") as win:
        if RANK == 0:
            win.put_signal(values(count, 0), 1)
            comm.recv(source=1)
        else:
            win.wait_signal(0, 1, timeout=20)
            comm.send(None, 0)
            say(f"landed: {np.array_equal(win.local, values(count, 0))}")
        comm.Barrier()


def by_status(request):
    while not request.Get_status():
        pass


ENDINGS = [
    by_status,
    lambda request: MPI.Request(request).Wait(),
    lambda request: by_status(MPI.Request.f2py(request.py2f())),
    lambda request: MPI.Request.Waitall([MPI.Request.f2py(request.py2f()), MPI.REQUEST_NULL]),
]


def requests_that_mpi_carries():
    """The result is there once MPI says so, however the program asks."""
    comm, request = Comm(MPI.COMM_WORLD).Idup()
    request.Wait()
    size, kept = comm.size, []
    total = sum(values(4, rank, dtype="f8") for rank in range(size))
    odd = MPI.DOUBLE.Create_vector(4, 1, 2).Commit()
    is_driven = MPI.get_vendor()[0] != "Open MPI" or MPI.Query_thread() == MPI.THREAD_MULTIPLE

    def ended(request):
        kept.append(request)
        end(request)

    for end in ENDINGS:
        own, recv = values(4, RANK, dtype="f8"), np.zeros(4)
        ended(comm.Iallreduce(own, recv))
        assert np.array_equal(recv, total)
        ended(comm.Ireduce(MPI.IN_PLACE if RANK == 0 else own, recv := own.copy(), MPI.MAX))
        assert RANK or np.array_equal(recv, values(4, size - 1))
        ended(comm.Ireduce_scatter_block(MPI.IN_PLACE, recv := np.tile(own, size)))
        assert np.array_equal(recv[:4], total)
        if not is_driven and end is not by_status:
            continue
        ended(comm.Iallreduce(own, recv := np.zeros(8)[::2], AVG))
        assert np.array_equal(recv, total / size)
        ended(comm.Iallreduce(MPI.IN_PLACE, recv := np.full(3, RANK + 1, ml_dtypes.bfloat16)))
        assert (recv == size * (size + 1) // 2).all()
        ended(comm.Ibcast([recv := np.repeat(own, 2), 1, odd]))
        assert np.array_equal(recv[::2], values(4, 0))
    say(f"delivered through MPI: {comm.stats()['mpi'] == len(kept)}")


MPI.Init_thread(getattr(MPI, os.environ.get("THREAD_LEVEL", "THREAD_MULTIPLE")))
RANK = MPI.COMM_WORLD.rank
globals()[sys.argv[1]](*sys.argv[2:])
