"""Every kind of argument that mpi4py takes, and those that only we do."""

import array
import ctypes
import mmap
import tempfile

import ml_dtypes
import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.arrays import (
    Tensor,
    block,
    gathered,
    host,
    place,
    same,
    sized,
    values,
    xp,
    zeros,
)

import sdmacoll

pytestmark = pytest.mark.mpi


class OldTensor(Tensor):
    def __dlpack__(self, stream=None):
        return self.data.__dlpack__(stream=stream)


class Parameter(Tensor):
    """Refuses export until it is detached, as torch's does."""

    requires_grad = True

    def __dlpack__(self, **options):
        raise BufferError("requires gradient")

    def detach(self):
        return Tensor(self.data)


def negated(count, rank, turn=0):
    return -data.values(count, rank, turn)


def placed_for(communicator, array):
    """The oracle has host arrays, as this MPI may know nothing of GPUs."""
    return place(array) if isinstance(communicator, sdmacoll.Comm) else array


@pytest.fixture
def committed():
    made = []
    yield lambda datatype: made.append(datatype.Commit()) or datatype
    for datatype in made:
        datatype.Free()


HOST_MESSAGES = {
    "memoryview": lambda a, n: memoryview(a),
    "ctypes": lambda a, n: (ctypes.c_int32 * len(a)).from_buffer(a),
    "MPI.buffer": lambda a, n: MPI.buffer(a),
    "pointer": lambda a, n: [MPI.buffer.fromaddress(a.ctypes.data, 0), n, MPI.INT],
    "subclass": lambda a, n: a.view(np.recarray),
}
MESSAGES = sized(HOST_MESSAGES, {}) | {
    "DLPack": lambda a, n: Tensor(a),
    "old DLPack": lambda a, n: OldTensor(a),
    "type": lambda a, n: [a, MPI.INT],
    "tuple": lambda a, n: (a, MPI.BYTE),
    "type code": lambda a, n: [a, "i"],
    "count": lambda a, n: [a, n - 1],
    "count, type": lambda a, n: [a, np.int64(n - 1), MPI.INT32_T],
    "no count": lambda a, n: [a, None, MPI.SHORT],
    "pair": lambda a, n: [a, (n - 2, 1)],
    "pair, type": lambda a, n: [Tensor(a), [n - 2, 2], MPI.INT],
    "four items": lambda a, n: [a, 3, 5, MPI.BYTE],
}


@pytest.mark.parametrize("count", [6, sized(30_000, 9000)])
def test_messages_mean_what_they_mean_to_mpi4py(comm, count):
    for name, message in MESSAGES.items():
        results = []
        for communicator in (MPI.COMM_WORLD, comm):
            send = placed_for(communicator, data.values(count, comm.rank))
            recv = placed_for(communicator, negated(count * comm.size, comm.rank))
            communicator.Allgather(message(send, count), message(recv, count))
            communicator.Bcast(buf=message(send, count), root=comm.size - 1)
            results.append(np.r_[host(send), host(recv)])
        assert same(*results), name


def test_allgatherv_messages_mean_what_they_mean_to_mpi4py(comm):
    size = comm.size
    counts, places = [rank + 1 for rank in range(size)], [9 * rank for rank in range(size)][::-1]
    for name, own, message in [
        ("bare and uneven", 9 + (comm.rank == 0), lambda a: a),
        ("type", 9 + (comm.rank == 0), lambda a: [a, MPI.INT]),
        ("one count", 4, lambda a: [a, 4]),
        ("counts", comm.rank + 1, lambda a: [a, counts]),
        ("count array", comm.rank + 1, lambda a: [a, np.array(counts), "i"]),
        ("stride", 2, lambda a: [a, (2, 5)]),
        ("pair", comm.rank + 1, lambda a: [a, (counts, None), MPI.INT]),
        ("four items", comm.rank + 1, lambda a: [a, tuple(counts), np.array(places), MPI.INT]),
    ]:
        results = [negated(9 * size + 1, comm.rank), place(negated(9 * size + 1, comm.rank))]
        for communicator, recv in zip((MPI.COMM_WORLD, comm), results, strict=True):
            send = placed_for(communicator, data.values(own, comm.rank))
            communicator.Allgatherv(sendbuf=send, recvbuf=message(recv))
        assert same(*results), name


