"""comm.p2p: delivery on every route, MPI's matching, and flow control."""

import time

import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.arrays import (
    Guarded,
    block,
    empty,
    host,
    same,
    sized,
    values,
    zeros,
)
from support.paths import connect, effective, is_off_node, only

import sdmacoll
from sdmacoll._transport.sdma.transport import packets_executed

pytestmark = pytest.mark.mpi

WORLD = MPI.COMM_WORLD
LEFT, RIGHT = (WORLD.rank - 1) % WORLD.size, (WORLD.rank + 1) % WORLD.size
LARGEST_WHOLE = 32 << 10
LARGE = 300_001
THRESHOLDS = [32, 64, LARGEST_WHOLE, 64 << 10, sized(256 << 10, 128 << 10), *sized([1 << 20], [])]
SIZES = [0, 1, 3, 127, *(edge + step for edge in THRESHOLDS for step in (-1, 0, 1))]

pair = pytest.mark.mpi(min_size=2)


def summary(status):
    return status.source, status.tag, status.count, status.cancelled


def empty_summary(source=MPI.ANY_SOURCE):
    return source, MPI.ANY_TAG, 0, False


@pytest.mark.parametrize("shared", [False, True], ids=["numpy", "shared"])
def test_exact_bytes_around_every_threshold(comm, path, shared):
    status = MPI.Status()
    for turn, nbytes in enumerate(SIZES):
        send, recv = Guarded(nbytes, shared, shift=turn % 3), Guarded(nbytes, shared, turn % 5)
        send.bytes[:] = block(nbytes, comm.rank, turn)
        comm.p2p.Sendrecv(send.bytes, RIGHT, turn, recv.bytes, status=status)
        assert recv.holds(block(nbytes, LEFT, turn)), nbytes
        assert summary(status) == (LEFT, turn, nbytes, False)
    assert comm.stats() == only(path, 2 * len(SIZES))


ROUTES = {  # by whether the send buffer and the receive buffer are shared: for Send, for Isend
    "shm": {(0, 0): "split pull", (0, 1): "split push", (1, 0): "split pull", (1, 1): "split pull"},
    "staged": {
        (0, 0): "staged staged",
        (0, 1): "push push",
        (1, 0): "pull pull",
        (1, 1): "split pull",
    },
    "gpu": {
        (0, 0): "staged staged",
        (0, 1): "push push",
        (1, 0): "staged staged",
        (1, 1): "push push",
    },
    "sdma": {
        (0, 0): "staged staged",
        (0, 1): "push push",
        (1, 0): "staged staged",
        (1, 1): "push push",
    },
}


@pair
@pytest.mark.parametrize("nbytes", [9, LARGE, *sized([3 << 20], [])])
@pytest.mark.parametrize("shared", [(0, 0), (0, 1), (1, 0), (1, 1)], ids=str)
def test_each_route(path, shared, nbytes):
    with connect(path) as comm:
        if is_off_node(comm, 0, 1):
            routes = ["push"] * 2
        else:
            routes = ROUTES[effective("shm" if path == "hosts" else path, comm)][
                shared if path == "gpu" else sized(shared, (0, 0))
            ].split()
        for turn, route in enumerate(routes if nbytes > 9 else ["eager"] * 2):
            before, packets = comm.p2p._counts.routes(), packets_executed()["copy"]
            buffer = Guarded(nbytes, shared[min(comm.rank, 1)], shift=1)
            if comm.rank == 0:
                buffer.bytes[:] = block(nbytes, 0, turn)
                comm.p2p.Isend(buffer.bytes, 1).Wait() if turn else comm.p2p.Send(buffer.bytes, 1)
            elif comm.rank == 1:
                comm.p2p.Recv(buffer.bytes, 0)
            WORLD.Barrier()
            if comm.rank < 2:
                assert buffer.holds(block(nbytes, 0, turn))
                assert comm.p2p._counts.routes() == before | {route: before[route] + 1}
            if comm.rank == 0:
                assert (packets_executed()["copy"] > packets) == (path == "sdma")
            WORLD.Barrier()


