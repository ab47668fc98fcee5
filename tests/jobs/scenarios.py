"""Programs for tests that need a whole job: `scenarios.py NAME [ARGUMENT...]` under mpirun."""

import atexit
import ctypes
import errno
import os
import platform
import resource
import signal
import struct
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import sdmacoll
from sdmacoll._base.abort import abort

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.data import block, gathered
from support.job import report
from support.paths import over_mpi

WORLD = MPI.COMM_WORLD


def gather(comm, nbytes=100_000, allocate=np.empty):
    recv = allocate(nbytes * comm.size, np.uint8)
    comm.Allgather(block(nbytes, comm.rank), recv)
    assert np.array_equal(recv, gathered(block, nbytes, comm.size))


def one_rank_goes(transport, how):
    comm = sdmacoll.Comm(WORLD, transport=transport)
    gather(comm)
    if comm.rank != 1:
        try:
            gather(comm)
        except sdmacoll.PeerLostError as error:
            report(f"PeerLostError: {error}")
            if how == "kill":
                os._exit(1)  # MPI_Finalize would wait for the dead
            raise
    elif how == "raise":
        raise KeyError("no such sample")
    elif how == "bad argument":
        comm.Bcast(b"", root=99)
    elif how == "error status":
        sys.exit(3)
    elif how == "finalize":
        MPI.Finalize()
    elif how == "kill":
        if os.fork() == 0:  # a worker that outlives the rank must not hide its death
            time.sleep(2)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    sys.exit(0)


def one_rank_goes_through_mpi(how):
    with over_mpi():
        one_rank_goes("auto", how)


def untidy_exit(transport, how):
    global kept
    atexit.register(lambda: how == "handler" and (gather(kept[0]), report("handler ran")))
    comm = sdmacoll.Comm(WORLD, transport=transport)
    win = comm.window(10, "int8")
    kept = comm, comm.Dup(), win, sdmacoll.empty(10)
    gather(comm)
    win.put_signal(np.ones(10, "int8"), (comm.rank + 1) % comm.size)
    win.wait_signal((comm.rank - 1) % comm.size, 1)
    if how == "finalize":
        MPI.Finalize()
        with pytest.raises(sdmacoll.Error, match=r"called MPI\.Finalize"):
            comm.Barrier()
        for _ in range(2):
            win.close()
            kept[1].Free()
    report(f"sum {win.local.sum()}")


