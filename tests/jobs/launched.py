"""Plain mpi4py programs, each of which must do the same under the launcher as without it."""

import concurrent.futures
import copy
import multiprocessing
import os
import pickle
import sys

import mpi4py


def say(*facts):
    os.write(1, f"{facts}\n".encode())


def world():
    from mpi4py import MPI

    comm, cart = MPI.COMM_WORLD, MPI.COMM_WORLD.Create_cart([MPI.COMM_WORLD.size, 1])
    raw, empty = MPI.Intracomm(comm), type(comm)()
    say(comm.name, empty == MPI.COMM_NULL, copy.copy(comm) == comm == raw)
    say(pickle.loads(pickle.dumps(comm)) is comm, pickle.loads(pickle.dumps(raw)) == comm)
    say(comm.bcast(comm) is comm, cart.Sub([True, False]).allgather(comm.rank))
    comm.free()
    try:
        comm.Free()
    except MPI.Exception as error:
        say(error.error_class == MPI.ERR_COMM)
    say(comm.allreduce(comm.rank + 1), MPI.Comm.f2py(comm.py2f()).allreduce(1))


def handles():
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    if comm.rank == 0:
        say(type(comm)(comm) == comm)
    for _ in range(2100):
        MPI.Intracomm.Dup(comm).Free()
    (twin := type(comm)(comm.Dup())).Free()
    say(bool(twin))
    twin, key = comm.Dup(), MPI.Comm.Create_keyval(delete_fn=lambda *_: say(twin.allreduce(1)))
    twin.Set_attr(key, 1)
    twin.Free()


def own_start():
    mpi4py.rc(initialize=False, finalize=False)
    from mpi4py import MPI
    from mpi4py.MPI import COMM_WORLD

    say(MPI.Is_initialized())
    say(MPI.Init_thread(MPI.THREAD_FUNNELED) >= MPI.THREAD_FUNNELED)
    say(COMM_WORLD.allgather(COMM_WORLD.rank), COMM_WORLD.Dup().bcast(COMM_WORLD.rank))
    MPI.Finalize()
    say(MPI.Is_finalized())


def thread_level():
    mpi4py.rc.thread_level = "serialized"
    from mpi4py import MPI

    request = MPI.COMM_WORLD.Ibcast(data := bytearray([MPI.COMM_WORLD.rank + 7]))
    request.Wait()
    say(MPI.Query_thread() == MPI.THREAD_SERIALIZED, data)


def left_to_right():
    mpi4py.rc.fast_reduce = False
    from mpi4py import MPI

    for name in ("reduce", "allreduce", "scan", "exscan"):
        say(name, getattr(MPI.COMM_WORLD, name)(MPI.COMM_WORLD.rank, lambda a, b: (a, b)))


def no_mpi():
    say("mpi4py.MPI" in sys.modules, "numpy" in sys.modules, __name__, sys.argv[1:], sys.path[0])


def pkl5():
    from mpi4py import MPI
    from mpi4py.util import pkl5

    comm = pkl5.Intracomm(MPI.COMM_WORLD)
    say(comm.bcast(comm.rank), MPI.COMM_WORLD.allgather(comm.rank), comm.allgather(comm.rank))


def square(number):
    return number * number


def futures():
    from mpi4py.futures import MPICommExecutor

    with MPICommExecutor() as executor:
        say(executor and list(executor.map(square, range(5))))


def pool():
    from mpi4py.futures import MPIPoolExecutor

    with MPIPoolExecutor() as executor:
        say(list(executor.map(square, range(3))))


def workers():
    from mpi4py import MPI

    for method in ("spawn", "forkserver", "fork"):
        context = multiprocessing.get_context(method)
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            say(MPI.COMM_WORLD.allgather(pool.submit(square, MPI.COMM_WORLD.rank).result()))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