@pytest.mark.parametrize("nbytes", [5, LARGE])
def test_tags_are_matched_out_of_order_and_equal_ones_in_order(comm, nbytes):
    tags = [3, 1, 3, 2, 1, 3]
    sends = [
        comm.p2p.Isend(block(nbytes + turn, comm.rank, turn), RIGHT, tag)
        for turn, tag in enumerate(tags)
    ]
    recv, status = empty(nbytes + 10, np.uint8), MPI.Status()
    for wanted, turn in [(2, 3), (1, 1), (MPI.ANY_TAG, 0), (1, 4), (3, 2), (MPI.ANY_TAG, 5)]:
        comm.p2p.Recv(recv, LEFT, wanted, status)
        assert summary(status) == (LEFT, tags[turn], nbytes + turn, False)
        assert same(recv[: status.count], block(nbytes + turn, LEFT, turn))
    MPI.Request.Waitall(sends)


def test_a_short_message_does_not_overtake_a_long_one(comm):
    buffers = [zeros(LARGE, np.uint8) for _ in range(2)]
    requests = [comm.p2p.Irecv(buffer, LEFT) for buffer in buffers]
    requests += [comm.p2p.Isend(block(n, comm.rank, n), RIGHT) for n in (LARGE, 8)]
    for request in reversed(requests):
        request.Wait()
    assert same(buffers[0], block(LARGE, LEFT, LARGE))
    assert same(buffers[1], np.pad(data.block(8, LEFT, 8), (0, LARGE - 8)))


@pytest.mark.parametrize("count", [3, 50_000])
def test_any_source_with_probes(comm, count):
    requests = [comm.p2p.Isend(values(count + comm.rank, comm.rank), 0, comm.rank + 10)]
    if comm.rank == 0:
        status, seen = MPI.Status(), []
        for turn in range(comm.size):
            while not (comm.p2p.Probe if turn % 2 else comm.p2p.Iprobe)(status=status):
                pass
            recv = empty(status.Get_count(MPI.INT32_T), "int32")
            assert comm.p2p.Iprobe(status.source, status.tag)
            assert not comm.p2p.Iprobe(status.source, status.tag + 1)
            comm.p2p.Recv(recv, status.source, status.tag)
            assert same(recv, values(count + status.source, status.source))
            seen.append((status.source, status.tag))
        assert sorted(seen) == [(rank, rank + 10) for rank in range(comm.size)]
        assert not comm.p2p.Iprobe()
    requests[0].Wait()


@pytest.mark.any_route
def test_proc_null_moves_nothing(comm, path):
    recv, status = values(4, 0), MPI.Status()
    comm.p2p.Send(recv, MPI.PROC_NULL)
    comm.p2p.Isend(None, MPI.PROC_NULL).Wait()
    for receive in [
        lambda: comm.p2p.Recv(recv, MPI.PROC_NULL, status=status),
        lambda: comm.p2p.Probe(MPI.PROC_NULL, status=status),
        lambda: comm.p2p.Sendrecv(recv, MPI.PROC_NULL, 0, recv, MPI.PROC_NULL, status=status),
        lambda: comm.p2p.Irecv(recv, MPI.PROC_NULL).Wait(status),
    ]:
        status.source, status.tag, status.count = 5, 5, 5
        receive()
        assert summary(status) == empty_summary(MPI.PROC_NULL)
    assert same(recv, values(4, 0))
    assert comm.stats() == only(path, 0)


def test_a_send_to_self_needs_no_receive_at_any_size(path):
    with connect(path) as comm:
        for nbytes in (4, 3 << 20):
            comm.p2p.Send(block(nbytes, comm.rank), comm.rank, nbytes)
        for nbytes in (3 << 20, 4):
            recv = Guarded(nbytes)
            comm.p2p.Recv(recv.bytes, comm.rank, nbytes)
            assert recv.holds(block(nbytes, comm.rank))


def test_the_matching_space_is_not_mpis(comm):
    requests = [comm.Isend(data.values(2, 1), RIGHT, 5), comm.p2p.Isend(values(2, 2), RIGHT, 5)]
    ours, theirs = zeros(2, "int32"), np.zeros(2, "int32")
    comm.p2p.Recv(ours)
    comm.Recv(theirs, LEFT)
    MPI.Request.Waitall(requests)
    assert same([ours, theirs], [values(2, 2), values(2, 1)])


@pytest.mark.parametrize("count", [6, 40_000])
def test_strided_buffers_keep_what_a_short_message_does_not_reach(comm, count):
    field = values(3 * count, comm.rank).reshape(count, 3)
    expected = host(field).copy()
    expected[: count - 2, 2] = data.values(3 * count, LEFT)[::3][: count - 2]
    comm.p2p.Sendrecv(field[:-2, 0], RIGHT, recvbuf=field[:, 2], source=LEFT)
    assert same(field, expected)


