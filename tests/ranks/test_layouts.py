"""Where two ends have one shape, element [i, j] lands in [i, j]. NumPy is the oracle."""

import math

import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.arrays import ON_GPU, host, place, same, sized, zeros
from support.paths import NETWORK_PATHS, connect, set_up_gpu

import sdmacoll

pytestmark = pytest.mark.mpi

FORMS = ["C", "F", "rows of F", "stepped"]
SHAPES = [(5, 7), (5, 3, 7), *sized([(131, 67)], [])]  # no number of ranks divides the last axis


def numbers(shape, rank, turn=0):
    return data.values(math.prod(shape), rank, turn).reshape(shape)


def laid_out(form, array):
    """An equal array, in that form."""
    shape = array.shape
    if form == "C":
        result = zeros(shape, "int32")
    elif form == "stepped":
        result = zeros((*shape, 2), "int32")[(slice(None),) * len(shape) + (1,)]
    else:
        result = zeros((shape[0] + (form != "F"), *shape[1:])[::-1], "int32").T[: shape[0]]
    result[...] = place(array)
    return result


def blank(form, shape):
    return laid_out(form, np.full(shape, -1, "int32"))


def call(comm, name, blocking, *arguments):
    if blocking:
        getattr(comm, name)(*arguments)
    else:
        getattr(comm, f"I{name.lower()}")(*arguments).Wait()


def check_blocks(comm, ours, theirs, shape, blocking=True):
    """The calls that only move blocks. `ours` is the form of one block, and `theirs` of many."""
    rank, size, root = comm.rank, comm.size, comm.size - 1
    blocks = [numbers(shape, peer) for peer in range(size)]
    for whole in (np.stack(blocks), np.concatenate(blocks)):
        call(comm, "Gather", blocking, laid_out(ours, blocks[rank]),
             recv := blank(theirs, whole.shape), root)  # fmt: skip
        assert rank != root or same(recv, whole)
        comm.Scatter(laid_out(theirs, whole), recv := blank(ours, shape), root)
        assert same(recv, blocks[rank])
    blocks = [numbers((shape[0] + peer - 1, *shape[1:]), peer) for peer in range(size)]
    whole, counts = np.concatenate(blocks), [block.size for block in blocks]
    recv = blank(theirs, whole.shape)
    call(comm, "Gatherv", blocking, laid_out(ours, blocks[rank]), [recv, counts], root)
    assert rank != root or same(recv, whole)
    comm.Scatterv([laid_out(theirs, whole), counts], recv := blank(ours, blocks[rank].shape), root)
    assert same(recv, blocks[rank])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("sent", FORMS)
def test_calls_in_which_every_rank_has_both_ends(comm, sent, shape):
    rank, size, blocks = comm.rank, comm.size, [numbers(shape, peer) for peer in range(comm.size)]
    for received in FORMS:
        send, blocking = laid_out(sent, blocks[rank]), received != "C"
        call(comm, "Allreduce", blocking, send, recv := blank(received, shape))
        assert same(recv, sum(blocks)), received
        comm.Reduce(send, recv := blank(received, shape), root=size - 1)
        assert rank != size - 1 or same(recv, sum(blocks)), received
        for whole in (np.stack(blocks), np.concatenate(blocks)):
            call(comm, "Allgather", blocking, send, recv := blank(received, whole.shape))
            assert same(recv, whole), received
            comm.Allgatherv(send, [recv := blank(received, whole.shape), [send.size] * size])
            assert same(recv, whole), received
            comm.Reduce_scatter_block(laid_out(sent, whole + rank), recv := blank(received, shape))
            assert same(recv, size * blocks[rank] + sum(range(size))), received
        outgoing = laid_out(sent, np.stack([numbers(shape, rank, peer) for peer in range(size)]))
        comm.Alltoall(outgoing, recv := blank(received, outgoing.shape))
        assert same(recv, np.stack([numbers(shape, peer, rank) for peer in range(size)])), received


@pytest.mark.host_memory
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ours", FORMS)
def test_calls_with_a_root(comm, ours, shape):
    for theirs in FORMS:
        check_blocks(comm, ours, theirs, shape, blocking=theirs != "C")


@pytest.mark.host_memory
@pytest.mark.parametrize("shape", SHAPES)
def test_ranks_whose_orders_differ(comm, path, shape):
    rank, size = comm.rank, comm.size
    for turn in range(len(FORMS)):
        form, expected = FORMS[(rank + turn) % len(FORMS)], numbers(shape, 0, turn)
        comm.Bcast(buffer := laid_out(form, numbers(shape, rank, turn)))
        assert same(buffer, expected)
        if path not in NETWORK_PATHS or size == 2:  # or else short blocks travel merged
            check_blocks(comm, form, "C", shape)
        send, recv = laid_out(form, numbers(shape, rank)), blank(form, shape)
        comm.p2p.Sendrecv(send, (rank + 1) % size, recvbuf=recv)
        assert same(recv, numbers(shape, (rank - 1) % size))


def test_columns_of_fortran_arrays_stay_the_blocks(comm):
    """As in mpi4py, even where rows would fit too."""
    size = comm.size
    for shape in [(3, 2), (size,), (size, size)]:
        whole = np.stack([numbers(shape, peer) for peer in range(size)], axis=-1)
        comm.Allgather(laid_out("F", numbers(shape, comm.rank)), recv := blank("F", whole.shape))
        assert same(recv, whole)
    comm.Allgather(laid_out("F", numbers((3, 2), comm.rank)), flat := zeros(6 * size, "int32"))
    assert same(flat, np.concatenate([numbers((3, 2), peer).ravel("F") for peer in range(size)]))


