"""Comm as a drop-in MPI.Intracomm."""

import copy
import gc
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI
from support.arrays import (
    ON_GPU,
    gathered,
    same,
    sized,
    values,
    zeros,
)
from support.paths import NETWORK, NETWORK_PATHS, connect, counter_of, device_of, only, set_up_gpu

import sdmacoll
from sdmacoll._api import queues
from sdmacoll._base.mpi_bootstrap import MpiBootstrap
from sdmacoll._gpu.context import this_gpu
from sdmacoll._memory.arenas import own_heap
from sdmacoll._transport.net.transport import release_memory

pytestmark = [pytest.mark.mpi, pytest.mark.any_route]


def gathers(comm, count=5, turn=0):
    recv = zeros(count * comm.size, "int32")
    comm.Allgather(values(count, comm.rank, turn), recv)
    return same(recv, gathered(values, count, comm.size, turn))


def test_shares_the_handle_and_inherits_the_rest(comm, path):
    assert isinstance(comm, MPI.Intracomm)
    assert comm.handle == MPI.COMM_WORLD.handle
    assert comm.allreduce(comm.rank) == sum(range(comm.size))
    request = MPI.COMM_WORLD.isend(comm.rank, (comm.rank + 1) % comm.size)
    assert comm.recv() == (comm.rank - 1) % comm.size
    request.wait()
    assert comm.stats() == only(path, 0, barriers=1)


def spans(comm):
    return len(comm._connected().machines) > 1


def on_one_machine(path):
    """The counter of its calls there."""
    return {"hosts": "shm", "mpi": "shm", "gpu": "sdma"}.get(path, counter_of(path))


def idup(comm):
    made, request = comm.Idup()
    request.Wait()
    return made


DERIVED = {
    "Dup": lambda c: c.Dup(),
    "Clone": lambda c: c.Clone(),
    "Dup_with_info": lambda c: c.Dup_with_info(MPI.INFO_NULL),
    "Idup": idup,
    "Split": lambda c: c.Split(c.rank % 2, key=-c.rank),
    "Split_type": lambda c: c.Split_type(MPI.COMM_TYPE_SHARED),
    "Create": lambda c: c.Create(c.group),
    "Create_group": lambda c: c.Create_group(c.group),
    "Create_cart": lambda c: c.Create_cart([c.size], periods=[True]),
    "Create_graph": lambda c: c.Create_graph(range(1, c.size + 1), range(c.size)),
    "Create_dist_graph": lambda c: c.Create_dist_graph([c.rank], [1], [c.rank]),
    "Create_dist_graph_adjacent": lambda c: c.Create_dist_graph_adjacent([c.rank], [c.rank]),
}


@pytest.mark.parametrize("name", DERIVED)
def test_derived_communicators_are_accelerated_and_owned(comm, path, name):
    made, plain = DERIVED[name](comm), DERIVED[name](MPI.COMM_WORLD)
    assert isinstance(made, sdmacoll.Comm)
    assert isinstance(made, type(plain))
    assert MPI.Comm.Compare(made, plain) == MPI.CONGRUENT
    assert gathers(made)
    counter = counter_of(path) if spans(made) else on_one_machine(path)
    assert made.stats() == only(path, 0) | {counter: 1}
    plain.Free()
    made.Free()
    assert made == MPI.COMM_NULL
    made.Free()


def test_topologies_keep_their_methods(comm, path):
    plain = MPI.COMM_WORLD.Create_cart([comm.size, 1], periods=[True, False])
    with sdmacoll.Comm(plain) as wrapped:
        assert wrapped.Shift(0, 1) == plain.Shift(0, 1)
    plain.Free()
    with (
        comm.Create_cart([comm.size, 1]) as grid,
        grid.Sub([True, False]) as row,
        row.Dup() as twin,
    ):
        assert twin.coords == [comm.rank]
        assert gathers(twin)
        assert twin.stats() == only(path, 1)


def test_ranks_left_out_of_a_split_get_the_null_communicator(comm):
    made = comm.Split(0 if comm.rank == 0 else MPI.UNDEFINED)
    assert (made == MPI.COMM_NULL) == (comm.rank != 0)
    if made:
        assert gathers(made)
        made.Free()


def test_the_null_communicator_can_be_wrapped():
    with sdmacoll.Comm(MPI.COMM_NULL) as comm:
        assert comm == MPI.COMM_NULL
        with pytest.raises(ValueError, match="COMM_NULL"):
            comm.Barrier()


