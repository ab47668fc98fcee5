"""Derived datatypes, strided views, pairs and programs' own ops. MPI is the oracle."""

import tracemalloc

import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.arrays import host, place, same, zeros
from support.paths import connect, only

import sdmacoll
from sdmacoll._core.dispatch.shortcut import shortcuts_taken

pytestmark = pytest.mark.mpi
on_host = pytest.mark.host_memory

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


@pytest.fixture
def made():
    """Commits a datatype, and frees it afterwards."""
    datatypes = []
    yield lambda datatype: datatypes.append(datatype.Commit()) or datatype
    for datatype in datatypes:
        datatype.Free()


def random_type(rng, made, depth):
    """Its bytes do not overlap, and lie within its extent, which starts at 0."""
    if depth == 0:
        return [MPI.BYTE, MPI.SHORT, MPI.INT, MPI.DOUBLE, MPI.DOUBLE_INT][rng.integers(5)]
    inner = random_type(rng, made, depth - 1)
    count, length, gap = rng.integers(1, 6, 3).tolist()
    places = (rng.permutation(count) * (length + gap)).tolist()
    lengths = rng.integers(1, length + 1, count).tolist()
    order = [MPI.ORDER_C, MPI.ORDER_F][gap % 2]
    ways, defaults = [MPI.DISTRIBUTE_CYCLIC, MPI.DISTRIBUTE_BLOCK], [MPI.DISTRIBUTE_DFLT_DARG] * 2
    whole = [
        lambda: inner.Create_contiguous(count),
        lambda: inner.Create_vector(count, length, length + gap - 1),
        lambda: inner.Create_hvector(count, length, (length + gap) * inner.extent + 1),
        lambda: inner.Create_indexed(lengths, places),
        lambda: inner.Create_indexed_block(length, places),
        lambda: inner.Create_subarray([count + 1, length + gap], [count, length], [1, gap], order),
        lambda: inner.Create_darray(4, gap % 4, [count + 2, 4], ways, defaults, [2, 2], order),
        lambda: MPI.Datatype.Create_struct([length, 2], [8, 0], [inner, MPI.SHORT]),
    ][rng.integers(8)]()
    return made(made(whole).Create_resized(0, whole.true_lb + whole.true_extent + gap % 2))


def packed(memory, count, datatype):
    """Not by a send to self, in which Open MPI 5.0 garbles some long messages."""
    result = np.empty(count * datatype.size, np.uint8)
    datatype.Pack(memory[: count * datatype.extent], result, 0, MPI.COMM_SELF)
    return result


def unpacked(memory, count, datatype, contents):
    result = memory.copy()
    datatype.Unpack(contents, 0, result[: count * datatype.extent], MPI.COMM_SELF)
    return result