@pytest.mark.host_memory
def test_python_buffers(comm):
    with tempfile.TemporaryFile() as file:  # ranks would race to clean up pytest's tmp_path
        block(20_000, comm.rank).tofile(file)
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with mapped:
        for send in (mapped, mapped[:], array.array("i", mapped[:])):
            recv = bytearray(20_000 * comm.size)
            comm.Allgather(send, recv)
            assert recv == gathered(block, 20_000, comm.size).tobytes()
    text = b"from the root" if comm.rank == 0 else bytearray(13)
    comm.Bcast(text)
    assert text == b"from the root"
    ranks = np.zeros(comm.size)
    comm.Allgather(np.float64(comm.rank + 0.5), ranks)
    assert ranks.tolist() == [rank + 0.5 for rank in range(comm.size)]
    comm.Allgather(b"", bytearray())
    comm.Bcast([None, 0, MPI.INT])


@pytest.mark.parametrize("step", [1, -2])
def test_every_fixed_size_dtype(comm, step):
    record = np.dtype([("a", "u1"), ("b", ">f8"), ("c", "S3", (2,))])
    numpy_only = [">i4", "M8[ns]", "m8[s]", "U3", "V5", record]
    numpy_only += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    for dtype in map(np.dtype, ["f2", "?", "c16", *sized(numpy_only, ["i1", "u8"])]):
        nbytes = 11 * dtype.itemsize
        mask = 1 if dtype.kind == "b" else 0xFF
        send = zeros(11 * abs(step), dtype)[::step]
        send[:] = place((data.block(nbytes, comm.rank) & mask).view(dtype))
        recv = zeros(11 * comm.size * abs(step), dtype)[::step]
        comm.Allgather(send, recv)
        assert host(recv).tobytes() == (gathered(block, nbytes, comm.size) & mask).tobytes(), dtype


@pytest.mark.parametrize("rows", [4, 20_000])
@pytest.mark.parametrize("wrap", [xp.asarray, Tensor, *sized([memoryview], [])])
def test_columns_move_in_logical_order_and_nothing_else_changes(comm, rows, wrap):
    source = values(rows * 3, comm.rank).reshape(rows, 3)
    target = place(negated(rows * comm.size * 4, comm.rank).reshape(-1, 4))
    expected = host(target).copy()
    expected[:, 2] = np.concatenate(
        [data.values(rows * 3, r)[1::3][::-1] for r in range(comm.size)]
    )
    comm.Allgather(wrap(source[::-1, 1]), wrap(target[:, 2]))
    assert same(target, expected)


def test_a_tensor_that_requires_gradients(comm):
    weights = values(9, comm.rank)
    comm.Bcast(Parameter(weights))
    assert same(weights, values(9, 0))


@pytest.mark.host_memory
def test_some_fields_of_a_structured_array(comm):
    table = values(15, comm.rank).view([(name, "i4") for name in "xyz"])
    comm.Bcast(table[["x", "z"]])
    assert same(table["x"], values(15, 0)[::3])
    assert same(table["y"], values(15, comm.rank)[1::3])


def test_fortran_order_moves_as_it_lies_in_memory(comm):
    source = values(6, 0).reshape(3, 2).T
    for target in (zeros((3, 2), "i4").T, zeros(6, "i4"), zeros((3, 2), "i4")):
        comm.Bcast(source if comm.rank == 0 else target)
        in_memory = host(target).ravel("C" if target.flags.c_contiguous else "F")
        assert comm.rank == 0 or same(in_memory, values(6, 0))


class Oracle(MPI.Intracomm):
    def Allgather(self, sendbuf, recvbuf):
        """Across hosts, Open MPI 5.0's own misplaces blocks whose datatypes differ."""
        memory, count, datatype = recvbuf
        places = range(0, count * self.size, count)
        self.Allgatherv(sendbuf, [memory, [count] * self.size, places, datatype])

    def Allgatherv(self, sendbuf, recvbuf):
        """MPICH 5.0's own aborts on long blocks whose datatypes differ between ranks."""
        memory, counts, places, datatype = recvbuf
        blocks = [[memory, *where, datatype] for where in zip(counts, places, strict=True)]
        if sendbuf is not MPI.IN_PLACE:
            self.Sendrecv(sendbuf, self.rank, recvbuf=blocks[self.rank], source=self.rank)
        for root, message in enumerate(blocks):
            self.Bcast(message, root)


