"""Exact bytes at every threshold, on every route."""

import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.arrays import (
    FILLER,
    Guarded,
    address,
    block,
    empty,
    gathered,
    same,
    sized,
    values,
    zeros,
)
from support.paths import ON_TREE, effective, only, takes_route

import sdmacoll
from sdmacoll._core.shm.planner import HEADER_SLOTS
from sdmacoll._transport.shm.copy import STREAM_TO_PEERS, STREAM_TO_SELF

pytestmark = pytest.mark.mpi

INLINE, DIRECT = 8 << 10, 1 << 10
# The header's own line, offers, vector kernels, merged puts, slots, merged passes, chunks, blocks.
EDGES = [40, DIRECT, 2 << 10, 4 << 10, INLINE, 24 << 10, 64 << 10, 128 << 10, 256 << 10]
# On the GPU: a round of Allgather and of Bcast, in the 64 KiB of staging that its jobs have.
EDGES = sized(EDGES, [(64 << 10) // MPI.COMM_WORLD.size // 256 * 256, 64 << 10])
SIZES = [
    0,
    1,
    3,
    127,
    *(edge + step for edge in EDGES for step in (-1, 0, 1)),
    sized(1 << 20, 1 << 17) + 77,
]
SHARING = {
    "none": lambda rank: (False, False),
    "all": lambda rank: (True, True),
    "send": lambda rank: (True, False),
    "first rank": lambda rank: (rank == 0, rank == 0),
}


def gpu_route(shared):
    """Each rank chooses for its own receive buffer."""
    return "push" if shared else "staged"


def allgather_route(path, nbytes, sharing, comm):
    size = comm.size
    sends, recvs = zip(*map(SHARING[sharing], range(size)), strict=True)
    if nbytes == 0:
        return "eager"
    if size == 1:
        recvs = [True]
    if path == "sdma":
        return "push" if all(recvs) else "staged"
    oversubscribed = comm._connected().queues.machine.oversubscribed
    if nbytes < (INLINE + 1 if oversubscribed else DIRECT) or (nbytes <= INLINE and not any(recvs)):
        return "eager"
    if all(recvs):
        return "push"
    readable = [
        send or (nbytes <= INLINE and not recv) for send, recv in zip(sends, recvs, strict=True)
    ]
    if path == "shm" and nbytes > INLINE and not (sends[0] or recvs[0]):
        return "pull or staged"  # whichever has been the faster
    return "pull" if path == "shm" or all(readable) else "staged"


@pytest.mark.parametrize("sharing", SHARING)
def test_allgather_at_every_threshold(comm, path, sharing):
    shared_send, shared_recv = SHARING[sharing](comm.rank)
    for turn, nbytes in enumerate(SIZES):
        send = Guarded(nbytes, shared_send, shift=turn % 5)
        recv = Guarded(nbytes * comm.size, shared_recv, shift=(turn + comm.rank * (turn % 2)) % 3)
        send.bytes[:] = block(nbytes, comm.rank, turn)
        route = allgather_route(effective(path, comm), nbytes, sized(sharing, "none"), comm)
        route = gpu_route(shared_recv and nbytes) if path == "gpu" else route
        with takes_route(comm, route, sends=nbytes and comm.size > 1):
            comm.Allgather(send.bytes, recv.bytes)
        assert recv.holds(gathered(block, nbytes, comm.size, turn)), nbytes
        assert send.holds(block(nbytes, comm.rank, turn)), nbytes
    assert comm.stats() == only(path, len(SIZES))


def bcast_route(path, nbytes, root, shared):
    readable = shared[root] or path == "shm"
    writable = all(shared[:root] + shared[root + 1 :]) or path == "shm"
    if nbytes <= (0 if path == "sdma" else INLINE):
        return "eager"
    if path != "sdma" and readable:
        return "split" if writable else "pull"
    return "push" if writable else "staged"


@pytest.mark.parametrize("sharing", ["none", "all", "first rank"])
def test_bcast_at_every_threshold(comm, path, sharing):
    shared = [SHARING[sharing](rank)[1] for rank in range(comm.size)]
    for turn, nbytes in enumerate(SIZES):
        root = turn % comm.size
        buffer = Guarded(nbytes, shared[comm.rank], shift=(turn + comm.rank) % 4)
        if comm.rank == root:
            buffer.bytes[:] = block(nbytes, root, turn)
        route = bcast_route(effective(path, comm), nbytes, root, sized(shared, [False] * comm.size))
        route = "eager" if ON_TREE and nbytes <= 32 << 10 else route
        route = gpu_route(shared[comm.rank] and nbytes) if path == "gpu" else route
        with takes_route(comm, route, sends=nbytes and comm.size > 1 and comm.rank == root):
            comm.Bcast(buffer.bytes, root=root)
        assert buffer.holds(block(nbytes, root, turn)), nbytes


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("threshold", ["STREAM_TO_PEERS", "STREAM_TO_SELF", "LONG_PULL"])
@pytest.mark.host_memory
def test_around_the_large_thresholds(comm, shared, threshold):
    edge = {
        "STREAM_TO_PEERS": STREAM_TO_PEERS // comm.size,
        "STREAM_TO_SELF": STREAM_TO_SELF // comm.size,
        "LONG_PULL": 8 << 20,
    }[threshold]
    for turn, step in enumerate((-1, 1)):
        nbytes = edge + step
        send, recv = Guarded(nbytes, shared, shift=1), Guarded(nbytes * comm.size, shared)
        send.bytes[:] = block(nbytes, comm.rank, turn)
        comm.Allgather(send.bytes, recv.bytes)
        assert recv.holds(gathered(block, nbytes, comm.size, turn))


@pytest.mark.parametrize("count", [3, 700, sized(100_000, 20_000)])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("how", ["IN_PLACE", "listed", "None", "alias", "shifted"])
def test_allgather_from_inside_the_receive_buffer(comm, count, shared, how):
    recv = zeros(count * comm.size + 1, "int32", shared)
    start = count * comm.rank + (how == "shifted")
    own = recv[start : start + count]
    own[:] = values(count, comm.rank)
    markers = {"IN_PLACE": MPI.IN_PLACE, "listed": [MPI.IN_PLACE, 0, MPI.INT], "None": None}
    comm.Allgather(markers.get(how, own), recv[:-1])
    assert same(recv[:-1], gathered(values, count, comm.size))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("unit", [5, 3000, 200_000])
def test_allgatherv_where_only_one_rank_sends_and_layouts_differ(comm, shared, unit):
    for sender in range(comm.size):
        counts = [unit * (rank == sender) for rank in range(comm.size)]
        gap = 16 * (comm.rank == sender)
        recv = Guarded(gap + unit, shared)
        comm.Allgatherv(
            block(counts[comm.rank], comm.rank), [recv.bytes, (counts, [gap] * comm.size)]
        )
        assert recv.holds(np.r_[np.full(gap, FILLER, np.uint8), data.block(unit, sender)])


def test_a_root_that_runs_ahead_overwrites_nothing(comm):
    buffer = empty(30, "int32")
    for turn in range(sized(20, 4) * HEADER_SLOTS):
        root = turn // (3 * HEADER_SLOTS + 1) % comm.size
        buffer[:] = values(30, comm.rank, turn)
        comm.Bcast(buffer, root)
        if comm.rank != root and turn % 7 == 0:
            data.block(50_000, 0)  # falls behind
        assert same(buffer, values(30, root, turn))


def test_barrier_holds_every_rank_and_mixes_with_lower_case(comm, path):
    with sdmacoll.Comm(MPI.COMM_WORLD) as side, side.window(comm.size, "int64") as control:
        for turn in range(1, 30):
            if turn % comm.size == comm.rank:
                data.block(200_000, 0)  # arrives late
            for peer in range(comm.size):
                control.put(np.array([turn]), peer, offset=comm.rank)
            control.quiet()
            (comm.barrier if (turn + comm.rank) % 2 else comm.Barrier)()
            assert control.local.min() >= turn
    assert comm.stats() == only(path, 0, barriers=29)


def test_memory_that_is_freed_and_allocated_again_carries_new_values(comm):
    addresses = set()
    for turn in range(sized(20, 6)):
        recv = empty(9000 * comm.size, "int32", shared=True)
        comm.Allgather(values(9000, comm.rank, turn), recv)
        assert same(recv, gathered(values, 9000, comm.size, turn))
        addresses.add(address(recv))
        del recv
    assert len(addresses) == 1