def test_a_datatype_may_be_freed_before_its_receive_ends(comm):
    recv = zeros(8, "int32")
    odd = MPI.INT32_T.Create_vector(4, 1, 2).Commit()
    requests = [comm.p2p.Irecv([recv, 1, odd], LEFT)]
    odd.Free()
    comm.Barrier()
    requests.append(comm.p2p.Isend(values(4, comm.rank), RIGHT))
    MPI.Request.Waitall(requests)
    assert same(recv[::2], values(4, LEFT))
    assert not host(recv)[1::2].any()


@pytest.mark.parametrize("nbytes", [16, LARGE])
def test_sendrecv_may_use_one_buffer(comm, nbytes):
    buffer = block(nbytes, comm.rank)
    comm.p2p.Sendrecv(buffer, RIGHT, recvbuf=buffer, source=LEFT)
    assert same(buffer, block(nbytes, LEFT))


@pytest.mark.parametrize("shared", [False, True], ids=["numpy", "shared"])
@pytest.mark.parametrize(("sent", "room"), [(9, 8), (5000, 0), (LARGE, 0), (LARGE, LARGE - 1)])
def test_truncation_spares_the_guards_and_later_messages(path, sent, room, shared):
    with connect(path) as comm:
        sends = [comm.p2p.Isend(block(sent, comm.rank, turn), RIGHT) for turn in range(3)]
        for turn, receive in enumerate([comm.p2p.Recv, lambda b: comm.p2p.Irecv(b).Wait()]):
            recv = Guarded(room, shared)
            with pytest.raises(sdmacoll.Error, match=f"{sent} bytes .* holds {room},") as caught:
                receive(recv.bytes)
            assert caught.value.Get_error_class() == MPI.ERR_TRUNCATE
            assert recv.holds(block(sent, LEFT, turn)[:room])
        recv = Guarded(sent, shared)
        comm.p2p.Recv(recv.bytes)
        assert recv.holds(block(sent, LEFT, 2))
        MPI.Request.Waitall(sends)


@pair
@pytest.mark.parametrize("nbytes", [8, 3000])
def test_a_sender_that_outruns_its_receiver_is_slowed(path, nbytes):
    count, source = sized(1500, 300), block(nbytes + 1500, 0)
    with connect(path) as comm:
        if comm.rank == 0:
            requests = [comm.p2p.Isend(source[turn:][:nbytes], 1) for turn in range(count)]
            assert 10 < sum(request.Test() for request in requests) <= 256
        WORLD.Barrier()
        if comm.rank == 0:
            for turn in range(count):
                comm.p2p.Send(source[turn:][:nbytes], 1)
            MPI.Request.Waitall(requests)
        if comm.rank == 1:
            recv = empty((2, count, nbytes), np.uint8)
            for turn in range(2 * count):
                comm.p2p.Recv(recv[divmod(turn, count)], 0)
            rows = np.lib.stride_tricks.sliding_window_view(host(source), nbytes)
            assert (host(recv) == rows[:count]).all()


@pair
def test_a_full_backlog_bounds_memory_and_holds_up_no_later_tag(path):
    with connect(path) as comm:
        count, nbytes, backlog = (
            (80, 160_000, 8 << 20) if is_off_node(comm, 0, 1) else (200, 20_000, 1 << 20)
        )
        if comm.rank == 0:
            requests = [comm.p2p.Isend(block(nbytes, 0, tag), 1, tag) for tag in range(count)]
            MPI.Request.Waitall(requests)
        if comm.rank == 1:
            recv = empty(nbytes, np.uint8)
            for tag in reversed(range(count)):
                comm.p2p.Recv(recv, 0, tag)
                assert same(recv, block(nbytes, 0, tag))
            assert 0 < comm.p2p._counts.routes()["eager"] * nbytes <= backlog


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p, b: p.Send(b, WORLD.size), ValueError, f"dest is {WORLD.size}, but"),
        (lambda p, b: p.Isend(b, MPI.ANY_SOURCE), ValueError, "dest is -"),
        (lambda p, b: p.Irecv(b, -77), ValueError, "source is -77"),
        (lambda p, b: p.Send(b, 0, MPI.ANY_TAG), ValueError, "only a receive or a probe"),
        (lambda p, b: p.Iprobe(0, -9), ValueError, "tag is -9"),
        (lambda p, b: p.Recv(bytes(4)), BufferError, "buf is read-only"),
        (lambda p, b: p.Recv(b, status=3), TypeError, "status must be an MPI.Status"),
        (lambda p, b: p.Send([b, 99, MPI.INT], 0), ValueError, "need 99"),
        (lambda p, b: p.Sendrecv(b, RIGHT, 0, "text"), TypeError, "recvbuf is of type str"),
    ],
)
@pytest.mark.any_route
def test_bad_arguments_send_nothing(comm, call, error, message):
    buffer = values(4, comm.rank)
    with pytest.raises(error, match=message):
        call(comm.p2p, buffer)
    comm.p2p.Sendrecv(values(4, comm.rank, 1), RIGHT, recvbuf=buffer)
    assert same(buffer, values(4, LEFT, 1))