@on_host
@pytest.mark.parametrize("seed", range(24))
def test_random_datatypes(comm, made, seed):
    datatype = random_type(np.random.default_rng(seed), made, 1 + seed % 3)
    count = max([40, 5000, 300_000][seed // 8] // datatype.size, 1)
    nbytes, span = count * datatype.size, count * datatype.extent

    def memory(rank, blocks, turn=0):
        array = (sdmacoll.empty if (seed + rank) % 3 == 0 else np.empty)(span * blocks, np.uint8)
        array[:] = data.block(len(array), rank, turn)
        return array

    def typed(array):
        return [array, count, datatype]

    send, blank = memory(RANK, SIZE), memory(RANK, SIZE, 1)
    sent = [packed(memory(rank, SIZE), count * SIZE, datatype) for rank in range(SIZE)]
    for_us = np.concatenate([it[RANK * nbytes :][:nbytes] for it in sent])
    firsts = np.concatenate([it[:nbytes] for it in sent])

    comm.Alltoall(typed(send), typed(recv := memory(RANK, SIZE, 1)))
    assert same(recv, unpacked(blank, count * SIZE, datatype, for_us))
    comm.Ialltoall(typed(send), [flat := np.empty_like(for_us), MPI.BYTE]).Wait()
    assert same(flat, for_us)
    comm.Allgather([sent[RANK][:nbytes], MPI.BYTE], typed(recv := memory(RANK, SIZE, 1)))
    assert same(recv, unpacked(blank, count * SIZE, datatype, firsts))
    comm.Gatherv(typed(send), [recv := memory(RANK, SIZE, 1), [count] * SIZE, datatype], SIZE - 1)
    assert RANK < SIZE - 1 or same(recv, unpacked(blank, count * SIZE, datatype, firsts))
    recv, flat = memory(RANK, 1, 1), np.empty(nbytes, np.uint8)
    comm.Scatter(typed(send), [flat, MPI.BYTE] if RANK % 2 else typed(recv))
    assert same(
        flat if RANK % 2 else packed(recv, count, datatype), sent[0][RANK * nbytes :][:nbytes]
    )
    comm.Bcast([flat, MPI.BYTE] if RANK == 2 else typed(recv := memory(RANK, 1, RANK)))
    assert same(flat if RANK == 2 else packed(recv, count, datatype), sent[0][:nbytes])
    comm.p2p.Sendrecv(typed(send), (RANK + 1) % SIZE, recvbuf=typed(recv := memory(RANK, 1, 1)))
    assert same(recv, unpacked(memory(RANK, 1, 1), count, datatype, sent[RANK - 1][:nbytes]))


@on_host
@pytest.mark.parametrize("shape", [(3, 2, 5), (70, 33, 41)])
def test_reductions_of_strided_views(comm, shape):
    def whole(rank):
        return data.values(np.prod(shape), rank, dtype=float).reshape(shape)

    expected, recv = whole(RANK), whole(RANK)
    expected[:, ::-1, 1::2] = sum(whole(rank)[::-1, :, :-1:2] for rank in range(SIZE))
    comm.Allreduce(whole(RANK)[::-1, :, :-1:2], recv[:, ::-1, 1::2])
    assert same(recv, expected)
    comm.Iallreduce(MPI.IN_PLACE, recv[..., 0], MPI.MAX).Wait()
    expected[..., 0] = whole(SIZE - 1)[..., 0]
    assert same(recv, expected)


@on_host
def test_scattered_bytes_take_no_private_copy(comm, path, made):
    rows = 1 << 18
    column = made(made(MPI.DOUBLE.Create_vector(rows, 1, 2)).Create_resized(0, 8))
    table, recv = data.values(2 * rows, RANK, dtype=float).reshape(-1, 2), np.zeros((SIZE, rows))
    tracemalloc.start()
    try:
        comm.Allgather([table, 1, column], [recv, MPI.DOUBLE])
        comm.Allreduce(MPI.IN_PLACE, table[:, 1])
        comm.p2p.Sendrecv(recv[0], (RANK + 1) % SIZE, recvbuf=table[::-1, 0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (peak < rows) == (path != "sdma")
    assert same(table[::-1, 0], data.values(2 * rows, 0)[::2])
    assert same(table[:, 1], sum(data.values(2 * rows, rank)[1::2] for rank in range(SIZE)))


def slabs(made, shape, axis):
    """A subarray for each rank, along that axis."""
    bounds = [shape[axis] * rank // SIZE for rank in range(SIZE + 1)]
    for first, end in zip(bounds, bounds[1:], strict=False):  # noqa: RUF007
        sizes, starts = list(shape), [0] * len(shape)
        sizes[axis], starts[axis] = end - first, first
        yield made(MPI.INT.Create_subarray(shape, sizes, starts))


@pytest.mark.parametrize("shape", [(7, 5, 3), (47, 50, 33)])
def test_alltoallw_transposes_slabs(comm, made, shape):
    whole = data.values(np.prod(shape), 0).reshape(shape)
    first, end = ([length * rank // SIZE for length in shape] for rank in (RANK, RANK + 1))
    rows, columns = whole[first[0] : end[0]].copy(), whole[:, first[1] : end[1]]
    sent, received = list(slabs(made, rows.shape, 1)), list(slabs(made, columns.shape, 0))
    ones, nothing = [1] * SIZE, [0] * SIZE
    comm.Alltoallw(
        [place(rows), sent], [recv := zeros(columns.shape, "int32"), ones, nothing, received]
    )
    assert same(recv, columns)
    back = zeros(rows.shape, "int32")
    comm.Ialltoallw([recv, (ones, nothing), received], [back, (None, None), sent]).Wait()
    assert same(back, rows)


def test_alltoallw_has_displacements_in_bytes(comm):
    counts = [(RANK + peer) % 3 for peer in range(SIZE)]
    types = [MPI.INT if count else MPI.DATATYPE_NULL for count in counts]
    places = [12 * peer for peer in reversed(range(SIZE))]
    buffer, expected = place(data.values(3 * SIZE, RANK)), data.values(3 * SIZE, RANK)
    comm.Alltoallw(MPI.IN_PLACE, [buffer, counts, places, types])
    for peer, count in enumerate(counts):
        theirs = data.values(3 * SIZE, peer).reshape(-1, 3)[SIZE - 1 - RANK]
        expected.reshape(-1, 3)[SIZE - 1 - peer, :count] = theirs[:count]
    assert same(buffer, expected)


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ([[1] * SIZE, [0] * SIZE, [MPI.INT] * (SIZE + 1)], f"{SIZE + 1} datatypes"),
        ([[1] * SIZE, [4 * SIZE] * SIZE, [MPI.INT] * SIZE], f"spans bytes {4 * SIZE} to"),
        ([], r"must be \[buffer, datatypes\]"),
    ],
)
def test_alltoallw_refuses(comm, rest, words):
    with pytest.raises(ValueError, match=words):
        comm.Alltoallw(MPI.IN_PLACE, [buffer := place(data.values(SIZE, RANK)), *rest])
    assert same(host(buffer), data.values(SIZE, RANK))


@on_host
def test_a_datatype_may_be_freed_and_its_handle_reused(comm):
    for step in range(2, 6):
        datatype, buffer = MPI.INT.Create_vector(3, 1, step).Commit(), data.values(12, RANK, step)
        request = comm.Ibcast([buffer, 1, datatype])
        datatype.Free()
        request.Wait()
        expected = data.values(12, RANK, step)
        expected[: 3 * step : step] = data.values(12, 0, step)[: 3 * step : step]
        assert same(buffer, expected)


@on_host
def test_lists_take_the_shortcut(comm, path):
    before = shortcuts_taken()
    for turn in range(300):
        send, recv, each = data.values(2, RANK, turn, float), np.zeros(2), np.zeros((SIZE, 2))
        comm.Allreduce([send, MPI.DOUBLE], (recv, MPI.DOUBLE))
        comm.Allgather(send if turn % 2 == RANK else [send, MPI.DOUBLE], [each, MPI.DOUBLE])
        assert same(each, [data.values(2, rank, turn) for rank in range(SIZE)])
        assert same(recv, each.sum(axis=0))
    assert (shortcuts_taken() > before) == (path in ("shm", "staged"))
    comm.Allreduce([send.view("i8"), MPI.DOUBLE], [recv := np.zeros(2, "i8"), MPI.DOUBLE])
    assert same(recv.view(float), each.sum(axis=0))


PAIRS = {"h": MPI.SHORT_INT, "i": MPI.TWOINT, "l": MPI.LONG_INT, "f": MPI.FLOAT_INT}
PAIRS["d"] = MPI.DOUBLE_INT


@on_host
@pytest.mark.parametrize("count", [1, 5 * SIZE, 9000 * SIZE])
@pytest.mark.parametrize("code", PAIRS)
def test_minloc_and_maxloc_are_ours(comm, path, code, count):
    rng, datatype = np.random.default_rng([RANK, count]), PAIRS[code]
    send = np.zeros(count, np.dtype([("value", code), ("index", "i")], align=True))
    send["value"], send["index"] = rng.integers(-2, 2, count), rng.integers(0, 99, count)
    for op in (MPI.MINLOC, MPI.MAXLOC):
        WORLD.Allreduce([send, datatype], [expected := np.zeros_like(send), datatype], op)
        comm.Allreduce([send, datatype], [recv := np.zeros_like(send), datatype], op)
        assert same(recv, expected)
        comm.Ireduce([send, datatype], [recv := np.zeros_like(send), count, datatype], op).Wait()
        assert RANK or same(recv, expected)
    assert comm.stats() == only(path, 4)


@on_host
def test_a_pair_without_its_padding_goes_to_mpi(path):
    with connect(path) as comm:
        pair = np.array([(RANK % 2, RANK)], [("value", "d"), ("index", "i")])
        comm.Allreduce(MPI.IN_PLACE, [pair, 1, MPI.DOUBLE_INT], MPI.MAXLOC)
        assert pair.tolist() == [(1.0, 1) if SIZE > 1 else (0.0, 0)]


def compose(first, second, _):
    """Of maps x -> a x + b, which does not commute."""
    a, b = (np.frombuffer(it, "i8").reshape(-1, 2) for it in (first, second))
    b[:] = np.column_stack([a[:, 0] * b[:, 0], a[:, 1] * b[:, 0] + b[:, 1]]) % 10007


@on_host
@pytest.mark.parametrize("count", [3, 9000])
def test_a_programs_own_op_is_applied_in_rank_order(path, made, count):
    op, datatype = MPI.Op.Create(compose), made(MPI.INT64_T.Create_contiguous(2))
    send = data.values(2 * count, RANK, dtype="i8") % 10007
    WORLD.Allreduce([send, datatype], [expected := np.zeros_like(send), datatype], op)
    with connect(path) as comm:
        comm.Reduce([send, datatype], [recv := np.zeros_like(send), datatype], op, SIZE - 1)
        assert RANK < SIZE - 1 or same(recv, expected)
        (spread := np.zeros(4 * count, "i8"))[::2] = send
        comm.Allreduce(MPI.IN_PLACE, [spread[::2], datatype], op)
        assert same(spread[::2], expected)
        assert comm.stats() == only(path if count == 3 and SIZE <= 4 else "mpi", 2)
    op.Free()


@on_host
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("rows", [2, 9000])
def test_a_programs_own_op_on_arrays_whose_orders_differ(path, rows):
    op, send = MPI.Op.Create(compose), np.ones((rows, 4), "i8", order="F" if RANK else "C")
    with connect(path) as comm, pytest.raises(sdmacoll.MismatchError, match="Fortran order"):
        comm.Allreduce(send, np.zeros_like(send), op)
    op.Free()
