from functools import partial

import numpy as np
import pytest
from mpi4py import MPI
from support import data
from support.arrays import (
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
from support.paths import NETWORK_PATHS, PATHS, connect, device_of, only

import sdmacoll
from sdmacoll._transport.sdma.transport import packets_executed

pytestmark = pytest.mark.mpi


@pytest.fixture
def window(comm, path):
    return partial(comm.window, device=device_of(path))


def fill(local, contents):
    """A window may be on the host though the suite's arrays are not."""
    local[:] = contents if isinstance(local, np.ndarray) else place(contents)


def neighbours(comm):
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


@pytest.mark.parametrize("count", [0, 1, 1024, sized(1_100_000, 100_000)])
def test_data_lands_before_its_signal(comm, window, path, count):
    left, right = neighbours(comm)
    with window(count + 2, "int32", signals=2) as win:
        assert not host(win.local).any()
        comm.Barrier()
        for turn in range(1, 6):
            win.put_signal(values(count, comm.rank, turn), right, offset=1)
            win.wait_signal(left, turn)
            assert same(win.local, np.r_[0, data.values(count, left, turn), 0])
            win.put_signal(b"", left, signal=1)
            win.wait_signal(right, turn, signal=1)
    assert comm.stats() == only(path, 10, barriers=1)


def test_a_signal_follows_all_earlier_puts(comm, window):
    """More puts than a ring holds, from temporaries that are dropped at once."""
    left, right = neighbours(comm)
    rows = sized(600, 30)  # a GPU window completes each put before it returns
    with window((rows, 3), "int32") as win:
        for row in range(rows):
            win.put(values(3, comm.rank, row), right, offset=3 * row)
        win.put_signal(b"", right)
        win.wait_signal(left, 1)
        assert same(win.local, [data.values(3, left, row) for row in range(rows)])


def test_quiet_completes_puts_and_gets(comm, window):
    with window(5000 * comm.size, "int32") as win:
        source = values(5000, comm.rank)
        for peer in range(comm.size):
            win.put(source, peer, offset=5000 * comm.rank)
        win.quiet()
        source[:] = 0
        comm.Barrier()
        assert same(win.local, gathered(values, 5000, comm.size))
        table = zeros((4000, 2), "int32")
        win.get(table[:, 1], neighbours(comm)[1], offset=7)
        win.quiet()
        assert same(table.T, [np.zeros(4000), values(5000, 0)[7:4007]])


def test_transfers_within_the_own_window_may_overlap(comm, window):
    with window(1000, "int32") as win:
        fill(win.local, data.values(1000, comm.rank))
        win.put_signal(win.local[:900], comm.rank, offset=100)
        win.wait_signal(comm.rank, 1)
        assert same(win.local[100:], values(900, comm.rank))
        win.get(win.local[:900], comm.rank, offset=100)
        win.quiet()
        assert same(win.local[:900], values(900, comm.rank))


def test_bad_transfers_move_nothing(comm, window, path):
    last = comm.size - 1
    with window(10 + comm.rank, "int32", signals=2) as win:
        ones = xp.ones(4, "int32")
        for error, message, call, *arguments in [
            (ValueError, "4 elements at offset 7 .* rank 0's window of 10", win.put, ones, 0, 7),
            (ValueError, "offset -1", win.put, ones, 0, -1),
            (ValueError, f"window of {10 + last} ", win.get, ones, last, 2**62),
            (ValueError, f"peer is {last + 1}, .* 0 to {last}", win.put, ones, last + 1),
            (ValueError, "peer is -1", win.wait_signal, -1, 0),
            (ValueError, "signal is 2, .* signals=2", win.put_signal, ones, 0, 0, 2),
            (ValueError, "signal is -1", win.put_signal, ones, 0, 0, -1),
            (ValueError, "count is -1", win.wait_signal, 0, -1),
            (ValueError, "3 bytes", win.put, b"abc", 0),
            (TypeError, "float32, but the window has int32", win.put, xp.ones(4, "f4"), 0),
            (TypeError, "int64, but the window has int32", win.put, np.int64(3), 0),
            (BufferError, "dst is read-only", win.get, bytes(4), 0),
        ]:
            with pytest.raises(error, match=message):
                call(*arguments)
        assert comm.stats() == only(path, 0)
        comm.Barrier()
        assert not host(win.local).any()


def test_fortran_order_lands_element_by_element(comm, window):
    left, right = neighbours(comm)
    with window((2, 3), "int32") as win:
        win.put_signal(values(6, comm.rank).reshape(3, 2).T, right)
        win.wait_signal(left, 1)
        win.get(fetched := zeros((3, 2), "int32").T, comm.rank)
        win.quiet()
        assert same(win.local, data.values(6, left).reshape(3, 2).T)
        assert same(fetched, win.local)


def test_a_timed_out_wait_can_be_repeated(comm, window):
    left, right = neighbours(comm)
    with window(1) as win:
        with pytest.raises(sdmacoll.TimeoutError, match=f"count 1 of signal 0 .* rank {left}"):
            win.wait_signal(left, 1, timeout=0.02)
        comm.Barrier()
        win.put_signal(place(np.array([comm.rank + 0.5])), right)
        win.wait_signal(left, 1)
        assert host(win.local)[0] == left + 0.5


def test_the_array_outlives_the_window(comm, window):
    win = window(3000, "int32")
    local = win.local
    fill(local, data.values(3000, comm.rank))
    win.close()
    win.close()
    with pytest.raises(sdmacoll.Error, match="closed"):
        win.put(local, 0)
    del win
    assert same(local, values(3000, comm.rank))


@pytest.mark.mpi(min_size=2)
def test_windows_that_cannot_be_made_raise_on_every_rank(comm, window):
    with pytest.raises(sdmacoll.MismatchError, match=r"int32 and signals=1, but rank 1 .* float32"):
        window(4, "float32" if comm.rank else "int32")
    with pytest.raises(MemoryError, match=r"11258999\d+ bytes"):
        window(2**50 if comm.rank == 1 else 8, "uint8")


@pytest.mark.host_memory
@pytest.mark.parametrize("path", [path for path in PATHS if path in ("sdma", *NETWORK_PATHS)])
def test_a_huge_put_is_split_into_legal_packets_with_one_signal(path):
    nbytes = (256 << 20) + 1
    with connect(path) as comm, comm.window(nbytes * (comm.rank == 0), "uint8") as win:
        source = np.resize(block(1_000_003, 0), nbytes) if comm.rank in (0, comm.size - 1) else None
        before = packets_executed()
        if comm.rank == comm.size - 1:
            win.put_signal(source, 0)
        if comm.rank == 0:
            win.wait_signal(comm.size - 1, 1)
            assert same(win.local, source)
        MPI.COMM_WORLD.Barrier()
        if comm.rank == comm.size - 1 and path == "sdma":
            after = packets_executed()
            assert [after[kind] - before[kind] for kind in ("copy", "atomic")] == [65, 1]