def test_wrappers_of_one_handle_do_not_meet(path):
    """Rank 0 broadcasts on them in one order, and the others receive in the other."""
    with connect(path) as first, connect(path) as second, ThreadPoolExecutor() as pool:
        set_up_gpu(first)
        set_up_gpu(second)
        buffers = [values(4, first.rank, turn) for turn in range(2)]
        calls = []
        for index in (0, 1) if first.rank == 0 else (1, 0):
            calls.append(pool.submit((first, second)[index].Bcast, buffers[index]))
            time.sleep(0.02)
        assert [call.result() for call in calls] == [None, None]
    assert same(buffers, [values(4, 0, turn) for turn in range(2)])


def test_free_spares_what_was_wrapped(path):
    plain = MPI.COMM_WORLD.Dup()
    for wrapper in (connect(path), sdmacoll.Comm(plain)):
        wrapper.Free()
        wrapper.free()
        with pytest.raises(sdmacoll.Error, match="closed: this rank freed the communicator"):
            wrapper.Barrier()
    for spared in (plain, MPI.COMM_WORLD):
        assert spared.allgather(spared.rank) == list(range(spared.size))
    plain.Free()


def test_a_root_may_leave_before_its_message_is_read(path):
    comm, buffer = connect(path), values(5, MPI.COMM_WORLD.rank)
    if comm.rank != 0 and path not in ("sdma", "gpu"):
        MPI.COMM_WORLD.recv(source=0)
    comm.Bcast(buffer)
    comm.Free()
    if comm.rank == 0 and path not in ("sdma", "gpu"):
        for peer in range(1, comm.size):
            MPI.COMM_WORLD.send("gone", peer)
    assert same(buffer, values(5, 0))


def test_subclasses_can_override_and_copies_are_local():
    class Counting(sdmacoll.Comm):
        def Allgather(self, sendbuf, recvbuf):
            self.seen = len(sendbuf)
            super().Allgather(sendbuf, recvbuf)

    with Counting(MPI.COMM_WORLD) as comm, comm.Dup() as twin:
        assert gathers(twin, 7)
        assert (twin.seen, twin.stats()[NETWORK if spans(twin) else sized("shm", "sdma")]) == (7, 1)
        assert copy.deepcopy({"comm": comm})["comm"] is comm
        assert pickle.loads(pickle.dumps(comm)) == MPI.COMM_WORLD


@pytest.mark.any_route
@pytest.mark.host_memory
def test_threads_derive_communicators_at_once(comm, path):
    def work(own):
        with own:
            for _ in range(5):
                own.Dup().Free()
            return gathers(own)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, [comm.Dup() for _ in range(3)]))


def test_threads_use_different_communicators_at_once(comm, path):
    twins, results, turns = [comm.Dup() for _ in range(3)], {}, sized(20, 6)

    def work(index):
        results[index] = sum(gathers(twins[index], 9**index * 300, turn) for turn in range(turns))

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == dict.fromkeys(range(3), turns)
    for twin in twins:
        assert twin.stats() == only(path, turns)
        twin.Free()


def test_communicators_and_windows_leave_nothing_behind(path):
    def usage():
        gc.collect()
        if ON_GPU:  # its memory is given back once all ranks have left
            MPI.COMM_WORLD.Barrier()
            this_gpu().reclaim()
        while path in NETWORK_PATHS and release_memory():  # likewise
            time.sleep(1e-3)
        segments = Path("/proc/self/maps").read_text().count("sdmacoll-segment")
        return segments, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    def churn(turn):
        comm = connect(path)
        window = comm.window(10, device=device_of(path))
        with comm.Dup() as twin:
            assert gathers(twin, turn=turn)
        if turn % 2:  # the others are just dropped
            window.close()
            comm.Free()

    churn(0)
    before = usage()
    for turn in range(10):
        churn(turn)
    slack = sized(0, 4)  # the GPU's watchdog comes and goes, and may be holding the last ones
    assert np.abs(np.subtract(usage(), before)).max() <= slack


@pytest.mark.host_memory
def test_arguments_are_converted_as_mpi4py_converts_them(comm):
    for color in (comm.rank / 2, np.bool_(comm.rank % 2), np.float32(comm.rank % 2)):
        plain = MPI.COMM_WORLD.Split(color, -0.5 - comm.rank)
        with comm.Split(color, -0.5 - comm.rank) as part:
            assert part.Compare(plain) == MPI.CONGRUENT
        plain.Free()
    for root in (comm.size - 0.5, np.bool_(comm.size > 1), np.array(comm.size - 1)):
        comm.Bcast(buffer := values(3, comm.rank), root)
        assert same(buffer, values(3, int(root)))
        comm.p2p.Sendrecv(buffer, comm.rank + 0.5, 2.0, buffer, np.int8(comm.rank), 2.5)


@pytest.mark.host_memory
@pytest.mark.mpi(min_size=2)
def test_a_grid_that_leaves_a_rank_out(comm):
    members = comm.size - 1
    star = range(1, members + 1), [0] * members
    for made in (comm.Create_cart([members]), comm.Create_graph(*star)):
        assert isinstance(made, sdmacoll.Comm) == (comm.rank < members)
        assert gathers(made) if made else made == MPI.COMM_NULL
        made.free()