@pytest.mark.parametrize("count", [2, *sized([4000], [])])
def test_derived_datatypes_that_differ_between_ranks(comm, committed, count):
    types = [  # each is three ints, in an extent of eight at most
        committed(MPI.INT.Create_vector(3, 1, 3)),
        committed(MPI.INT.Create_contiguous(3)),
        committed(MPI.INT.Create_subarray([4, 2], [3, 1], [1, 1])),
        committed(MPI.INT.Create_hvector(3, 1, 8).Create_resized(0, 32)),
    ]
    irregular = [
        committed(MPI.INT.Create_indexed([1, 1, 1], [2, 0, 1])),  # no gap, yet reordered
        committed(MPI.INT.Create_indexed([2, 1], [1, 5]).Create_resized(0, 32)),
    ]
    types += sized(irregular, [])
    counts, places = [count] * comm.size, [count * rank for rank in range(comm.size)][::-1]
    for turn in range(len(types)):
        ours, theirs = (types[(comm.rank + turn + k) % len(types)] for k in (0, 1))
        results = []
        for communicator in (Oracle(MPI.COMM_WORLD), comm):
            send = placed_for(communicator, data.values(8 * count, comm.rank, turn))
            recvs = [negated(8 * count * comm.size, comm.rank, k) for k in range(4)]
            recvs = [placed_for(communicator, recv) for recv in recvs]
            communicator.Allgather([send, count, ours], [recvs[0], count, theirs])
            communicator.Allgather(MPI.IN_PLACE, [recvs[1], count, theirs])
            communicator.Allgatherv([send, count, ours], [recvs[2], counts, places, theirs])
            communicator.Allgatherv(MPI.IN_PLACE, [recvs[3], counts, places, theirs])
            communicator.Bcast([send, count, ours], turn % comm.size)
            results.append(np.concatenate(host([send, *recvs])))
        assert same(*results)


def test_a_resized_column_type_interleaves_blocks(comm, committed):
    column = committed(MPI.INT.Create_vector(5, 1, comm.size).Create_resized(0, 4))
    matrix = zeros((5, comm.size), "int32")
    comm.Allgather(values(5, comm.rank), [matrix, 1, column])
    assert same(host(matrix).T.ravel(), gathered(values, 5, comm.size))


def test_a_view_may_mark_where_a_datatype_starts(comm, committed):
    matrix = values(12, comm.rank).reshape(3, 4)
    expected = np.where(np.arange(4) == 2, data.values(12, 0).reshape(3, 4), host(matrix))
    comm.Bcast([matrix[0, 2:], 1, committed(MPI.INT.Create_vector(3, 1, 4))])
    assert same(matrix, expected)


@pytest.mark.host_memory
def test_a_c_structure(comm):
    class Record(ctypes.Structure):
        _fields_ = (("Offset", ctypes.c_int, 20), ("Owner", ctypes.c_void_p))

    record = Record(7 + comm.rank, 99 + comm.rank)
    comm.Bcast([record, MPI.BYTE])
    assert (record.Offset, record.Owner) == (7, 99)


@pytest.mark.host_memory
def test_absolute_addresses_and_predefined_types_with_gaps(comm, committed):
    first, second = values(3, comm.rank), values(2, comm.rank, dtype="f8")
    addresses = [MPI.Get_address(first), MPI.Get_address(second)]
    both = committed(MPI.Datatype.Create_struct([3, 2], addresses, [MPI.INT, MPI.DOUBLE]))
    comm.Bcast([MPI.BOTTOM, 1, both])
    assert [*first, *second] == [*values(3, 0), *values(2, 0)]
    pairs = values(8, comm.rank)
    comm.Bcast([pairs, MPI.DOUBLE_INT])
    assert same(pairs, np.where(np.arange(8) % 4 == 3, values(8, comm.rank), values(8, 0)))
