"""Bad arguments raise before a byte moves, and leave the communicator in step."""

import numpy as np
import pytest
from mpi4py import MPI
from support.arrays import (
    gathered,
    host,
    same,
    values,
    xp,
)
from support.paths import only, without_ucx

import sdmacoll

pytestmark = [pytest.mark.mpi, pytest.mark.any_route]


def frozen(array):
    view = host(array).view()
    view.flags.writeable = False
    return view


def test_bad_calls_on_one_rank_change_nothing(comm, path):
    size, send = comm.size, values(4, comm.rank)
    recv, each = xp.full(4 * size, -1, "int32"), [4] * size
    wide = MPI.INT.Create_vector(4, 1, 2).Commit()
    gather, gatherv = comm.Allgather, comm.Allgatherv
    cases = [
        (ValueError, f"needs {16 * size}, but it has {16 * size - 4}", gather, send, recv[1:]),
        (BufferError, "recvbuf is read-only", gather, send, frozen(recv)),
        (BufferError, "recvbuf is read-only", gather, send, bytes(16 * size)),
        (BufferError, "recvbuf is read-only", gatherv, send, [frozen(recv), each]),
        (TypeError, "sendbuf has dtype object", gather, np.array([1, 2], object), recv),
        (TypeError, "references", gather, np.zeros(2, [("a", "O")]), recv),
        (TypeError, "references", gather, memoryview(np.array([1, 2], object)), recv),
        (TypeError, "sendbuf is of type str", gather, "text", recv),
        (TypeError, "sendbuf is of type int", gather, [1, 2, 3, 4], recv),
        (TypeError, "expected an MPI.Datatype", gather, [send, 4, np.int32], recv),
        (
            TypeError,
            "sendbuf has dtype >i4 and recvbuf int32",
            gather,
            host(send).astype(">i4"),
            recv,
        ),
        (TypeError, "recvbuf has the count 4.0", gatherv, send, [recv, [4.0] * size]),
        (ValueError, "list of 1 items", gather, [send], recv),
        (ValueError, "negative count -1", gather, [send, -1, MPI.INT], recv),
        (ValueError, "holds 4 entries of 4 bytes.* need 5", gather, [send, 5, MPI.INT], recv),
        (ValueError, "need 5", gather, [send, (4, 1), MPI.INT], recv),
        (ValueError, f"need {2**62 * size}", gather, send, [recv, 2**62, MPI.INT]),
        (ValueError, "no multiple", gather, [send[1:], MPI.DOUBLE], recv),
        (ValueError, "DATATYPE_NULL", gather, [send, 1, MPI.DATATYPE_NULL], recv),
        (ValueError, "spans bytes 0 to 28", gather, [send, 1, wide], recv),
        (ValueError, f"root is {size}, .* 0 to {size - 1}", comm.Bcast, recv, size),
        (ValueError, "root is -1", comm.Bcast, recv, -1),
        (ValueError, f"has {size + 1} counts", gatherv, send, [recv, [*each, 4]]),
        (ValueError, "negative displacement", gatherv, send, [recv, (each, [-1] * size)]),
        (ValueError, "rank 0's block has count 99", gatherv, send, [recv, [99] * size]),
        (ValueError, "sendbuf has 16 bytes, .* comes to 12", gatherv, send, [recv, [3] * size]),
    ]
    if size > 1:
        cases += [
            (ValueError, "overlapping blocks", gatherv, send, [recv, (each, 3)]),
            (ValueError, "do not divide", gather, MPI.IN_PLACE, recv[1:]),
            (BufferError, "^buf is read-only", comm.Bcast, frozen(recv), 1),
        ]
    for error, message, call, *arguments in cases if comm.rank == 0 else ():
        with pytest.raises(error, match=message):
            call(*arguments)
        assert (host(recv) == -1).all()
    wide.Free()
    comm.Allgather(send, recv)
    assert same(recv, gathered(values, 4, size))
    assert comm.stats() == only(path, 1)


@pytest.mark.parametrize(
    ("error", "message", "comm", "options"),
    [
        (TypeError, "MPI.Intracomm.* not str", "world", {}),
        (ValueError, "timeout of 0", MPI.COMM_WORLD, {"timeout": 0}),
        (ValueError, "'shm', 'sdma'.*not 'tcp'", MPI.COMM_WORLD, {"transport": "tcp"}),
        (ValueError, "not -1", MPI.COMM_WORLD, {"timeout": -1}),
        (TypeError, "not '5'", MPI.COMM_WORLD, {"timeout": "5"}),
    ],
)
@pytest.mark.host_memory
def test_bad_communicator_arguments(error, message, comm, options):
    with pytest.raises(error, match=message):
        sdmacoll.Comm(comm, **options)


@pytest.mark.host_memory
def test_asking_for_ucx_where_there_is_none():
    with without_ucx(), pytest.raises(sdmacoll.Error, match=r"'ucx' is unusable: .*UCX was not"):
        sdmacoll.Comm(MPI.COMM_WORLD, transport="ucx")


@pytest.mark.host_memory
def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("SDMACOLL_CMA", "maybe")
    with pytest.raises(ValueError, match="SDMACOLL_CMA=maybe: expected 0 or 1"):
        sdmacoll.Comm(MPI.COMM_WORLD)
