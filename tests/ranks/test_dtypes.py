"""Nothing is converted on the way, so two ends whose dtypes differ get an error that names both."""

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from support.arrays import Bfloat16Tensor, host, same, sized, values, zeros
from support.data import block
from support.paths import connect, set_up_gpu

import sdmacoll

pytestmark = [pytest.mark.mpi, pytest.mark.any_route]

pair = pytest.mark.mpi(min_size=2)

CLASHES = [("int64", "float64"), ("uint16", "float16"), ("complex64", "float64")]
CLASHES += sized([(">f4", "float32"), ("U4", "U2"), ("M8[s]", "M8[10ms]"), ("S4", "S2")], [])
CLASHES += sized([("bool", "int16"), (ml_dtypes.bfloat16, "float16")], [])
CLASHES += sized([(ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn)], [])
ALLOWED = [("int32", "uint32"), ("complex128", "float64"), ("uint8", "float64"), ("f4", "int8")]
ALLOWED += [("f8,f8", "float64"), ("V8", "int64"), ("i4,f4", [("a", "u4"), ("b", "f4")])]


def filled(nbytes, dtype):
    return zeros(nbytes // np.dtype(dtype).itemsize, dtype)


def assert_names(error, *dtypes):
    assert all(f" {np.dtype(dtype)}" in str(error) for dtype in dtypes), str(error)
    assert "MPI.BYTE" in str(error)


def then_barrier(comm, name, *arguments):
    if request := getattr(comm, name)(*arguments):
        request.Wait()
    comm.Barrier()


@pytest.mark.parametrize(("sent", "wanted"), CLASHES)
def test_a_ranks_own_two_buffers(comm, sent, wanted):
    recv = filled(16 * comm.size, wanted)
    for name, send in [("Allgather", 16), ("Iallgatherv", 16), ("Alltoall", 16 * comm.size)]:
        with pytest.raises(TypeError) as caught:
            getattr(comm, name)(filled(send, sent), recv)
        assert_names(caught.value, sent, wanted)


@pair
@pytest.mark.parametrize(("sent", "wanted"), CLASHES)
def test_the_two_ends_of_a_broadcast(path, sent, wanted):
    with connect(path) as comm:
        set_up_gpu(comm)
        with pytest.raises(sdmacoll.MismatchError, match="rank 0 sends") as caught:
            then_barrier(comm, "Bcast", filled(16, wanted if comm.rank else sent))
        assert_names(caught.value, sent, wanted)


@pair
@pytest.mark.parametrize("count", [2, 40_000])
@pytest.mark.parametrize(
    "name", ["Ibcast", "Allgather", "Allgatherv", "Gather", "Scatter", "Scatterv", "Alltoallv"]
)
def test_a_rank_with_another_dtype(path, name, count):
    with connect(path) as comm:
        set_up_gpu(comm)
        dtype, size = "float32" if comm.rank == 1 else "int32", comm.size
        send = values(count * (size if name[:4] in ("Scat", "Allt") else 1), comm.rank, 0, dtype)
        recv = zeros(count * (1 if name[:4] == "Scat" else size), dtype)
        with pytest.raises(sdmacoll.MismatchError) as caught:
            then_barrier(comm, name, *[send, recv][name == "Ibcast" :])
        assert_names(caught.value, "float32", "int32")
        assert comm.rank != 1 or not host(recv)[:count].any()


@pytest.mark.mpi(min_size=4)
@pytest.mark.host_memory
def test_a_rank_that_passes_on_anothers_dtype_is_not_blamed_alone(path):
    with connect(path) as comm:
        last = comm.size - 1
        send = values(2, comm.rank, 0, "float32" if comm.rank == last else "int32")
        blame = rf"rank {last} sends float32|ranks whose blocks it passes on send several dtypes"
        with pytest.raises(sdmacoll.MismatchError, match=blame):
            then_barrier(comm, "Gather", send, zeros(2 * comm.size, "int32"))


@pair
def test_only_the_two_ends_of_a_block_need_agree(comm):
    """Each rank sends to the next, in a dtype of its own."""
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    dtypes, ranks = ["int32", "float32", "int16"], np.arange(comm.size)
    send, recv = values(6, comm.rank, 0, dtypes[comm.rank % 3]), zeros(6, dtypes[left % 3])
    comm.Alltoallv([send, 6 * (ranks == right)], [recv, 6 * (ranks == left)])
    assert np.array_equal(host(recv), host(values(6, left, 0, dtypes[left % 3])))


@pair
@pytest.mark.parametrize("name", ["Scatterv", "Gather"])
def test_a_root_whose_own_buffers_differ_tells_the_others(path, name):
    with connect(path) as comm:
        set_up_gpu(comm)
        whole, own = values(4 * comm.size, 0, dtype="float32"), zeros(4, "int32")
        buffers = (own, whole) if name == "Gather" else ([whole, [4] * comm.size], own)
        with pytest.raises(sdmacoll.MismatchError if comm.rank else TypeError) as caught:
            then_barrier(comm, name, *buffers)
        assert_names(caught.value, "float32", "int32")


@pair
def test_bfloat16_from_dlpack_into_float16(path):
    with connect(path) as comm:
        set_up_gpu(comm)
        buffer = zeros(4, "float16") if comm.rank else Bfloat16Tensor(zeros(4, "uint16"))
        with pytest.raises(sdmacoll.MismatchError, match=r"sends bfloat16 .* receives float16"):
            then_barrier(comm, "Bcast", buffer)


@pytest.mark.parametrize("count", [2, 100_000])
def test_a_message_of_another_dtype_is_dropped(path, count):
    with connect(path) as comm:
        right, recv = (comm.rank + 1) % comm.size, zeros(count, "float32")
        with pytest.raises(sdmacoll.MismatchError, match="tag 7") as caught:
            comm.p2p.Sendrecv(values(count, comm.rank), right, 7, recv)
        assert_names(caught.value, "int32", "float32")
        assert not host(recv).any()
        comm.p2p.Sendrecv([values(count, right), MPI.BYTE], right, 7, recv)
        assert same(host(recv).view("int32"), host(values(count, comm.rank)))
        comm.Barrier()


@pytest.mark.host_memory
@pytest.mark.parametrize(("sent", "wanted"), ALLOWED)
def test_what_is_the_same_bytes_stays_allowed(comm, sent, wanted):
    own = block(32, comm.rank)
    comm.Bcast(buffer := own.copy().view(wanted if comm.rank else sent))
    assert buffer.tobytes() == block(32, 0).tobytes()
    comm.Allgather(own.view(sent), recv := filled(32 * comm.size, wanted))
    assert recv.tobytes()[-32:] == block(32, comm.size - 1).tobytes()


@pytest.mark.host_memory
def test_explicit_datatypes_and_empty_blocks_say_nothing(comm):
    rank, size = comm.rank, comm.size
    own = values(2, rank, dtype="int64")
    comm.Allgather([own, MPI.DOUBLE], recv := np.zeros(2 * size))
    assert same(recv.view("int64")[-2:], values(2, size - 1))
    comm.Gather(own.view("f8" if rank % 2 else "i8"), raw := bytearray(16 * size))
    assert rank or raw == recv.tobytes()
    counts, recv = [2] + [0] * (size - 1), np.zeros(2, "int64")
    comm.Allgatherv(np.empty(0) if rank else own, [recv, counts])
    assert same(recv, values(2, 0))