@pytest.mark.any_route
def test_a_receive_that_times_out_takes_no_later_message(path):
    with connect(path, timeout=60) as patient, connect(path, timeout=0.3) as comm:
        sends = [comm.p2p.Isend(values(1, 0), RIGHT, 4)]
        patient.Barrier()
        expected = f"with tag 5 .*tag 4 from rank {LEFT}"
        recv = zeros(1, "int32")
        with pytest.raises(sdmacoll.TimeoutError, match=expected):
            comm.p2p.Recv(recv, LEFT, 5)
        patient.Barrier()
        sends.append(comm.p2p.Isend(values(1, 7), RIGHT, 5))
        patient.Barrier()
        comm.p2p.Recv(recv, LEFT, 5)
        assert same(recv, values(1, 7))
        comm.p2p.Recv(recv, LEFT, 4)
        MPI.Request.Waitall(sends)


@pair
def test_a_send_that_is_given_up_is_never_delivered(path):
    with connect(path, timeout=1 if WORLD.rank == 0 else None) as comm:
        if comm.rank == 0:
            with pytest.raises(sdmacoll.TimeoutError, match=r"rank 1 .* to receive it"):
                comm.p2p.Send(block(LARGE, 0), 1)
            with pytest.raises(sdmacoll.TimeoutError, match="failed earlier"):
                comm.p2p.Iprobe()
        WORLD.Barrier()
        if comm.rank == 1:
            with pytest.raises(sdmacoll.PeerLostError, match="gave up with TimeoutError"):
                comm.p2p.Recv(empty(LARGE, np.uint8), 0)
        WORLD.Barrier()


@pair
def test_what_a_rank_sent_before_it_left_arrives_and_then_it_is_missed(path):
    with connect(path) as comm:
        if comm.rank != 0:
            comm.p2p.Send(values(100, comm.rank), 0)
            comm.Free()
        WORLD.Barrier()
        if comm.rank == 0:
            recv = zeros(100, "int32")
            for call in (lambda: comm.p2p.Recv(recv, 1, 9), lambda: comm.p2p.Send(bytes(LARGE), 1)):
                with pytest.raises(sdmacoll.PeerLostError, match=r"rank 1 .* freed"):
                    call()
            for source in range(1, comm.size):
                comm.p2p.Recv(recv, source)
                assert same(recv, values(100, source))
            with pytest.raises(sdmacoll.PeerLostError, match="freed"):
                comm.p2p.Probe()


@pytest.mark.mpi(min_size=3)
@pytest.mark.parametrize("orderly", [True, False])
@pytest.mark.any_route
def test_any_source_minds_only_a_rank_that_failed(path, orderly):
    comm, recv = connect(path), zeros(1, "int32")
    if comm.rank == 1:
        comm.__exit__(*[None] * 3 if orderly else (KeyError, KeyError("oops"), None))
    WORLD.Barrier()
    if comm.rank == 0:
        request = comm.p2p.Irecv(recv)
        if not orderly:
            with pytest.raises(sdmacoll.PeerLostError, match=r"rank 1 .*oops"):
                request.Wait()
        else:
            time.sleep(0.25)
            assert not request.Test()
    WORLD.Barrier()
    if orderly and comm.rank == 2:
        comm.p2p.Send(values(1, 2), 0)
    if orderly and comm.rank == 0:
        request.Wait()
        assert same(recv, values(1, 2))
    comm.Free()


def test_before_set_up_it_says_what_to_do(comm):
    later, request = comm.Idup()
    request.Wait()
    with pytest.raises(sdmacoll.Error, match=r"from Idup.*call Barrier"):
        later.p2p.Send(b"", 0)
    later.Barrier()
    assert not later.p2p.Iprobe()
    later.Free()
    with pytest.raises(sdmacoll.Error, match="closed"):
        later.p2p.Isend(b"", 0)