def forks(transport):
    comm = sdmacoll.Comm(WORLD, transport=transport)
    win, array = comm.window(5000, "uint8"), sdmacoll.empty(5000, "uint8")
    array[:] = win.local[:] = block(5000, comm.rank)
    warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
    if (child := os.fork()) == 0:
        sees = np.array_equal(array, block(5000, RANK)) and np.array_equal(win.local, array)
        array[:] = win.local[:] = 0
        del array
        sdmacoll.zeros(5000, "uint8")[:] = 1
        refusals = 0
        for call in (comm.Barrier, win.quiet):
            try:
                call()
            except sdmacoll.Error as error:
                refusals += "forked child" in str(error)
        win.close()
        comm.__exit__(KeyError, KeyError(), None)  # of which no peer may hear
        os._exit(0 if sees and refusals == 2 else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(array, block(5000, comm.rank))
    assert np.array_equal(win.local, array)
    gather(comm, allocate=sdmacoll.empty)
    report("unharmed")


REFUSE, RAISE_SIGSYS = 0x00050000 | errno.EPERM, 0x00030000


def deny_system_call(name, action=REFUSE):
    """Install a seccomp filter, as a container would."""
    numbers = {
        "process_vm_readv": (310, 270),
        "memfd_create": (319, 279),
        "sendmsg": (46, 211),
        "futex_waitv": (449, 449),
        "sched_yield": (24, 124),
    }
    number = numbers[name][platform.machine() == "aarch64"]
    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    program = ctypes.create_string_buffer(
        struct.pack("HBBI", load_number, 0, 0, 0)
        + struct.pack("HBBI", jump_if_equal, 0, 1, number)
        + struct.pack("HBBI", answer, 0, 0, action)
        + struct.pack("HBBI", answer, 0, 0, 0x7FFF0000)
    )
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(38, word(1), word(0), word(0), word(0)) == 0  # PR_SET_NO_NEW_PRIVS
    assert prctl(22, word(2), struct.pack("HP", 4, ctypes.addressof(program))) == 0


def denied(name):
    if WORLD.rank == 1:
        deny_system_call(name)
    comm = sdmacoll.Comm(WORLD)
    gather(comm)
    routes = [route for route, calls in comm._connected().calls.routes().items() if calls]
    report(f"{routes} {comm.stats()} {comm._connected().describe()}")


def throttled():
    """A lone rank never waits, so any yield is MPI's."""
    comm, total, yields = sdmacoll.Comm(WORLD), np.zeros(1), []
    signal.signal(signal.SIGSYS, lambda *_: yields.append(1))
    deny_system_call("sched_yield", RAISE_SIGSYS)
    for turn in range(200):
        time.sleep(1e-4)  # so that each call lets MPI progress
        comm.Allreduce(np.array([float(turn)]), total)
        assert total == turn
    assert comm.stats()["shm"] == 200
    ours, request = len(yields), WORLD.Irecv(total)
    for _ in range(200):
        request.Test()
    WORLD.Send(np.ones(1), 0)
    request.Wait()
    report(f"{ours} yields in our calls, and {'some' if yields[ours:] else 'none'} in MPI's")


def tight_limits():
    comm = sdmacoll.Comm(WORLD)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    arrays = [sdmacoll.empty(2000 * comm.size, "uint8") for _ in range(10_000)]
    for array in arrays:
        comm.Allgather(arrays[0][:2000].copy(), array)
    assert comm._connected().calls.routes()["push"] == 10_000
    if comm.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    try:
        comm.window(3 << 20, "uint8")
    except MemoryError as error:
        report(error)
    comm.Barrier()


def spans_machines(path):
    with sdmacoll.Comm(WORLD, timeout=30) as comm, comm.Split_type(MPI.COMM_TYPE_SHARED) as local:
        gather(comm)
        gather(local)
        with comm.window(4, "int64") as win:
            win.put_signal(np.arange(4) + comm.rank, (comm.rank + 1) % comm.size)
            win.wait_signal((comm.rank - 1) % comm.size, 1)
            assert np.array_equal(win.local, np.arange(4) + (comm.rank - 1) % comm.size)
        # Our waits keep MPI's network moving too.
        large = block(8 << 20, 0)
        request = WORLD.Irecv(large, 1) if comm.rank == 0 else MPI.REQUEST_NULL
        if comm.rank == 1:
            WORLD.Send(large, 0)
            WORLD.send("sent", 2)
        if comm.rank == 2:
            WORLD.recv(source=1)
        local.Barrier()
        request.Wait()
        report(
            f"all {comm.stats()[path]} by {path}, {local.size} local {local.stats()['shm']} by shm"
        )
    try:
        sdmacoll.Comm(WORLD, transport="shm")
    except sdmacoll.Error as error:
        report(error)


def late_for_set_up():
    """Rank 1 comes only when rank 0 has given up. Both time out, then try again."""
    if RANK == 1:
        WORLD.recv(source=0)
    with pytest.raises(sdmacoll.TimeoutError) as caught:
        sdmacoll.Comm(WORLD, timeout=0.3)
    report(caught.value)
    if RANK == 0:
        WORLD.send("gave up", 1)
    gather(sdmacoll.Comm(WORLD))
    report("recovered")


def abandoned_across_machines(call):
    comm = sdmacoll.Comm(WORLD, timeout=1)
    if RANK == 0:
        with pytest.raises(sdmacoll.TimeoutError) as caught:
            getattr(comm, call)()
        report(caught.value)
        abort(3)
    WORLD.recv(source=0)


def many_wrappers():
    """More than MPICH has contexts."""
    for turn in range(2100):
        comm = sdmacoll.Comm(WORLD)
        if turn % 2:
            comm.Free()
    report("done")


def killed_in_a_copy():
    comm = sdmacoll.Comm(WORLD)
    send, recv = np.ones(64 << 20, np.uint8), np.ones(128 << 20, np.uint8)
    if RANK == 1:
        signal.setitimer(signal.ITIMER_REAL, 0.3)  # unhandled, so it kills
    try:
        while True:
            comm.Allgather(send, recv)
    except sdmacoll.Error as error:
        report(repr(error))
        os._exit(1)


def long_calls(transport):
    comm = sdmacoll.Comm(WORLD, transport=transport)
    other, send = 1 - RANK, block(64 << 20, RANK)
    recv, request = np.empty_like(send), comm.p2p.Isend(send, other)
    comm.p2p.Recv(recv, other)
    request.Wait()
    assert np.array_equal(recv, block(64 << 20, other))
    comm.Barrier()
    request = comm.Iallgather(send[: 32 << 20], recv)
    time.sleep(1)
    assert request.Test()
    assert np.array_equal(recv.reshape(2, -1)[other], block(64 << 20, other)[: 32 << 20])
    report("complete")


def pending_at_exit(transport, how):
    global kept
    comm = sdmacoll.Comm(WORLD, transport=transport)
    comm.Ibarrier().Wait()
    kept = [comm.p2p.Irecv(np.empty(9), tag=1), comm.p2p.Isend(np.ones(1 << 20), 1 - RANK)]
    kept.append(comm.p2p.Isend(b"never waited for", 1 - RANK))
    if RANK == 0:
        kept.append(comm.Iallgather(np.ones(1 << 20), np.ones(2 << 20)))
    if how == "free":
        comm.Free()
    if how == "fork":
        warnings.simplefilter("ignore", DeprecationWarning)
        if (child := os.fork()) == 0:
            with pytest.raises(sdmacoll.Error, match="forked child"):
                kept[0].Wait()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    if how == "finalize":
        MPI.Finalize()
        with pytest.raises(sdmacoll.Error, match=r"called MPI\.Finalize"):
            kept[0].Wait()
    report("leaving")


def freed_send_at_exit(how):
    comm = sdmacoll.Comm(WORLD)
    if RANK == 0:
        comm.p2p.Isend(block(1 << 20, 0), 1).Free()
    else:
        time.sleep(0.3)
        recv = np.zeros(1 << 20, np.uint8)
        comm.p2p.Recv(recv, 0)
        report(f"received {np.array_equal(recv, block(1 << 20, 0))}")
    if how == "finalize":
        MPI.Finalize()


def killed_while_mpi_waits():
    comm = sdmacoll.Comm(WORLD)
    comm.Barrier()
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(MPI.Exception):
        MPI.Request.Waitall([comm.Ibarrier(), comm.p2p.Irecv(np.empty(1))])
    report("raised")
    os._exit(1)


def one_rank_lacks_threads():
    comm = sdmacoll.Comm(WORLD)
    recv = np.zeros((comm.size, 2), np.uint8)
    MPI.Request.Waitall([comm.Iallgather(block(1, RANK), recv[:, 0]), comm.Ibarrier()])
    assert np.array_equal(recv[:, 0], gathered(block, 1, comm.size))
    comm.p2p.Sendrecv(block(2, RANK), 1 - RANK, recvbuf=recv[0])
    assert np.array_equal(recv[0], block(2, 1 - RANK))
    with pytest.raises(sdmacoll.Error) as caught:
        comm.p2p.Irecv(recv)
    threads = [thread for thread in threading.enumerate() if RANK or "set-up" not in thread.name]
    report(f"{comm.stats()} {len(threads)} thread: {caught.value}")


def overlaps_without_futex_waitv():
    deny_system_call("futex_waitv")
    long_calls("shm")


def corrupt_command(command):
    """Runs a command over a communicator that delivers one wrong byte to one rank."""
    from sdmacoll._cli.exchanges import PutSignal
    from sdmacoll._cli.launch import launch

    def allgather(self, sendbuf, recvbuf, real=sdmacoll.Comm.Allgather):
        real(self, sendbuf, recvbuf)
        if self.rank == 1 and self.stats()["shm"] > 2:
            recvbuf[-1] ^= 1

    def ping_pong(self, times, real=PutSignal.run):
        real(self, times)
        self.output[-1] ^= RANK

    sdmacoll.Comm.Allgather, PutSignal.run = allgather, ping_pong
    sys.argv[1:] = ["--device", "cpu"]
    launch(command, "rounds" if command == "allgather" else command)


RANK = WORLD.rank
globals()[sys.argv[1]](*sys.argv[2:])