@pytest.mark.host_memory
def test_raw_bytes_keep_their_order(comm):
    send, recv = laid_out("F", numbers((3, 2), comm.rank)), blank("C", (comm.size, 3, 2))
    comm.Allgather([send, MPI.BYTE], [recv, MPI.BYTE])
    assert same(recv[-1].ravel(), numbers((3, 2), comm.size - 1).ravel("F"))


@pytest.mark.host_memory
def test_an_op_that_only_mpi_has(path):
    def add(first, second, _):
        np.frombuffer(second, "int32")[:] += np.frombuffer(first, "int32")

    op = MPI.Op.Create(add, commute=True)
    with connect(path) as comm:
        send, recv = laid_out("rows of F", numbers((5, 7), comm.rank)), blank("F", (5, 7))
        comm.Allreduce(send, recv, op)
        assert same(recv, sum(numbers((5, 7), peer) for peer in range(comm.size)))
    op.Free()


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("shape", SHAPES[::2])
@pytest.mark.parametrize("name", ["Allreduce", "Reduce", *["Bcast"] * ON_GPU])
def test_orders_that_cannot_be_reconciled_are_refused(path, name, shape):
    with connect(path) as comm:
        set_up_gpu(comm)
        form = "C" if comm.rank else "F"
        send, recv = laid_out(form, numbers(shape, comm.rank)), blank(form, shape)

        def call_then_barrier():
            getattr(comm, name)(*[send] * (name != "Bcast"), recv)
            comm.Barrier()

        with pytest.raises(sdmacoll.MismatchError, match=r"layout .*ascontiguousarray") as caught:
            call_then_barrier()
        assert "in Fortran order" in str(caught.value)
        assert "in C order" in str(caught.value)
        assert (host(recv) == -1).all()


def test_a_flat_block_that_is_as_long_as_a_row_stays_columns(comm):
    counts = [3 * (2 + 2 * peer) for peer in range(comm.size)]
    recv = blank("F", (3, sum(counts) // 3))
    comm.Allgatherv(place(numbers((counts[comm.rank],), comm.rank)), [recv, counts])
    blocks = [numbers((count,), peer) for peer, count in enumerate(counts)]
    assert same(recv, np.concatenate(blocks).reshape(recv.shape, order="F"))


@pytest.mark.parametrize("columns", [2, 3])
def test_flat_blocks_are_columns_even_with_a_row_for_each_rank(comm, columns):
    rank, size, count = comm.rank, comm.size, comm.size * columns
    whole = numbers((size, count), 0)
    blocks = whole.ravel("F").reshape(size, count)
    comm.Scatter(laid_out("F", whole), recv := zeros(count, "int32"))
    assert same(recv, blocks[rank])
    comm.Scatterv([laid_out("F", whole), [count] * size], recv := zeros(count, "int32"))
    assert same(recv, blocks[rank])
    comm.Gather(place(blocks[rank]), recv := blank("F", whole.shape))
    assert rank != 0 or same(recv, whole)
    comm.Allgather(place(blocks[rank]), recv := blank("F", whole.shape))
    assert same(recv, whole)
    comm.Allgatherv(place(blocks[rank]), [recv := blank("F", whole.shape), [count] * size])
    assert same(recv, whole)
    comm.Alltoall(laid_out("F", whole + rank), recv := zeros(whole.size, "int32"))
    assert same(recv, np.concatenate([blocks[rank] + peer for peer in range(size)]))
    comm.Reduce_scatter_block(laid_out("F", whole + rank), recv := zeros(count, "int32"))
    assert same(recv, size * blocks[rank] + sum(range(size)))


def test_one_row_for_each_rank_of_a_square(comm):
    whole = numbers((comm.size, comm.size), 0)
    comm.Scatter(laid_out("F", whole), recv := blank("C", (1, comm.size)))
    assert same(recv, whole[comm.rank : comm.rank + 1])


def test_one_rank_keeps_all_of_a_reduction(comm):
    rows = 2 * (comm.rank == 0)
    send, recv = laid_out("F", numbers((2, 5), comm.rank)), blank("F", (rows, 5))
    comm.Reduce_scatter(send, recv, [10] + [0] * (comm.size - 1))
    assert same(recv, sum(numbers((2, 5), peer) for peer in range(comm.size))[:rows])


@pytest.mark.host_memory
@pytest.mark.parametrize("theirs", "CF")
@pytest.mark.parametrize("ours", "CF")
def test_rows_land_in_the_first_rows_of_a_roomy_array(comm, ours, theirs):
    blocks = [numbers((2, 7), peer) for peer in range(comm.size)]
    whole = laid_out(theirs, np.concatenate(blocks))
    comm.Scatter(whole, recv := blank(ours, (3, 7)))
    assert same(recv[:2], blocks[comm.rank])
    comm.Scatterv([whole, [14] * comm.size], recv := blank(ours, (3, 7)))
    assert same(recv[:2], blocks[comm.rank])
    only_root = [14] + [0] * (comm.size - 1)
    comm.Scatterv([laid_out(theirs, blocks[0]), only_root], recv := blank(ours, (3, 7)))
    assert comm.rank or same(recv[:2], blocks[0])
    comm.Gatherv(
        laid_out(ours, blocks[comm.rank]),
        [recv := blank(theirs, (2 * comm.size + 1, 7)), [14] * comm.size],
    )
    assert comm.rank or same(recv[:-1], np.concatenate(blocks))
    for name in ("Gather", "Allgather"):
        recv = blank(theirs, (comm.size, 3, 7))
        getattr(comm, name)(laid_out(ours, blocks[comm.rank]), recv)
        assert (name, comm.rank > 0) == ("Gather", True) or same(recv[:, :2], np.stack(blocks))
        assert (recv[:, 2] == -1).all()
