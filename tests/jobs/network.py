"""Programs for tests across test hosts: `network.py NAME [ARGUMENT...]` under scripts/hosts."""

import ctypes
import gc
import os
import resource
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

import sdmacoll
from sdmacoll._base.abort import abort
from sdmacoll._core.runtime import wait
from sdmacoll._transport.net import ucx
from sdmacoll._ucx.context import Context
from sdmacoll._ucx.library import NoUcxError
from sdmacoll._ucx.worker import Worker

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.data import block, gathered
from support.job import report
from support.paths import only
from support.sockets import listening_sockets

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
ACROSS = (RANK + SIZE // 2) % SIZE  # on the other of two equal hosts
LONG = 600_000  # more than one active message holds


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(1e-3)


def connects_on_first_use(comm):
    network = comm._connected().queues.collectives.team.transport.network
    assert network.connections() == 0
    WORLD.Barrier()
    comm.Barrier()  # in which one rank speaks for each host
    assert network.connections() == (RANK in (0, 2))
    WORLD.Barrier()


def first_puts_cross(comm):
    """A rank makes its first put to one whose own is arriving, which can crash UCX's TCP."""
    source = np.full(32 << 20, RANK + 1, np.uint8)
    with comm.window(source.size * (RANK % 2), np.uint8) as win:
        if RANK == 3:
            while not win.local[0]:
                pass
        if RANK % 2:
            win.put_signal(source, ACROSS)
            win.wait_signal(ACROSS, 1)
            assert (win.local == ACROSS + 1).all()


def calls_need_no_help_once_they_return(comm):
    """Each is followed at once by a blocking MPI call, which does not progress our UCX workers.
    The second time, blocking calls meet nonblocking ones."""

    def then_mpi(output, expected, call, *arguments):
        output[:] = 0
        request = call(*arguments)
        WORLD.Barrier()
        if request:
            request.Wait()
        assert expected is None or np.array_equal(output, expected), (call, len(output))

    for n in (8, LONG):
        own, one, many = block(n, RANK), np.empty(n, np.uint8), np.empty(n * SIZE, np.uint8)
        everyones = gathered(block, n, SIZE)
        total, copies = everyones.reshape(SIZE, n).sum(0, np.uint8), np.tile(own, SIZE)
        for name, output, expected, *arguments in [
            ("Barrier", one, None),
            ("Bcast", one, block(n, 0) if RANK else None, one if RANK else own),
            ("Allgather", many, everyones, own, many),
            ("Gather", many, None if RANK else everyones, own, many),
            ("Scatter", one, own, everyones, one),
            ("Alltoall", many, everyones, copies, many),
            ("Reduce", one, None if RANK else total, own, one),
            ("Allreduce", one, total, own, one),
            ("Reduce_scatter_block", one, total, copies, one),
        ]:
            for form in (name, "I" + name.lower() if RANK in (0, 3) else name):
                then_mpi(output, expected, getattr(comm, form), *arguments)
        message = (comm.p2p.Recv, one, ACROSS) if RANK < 2 else (comm.p2p.Send, own, ACROSS)
        then_mpi(one, block(n, ACROSS) if RANK < 2 else None, *message)
        with comm.window(n, np.uint8) as win:
            if RANK < 2:
                win.wait_signal(ACROSS, 1)
                assert np.array_equal(win.local, block(n, ACROSS))
            else:
                win.put_signal(own, ACROSS)
            WORLD.Barrier()


def fetch_adds_give_every_value_once(comm):
    with comm.window(1, "int64") as win:
        word = win.remote(0)
        first = word.atomic_fetch_add(0, 1)
        comm.Barrier()
        seen = [first]
        for _ in range(1999):
            seen.append(word.atomic_fetch_add(0, 1))
            if RANK < 2:  # or the on-node ranks would be done before the off-node ones begin
                time.sleep(1e-5)
        everyones = np.empty(2000 * SIZE, np.int64)
        comm.Allgather(np.array(seen), everyones)
        assert sorted(everyones) == list(range(2000 * SIZE))


def the_target_need_not_take_part(comm):
    def hold_the_gil():
        assert ctypes.PyDLL(None).pthread_spin_lock(ctypes.c_void_p(win.local.ctypes.data)) == 0

    def spin_lock(is_held):
        word = ctypes.c_int32()
        ctypes.CDLL(None).pthread_spin_init(ctypes.byref(word), 0)
        if is_held:
            ctypes.CDLL(None).pthread_spin_lock(ctypes.byref(word))
        return word.value

    for occupation in ("computes", "sits in MPI", "has closed the window"):
        with comm.window(4 + LONG, np.uint8) as win:
            win.local[:4].view(np.int32)[0] = spin_lock(is_held=True)
            if RANK == 0 and occupation == "has closed the window":
                win.close()
            WORLD.Barrier()
            if RANK == 0 and occupation == "computes":
                hold_the_gil()
            if RANK == SIZE - 1:
                target = win.remote(0)
                for n in (8, LONG):
                    target.put(block(n, RANK, n), 4)
                    target.get(back := np.empty(n, np.uint8), 4)
                    assert np.array_equal(back, block(n, RANK, n))
                target.atomic_swap(0, spin_lock(is_held=False), dtype="int32")
            WORLD.Barrier()
            assert RANK or np.array_equal(win.local[4:], block(LONG, SIZE - 1, LONG))


def nothing_is_left_behind(comm):
    def segments():
        return Path("/proc/self/maps").read_text().count("sdmacoll-segment")

    def usage():
        gc.collect()
        until(lambda: segments() == 1)  # with no further call, and only `comm`'s remains
        pages = map(int, Path("/proc/self/statm").read_text().split()[:2])
        return np.array([len(os.listdir("/proc/self/fd")), *(count >> 8 for count in pages)])

    def churn(turn):
        twin = comm.Dup()
        win = twin.window(LONG, np.uint8)
        twin.Allreduce(MPI.IN_PLACE, source.copy())
        win.put_signal(source, ACROSS)
        win.wait_signal(ACROSS, 1)
        if turn % 2:  # the others are just dropped
            win.close()
            twin.Free()

    source = block(LONG, RANK)
    churn(0)
    before = usage()
    for turn in range(8):
        churn(turn)
    descriptors, mapped, resident = usage() - before  # the last two in MiB
    assert (descriptors, mapped < 40, resident < 8) == (0, True, True), (mapped, resident)


def two_by_two():
    with sdmacoll.Comm(WORLD, timeout=30) as comm:
        for check in [
            connects_on_first_use,
            first_puts_cross,
            calls_need_no_help_once_they_return,
            fetch_adds_give_every_value_once,
            the_target_need_not_take_part,
            nothing_is_left_behind,
        ]:
            check(comm)
            report(check.__name__)


def without_need_or_means():
    def gather(comm):
        comm.Allgather(block(9, comm.rank), recv := np.empty(9 * comm.size, np.uint8))
        assert np.array_equal(recv, gathered(block, 9, comm.size))
        return comm.stats()

    with sdmacoll.Comm(WORLD.Split_type(MPI.COMM_TYPE_SHARED)) as on_node:
        assert gather(on_node) == only("shm", 1)
        assert not ucx._networks
    missing = mock.patch.object(ucx, "Context", side_effect=NoUcxError("UCX was not found"))
    with missing if RANK == 1 else nullcontext(), sdmacoll.Comm(WORLD) as comm:
        assert gather(comm) == only("mpi", 1)
        report(comm._connected().describe())
    with sdmacoll.Comm(WORLD) as comm:
        assert gather(comm) == only("ucx", 1)


def chooses(after=None):
    if after:  # a UCX of ours, as endpoints start one
        _worker = Worker(Context(["tag"], {"TLS": "tcp"}))
    WORLD.Barrier()
    before = listening_sockets().items()
    with sdmacoll.Comm(WORLD) as comm:
        comm.Barrier()
        (path,) = (name for name, calls in comm.stats().items() if calls)
        opened = sorted(port for _, (_, port) in listening_sockets().items() - before)
        report(f"{path}, with new ports {opened}: {comm._connected().describe()}")


def forces_a_network():
    missing = mock.patch.object(ucx, "Context", side_effect=NoUcxError("UCX was not found"))
    for wish in ("ucx", ["ucx", "mpi"][RANK]):
        os.environ["SDMACOLL_NETWORK"] = wish
        with missing if RANK == 1 else nullcontext(), pytest.raises(sdmacoll.Error) as caught:
            sdmacoll.Comm(WORLD)
        report(caught.value)


def reduces():
    """Of 32 MiB."""
    send, recv = np.full(4 << 20, RANK + 1.0), np.ones(4 << 20)
    with sdmacoll.Comm(WORLD) as comm:
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        comm.Reduce(send, recv)
        comm.Iallreduce(send, recv).Wait()
        assert (recv == SIZE * (SIZE + 1) / 2).all()
        report(f"grew by {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before >> 10} MiB")


def calls_that_need_rank_1(**options):
    """Each has a communicator or window of its own, since a failure ends that."""
    comm, source = sdmacoll.Comm(WORLD, **options), np.ones(LONG, np.uint8)
    signals, puts, atomics = (comm.window(LONG, np.uint8) for _ in range(3))
    calls = {
        "collective": lambda: comm.Allgather(source, np.empty(LONG * SIZE, np.uint8)),
        "receive": lambda: comm.p2p.Recv(source.copy(), 1),
        "wait_signal": lambda: signals.wait_signal(1, 1),
        "quiet": lambda: (puts.put(source, 1), puts.quiet()),
        "atomic": lambda: atomics.remote(1).atomic_add(0, 1, dtype="int32"),
    }
    if RANK == 0:
        calls["quiet"]()
    comm.Barrier()
    return calls


def loses_rank_1(how):
    def attempt(name):
        try:
            calls[name]()
            report(f"{name}: completed")
        except sdmacoll.Error as error:
            report(f"{name}: {type(error).__name__}: {error}")

    global calls
    if how == "cut":
        timed = calls_that_need_rank_1(timeout=1.5)
        calls = {f"timed {name}": call for name, call in timed.items()}
        os.environ["SDMACOLL_SILENCE"] = "0.5"
        calls |= calls_that_need_rank_1()
    else:
        calls = calls_that_need_rank_1()
    pid = WORLD.bcast(os.getpid(), root=1)
    WORLD.Barrier()
    if RANK == 1:
        if how == "raise":
            raise KeyError("no such sample")
        if how == "exit":
            return
        time.sleep(60)
    if how == "cut":
        subprocess.run(["cut-link", "host2"], check=True)
    if how == "kill":
        os.kill(pid, signal.SIGKILL)
        until(lambda: not Path(f"/proc/{pid}").exists())
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(attempt, calls))
    if how == "cut":
        abort(1)
    if how == "kill":
        os._exit(1)  # MPI_Finalize would wait for the dead


def is_stopped(who):
    """A helper stops the ranks, as a scheduler or a debugger does, while rank 0 waits."""
    if who == "all":
        os.environ["SDMACOLL_SILENCE"] = "1"
    wait.WARN_AFTER_SECONDS = 1
    comm = sdmacoll.Comm(WORLD, timeout=1.5 if who == "all" else None)
    comm.Barrier()
    pids = " ".join(map(str, WORLD.allgather(os.getpid())[who != "all" :][::-1]))
    if RANK == 1:
        time.sleep(0.1)
        script = (
            f"for pid in {pids}; do kill -STOP $pid; sleep 0.1; done; sleep 2; kill -CONT {pids}"
        )
        subprocess.run(["sh", "-c", script], check=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        comm.Barrier()
    report(f"went on after {[str(warning.message) for warning in caught]}")


globals()[sys.argv[1]](*sys.argv[2:])
