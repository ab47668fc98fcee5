import operator
import time

import numpy as np
import pytest
from mpi4py import MPI
from support.arrays import same, values, zeros
from support.paths import connect, counter_of, device_of, only

import sdmacoll

pytestmark = [pytest.mark.mpi, pytest.mark.any_route]

UPDATES = {"add": operator.add, "and": operator.and_, "or": operator.or_, "xor": operator.xor}


def test_puts_and_gets_are_complete_when_they_return(comm, path):
    right = (comm.rank + 1) % comm.size
    with comm.window(3000 + comm.rank, "int32", device=device_of(path)) as win:
        remote = win.remote(right)
        assert (remote.nbytes, remote.dtype) == (4 * (3000 + right), "int32")
        for turn, (put, get) in enumerate([(remote.put, remote.get), (remote.write, remote.read)]):
            source, back = values(2990, right, turn), zeros(2990, "int32")
            put(source, 10)
            source[:] = 0
            get(back, 10)
            assert same(back, values(2990, right, turn))
        comm.Barrier()
        assert same(win.local[10:3000], values(2990, comm.rank, 1))
    assert comm.stats() == only(path, 4, barriers=1)


@pytest.mark.host_memory
def test_every_atomic_agrees_with_numpy(comm, path):
    """Each rank has a word of its own on its neighbour, between guard words."""
    random = np.random.default_rng(comm.rank)
    for dtype in ("int32", "uint32", "int64", "uint64"):
        limits, model = np.iinfo(dtype), np.zeros(1, dtype)
        operands = random.integers(limits.min, limits.max, (14, 1), dtype, endpoint=True)
        operands[:2] = limits.max  # so that the sum wraps
        operands = iter(operands)
        with comm.window(3, dtype) as win:
            remote = win.remote((comm.rank + 1) % comm.size)
            assert remote.atomic_swap(1, next(operands)[0]) == 0
            model[0] = limits.max
            for name, update in UPDATES.items():
                for fetch in ("", "fetch_"):
                    operand = next(operands)
                    old = getattr(remote, f"atomic_{fetch}{name}")(1, operand[0])
                    assert old == (model[0] if fetch else None)
                    model = update(model, operand)
            old, new = int(model[0]), int(next(operands)[0])
            assert remote.atomic_compare_swap(1, old ^ 1, 5) == old
            assert remote.atomic_compare_swap(1, old, new) == old
            assert remote.atomic_fetch_add(1, 0) == new
            comm.Barrier()
            assert win.local.tolist() == [0, comm.allgather(new)[comm.rank - 1], 0]
    assert comm.stats() == only(path, 4 * 12, barriers=8)


@pytest.mark.host_memory
def test_contended_fetch_adds_give_every_value_once(comm, path):
    count = 300 if counter_of(path) == "mpi" else 2000  # there, each waits for the target's CPU
    with comm.window(2, "int64") as win:
        remote = win.remote(comm.size - 1)
        comm.Barrier()
        seen = np.array([remote.atomic_fetch_add(1, 1) for _ in range(count)])
        everyones = np.empty(count * comm.size, seen.dtype)
        comm.Allgather(seen, everyones)
        assert sorted(everyones) == list(range(count * comm.size))


@pytest.mark.host_memory
@pytest.mark.mpi(min_size=2)
def test_the_target_need_not_take_part(path):
    with connect(path) as comm, comm.window(2, "int64") as win:
        target, others = win.remote(0), comm.size - 1
        if comm.rank == 0:
            deadline = time.monotonic() + 30
            while win.local[0] < others and time.monotonic() < deadline:
                pass
            assert win.local[0] == others
        else:
            target.atomic_fetch_add(0, 1)
            time.sleep(0.02)  # by when the target is inside MPI
            target.atomic_fetch_add(1, comm.rank)
        MPI.COMM_WORLD.Barrier()
        assert target.atomic_fetch_or(1, 0) == sum(range(comm.size))
        comm.Barrier()


@pytest.mark.host_memory
def test_bad_operations_change_nothing(comm, path):
    with comm.window(20, "uint8") as win:
        remote = win.remote(0)
        for error, message, offset, value, dtype in [
            (TypeError, "not uint8; name one as dtype=", 0, 1, None),
            (TypeError, "not float32", 0, 1, "float32"),
            (TypeError, "operand must be an integer", 0, 1.5, "int32"),
            (ValueError, r"8 bytes at offset 16 .* the 20 bytes", 16, 1, "int64"),
            (ValueError, "offset -4", -4, 1, "int32"),
            (ValueError, "4 bytes past a multiple of 8", 4, 1, "int64"),
            (OverflowError, "4294967296 does not fit in 32 bits", 0, 2**32, "uint32"),
        ]:
            with pytest.raises(error, match=message):
                remote.atomic_add(offset, value, dtype=dtype)
        with pytest.raises(ValueError, match="2 elements at offset 19"):
            remote.put(b"ab", 19)
        with pytest.raises(ValueError, match=f"peer is {comm.size}"):
            win.remote(comm.size)
        assert comm.stats() == only(path, 0)
        win.remote(comm.rank).atomic_add(16, -1, dtype="int32")
        comm.Barrier()
        assert win.local.tolist() == [0] * 16 + [255] * 4
    for use in (lambda: remote.atomic_or(0, 1, dtype="int32"), lambda: remote.put(b"a")):
        with pytest.raises(sdmacoll.Error, match="closed"):
            use()


@pytest.mark.gpu
def test_atomics_on_gpu_memory_are_refused(comm):
    with (
        comm.window(1, "int64", device="gpu") as win,
        pytest.raises(ValueError, match=r"GPU memory.* device='cpu'"),
    ):
        win.remote(0).atomic_add(0, 1)