@pytest.mark.host_memory
def test_a_pickle_becomes_the_receivers_own_wrapper(comm, path):
    with connect(path) as newer:
        sent = comm.bcast({"comm": comm, "newer": newer})
        assert sent["comm"] is comm
        assert sent["newer"] is newer
        assert gathers(sent["comm"])
        pickled = pickle.dumps(newer)
    assert pickle.loads(pickled) is not newer
    with comm.Dup() as derived, pytest.raises(ValueError, match="cannot serialize"):
        pickle.dumps(derived)


@pytest.mark.host_memory
def test_attribute_callbacks_run_as_often_as_in_mpi4py(path):
    def story(wrap):
        events = []
        key = MPI.Comm.Create_keyval(
            lambda *_: events.append("copy") or 1, lambda *_: events.append("delete")
        )
        MPI.COMM_WORLD.Set_attr(key, 1)
        comm = wrap()
        for made in (comm.Dup(), idup(comm), comm.Split()):
            made.Barrier()
            events.append(made.Get_attr(key))
            made.Free()
        MPI.COMM_WORLD.Delete_attr(key)
        return events

    assert story(lambda: connect(path)) == story(lambda: MPI.COMM_WORLD)


@pytest.mark.host_memory
def test_what_mpi_would_refuse_is_an_mpi_exception_too(comm):
    data = np.zeros(2)
    for kind, error_class, attempt in [
        (ValueError, MPI.ERR_ROOT, lambda: comm.Bcast(data, comm.size)),
        (TypeError, MPI.ERR_OP, lambda: comm.Allreduce(MPI.IN_PLACE, data, MPI.BAND)),
        (ValueError, MPI.ERR_OP, lambda: comm.Ireduce(data, data.copy(), MPI.OP_NULL)),
        (ValueError, MPI.ERR_TYPE, lambda: comm.Bcast([data, 1, MPI.DATATYPE_NULL])),
        (ValueError, MPI.ERR_TRUNCATE, lambda: comm.Allgather(data, np.zeros(comm.size))),
        (ValueError, MPI.ERR_RANK, lambda: comm.p2p.Send(data, comm.size)),
        (ValueError, MPI.ERR_ARG, lambda: comm.Split(-7)),
        (ValueError, MPI.ERR_COMM, lambda: sdmacoll.Comm(MPI.COMM_NULL).Barrier()),
    ]:
        with pytest.raises(MPI.Exception) as caught:
            attempt()
        copied = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copied, kind)
        assert (copied.Get_error_class(), str(copied)) == (error_class, str(caught.value))


def footprint():
    """Descriptors, shared mappings, and the bytes that the heap has."""
    maps = Path("/proc/self/maps").read_text().count("sdmacoll-segment")
    return (
        len(os.listdir("/proc/self/fd")),
        maps,
        os.fstat(own_heap().file.fileno()).st_blocks * 512,
    )


@pytest.mark.host_memory
def test_derived_communicators_take_only_the_pages_that_they_use(path):
    with (
        connect(path) as comm,
        mock.patch.object(MpiBootstrap, "share", side_effect=AssertionError),
    ):
        comm.Dup().Free()
        descriptors, mappings, nbytes = footprint()
        twins = [comm.Dup() for _ in range(20)]
        assert footprint()[:2] <= (descriptors + 8 * (path in NETWORK_PATHS), mappings)
        assert footprint()[2] - nbytes < 20 * (32 << 10)
        for turn, twin in enumerate(twins):
            twin.Bcast(buffer := values(100_000, twin.rank, turn))
            assert same(buffer, values(100_000, 0, turn))
            twin.Free()
        for turn in range(60):  # on memory that others have left
            with comm.Split(turn % 2 and comm.rank % 2, -comm.rank) as part:
                ranks = part.allgather(comm.rank)
                send, recv = values(3, comm.rank, turn), zeros(3, "int32")
                part.p2p.Sendrecv(send, (part.rank + 1) % part.size, recvbuf=recv)
                assert same(recv, values(3, ranks[part.rank - 1], turn))
        assert path in NETWORK_PATHS or footprint()[2] - nbytes < 1 << 20


@pytest.mark.host_memory
def test_a_rank_without_memory_for_a_derived_communicator(path):
    refusal = mock.patch.object(queues, "Part", side_effect=MemoryError("none left"))
    with connect(path) as comm:
        words = "rank 0 has no memory" if comm.rank else "none left"
        with nullcontext() if comm.rank else refusal, pytest.raises(MemoryError, match=words):
            comm.Dup()
        with comm.Dup() as twin:
            assert twin.allreduce(comm.rank) == sum(range(comm.size))
