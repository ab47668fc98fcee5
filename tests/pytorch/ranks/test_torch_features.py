"""Tracing, sparse tensors, timeouts, device maps and the store."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI
from torch.distributed.tensor.debug import CommDebugMode

import sdmacoll
from sdmacoll.torch import _window_store

pytestmark = pytest.mark.mpi

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


def ramp(rank=RANK):
    return torch.arange(6.0) * (rank + 1)


TOTAL = sum(map(ramp, range(SIZE)))


def test_the_profiler_shows_calls_and_their_shapes(group):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True, acc_events=True) as run:
        dist.all_reduce(total := ramp(), group=group)
        dist.broadcast(torch.ones(2, 3), 0, group, async_op=True).wait()
    ours = [(it.name, it.input_shapes) for it in run.events() if it.name.startswith("sdmacoll:")]
    assert ours == [
        ("sdmacoll:all_reduce", [[6]]),
        ("sdmacoll:broadcast", [[2, 3]]),
        ("sdmacoll:wait", []),
    ]
    assert torch.equal(total, TOTAL)


def test_comm_debug_mode_counts_as_with_gloo(group):
    counts = []
    for backend in (group, gloo := dist.new_group(backend="gloo")):
        with CommDebugMode() as mode:
            dist.all_reduce(total := ramp(), group=backend)
            dist.all_gather([ramp() for _ in range(SIZE)], ramp(), backend)
            dist.broadcast(ramp(), 0, backend, async_op=True).wait()
            torch.distributed._functional_collectives.all_reduce(ramp(), "sum", backend).wait()
        assert torch.equal(total, TOTAL)
        counts.append(dict(mode.get_comm_counts()))
    dist.destroy_process_group(gloo)
    assert counts[0] == counts[1]
    assert sum(counts[0].values()) == 4


@pytest.mark.parametrize("sparse_dim", [1, 2])
def test_sparse_tensors_are_summed(group, sparse_dim):
    def dense(rank):
        return (torch.arange(24.0).reshape(6, 4) + rank) * (torch.arange(6) < rank * 2)[:, None]

    tensor = dense(RANK).to_sparse(sparse_dim)  # rank 0's has no entry
    work = dist.all_reduce(tensor, group=group, async_op=True)
    assert work.get_future().wait()[0] is tensor
    assert torch.equal(tensor.to_dense(), sum(map(dense, range(SIZE))))
    with pytest.raises(ValueError, match="differ in shape"):
        dist.all_reduce(torch.ones(2 + RANK).to_sparse(), group=group)
    with pytest.raises(TypeError, match="only SUM"):
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group)


def test_ddp_with_a_sparse_embedding(group):
    model = torch.nn.Embedding(SIZE + 1, 2, sparse=True)
    ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    ddp(torch.tensor([RANK, SIZE])).sum().backward()
    assert model.weight.grad.to_dense()[:, 0].tolist() == pytest.approx([1 / SIZE] * SIZE + [1])


def test_monitored_barrier_names_the_absent(world):
    group = dist.new_group()
    dist.monitored_barrier(group, timedelta(seconds=30))
    assert sum(group.stats().values()) == 2
    if RANK == 0:
        with pytest.raises(sdmacoll.TimeoutError, match=rf"after 0.2 s.*rank {SIZE - 1} "):
            dist.monitored_barrier(group, timedelta(seconds=0.2), wait_all_ranks=True)
    WORLD.Barrier()
    if RANK:
        with pytest.raises(sdmacoll.PeerLostError, match=r"monitored_barrier.*rank 0"):
            dist.monitored_barrier(group, timedelta(seconds=30))
    dist.destroy_process_group(group)


def test_a_timeout_can_be_raised_and_lowered(world):
    group = dist.new_group(timeout=timedelta(seconds=2))
    group.set_timeout(timedelta(seconds=60))
    time.sleep(2.3 * (RANK == 1))
    dist.all_reduce(total := ramp(), group=group)
    assert torch.equal(total, TOTAL)
    with pytest.raises(ValueError, match="timedelta above 0, not 5"):
        group.set_timeout(5)
    group.set_timeout(timedelta(seconds=0.1))
    WORLD.Barrier()
    if RANK == 0:
        with pytest.raises(sdmacoll.TimeoutError, match=r"after 0\.1 s"):
            dist.recv(total, 1, group)
    WORLD.Barrier()
    dist.destroy_process_group(group)


@pytest.mark.parametrize(
    ("device_map", "ours"),
    [("cpu:gloo,cuda:sdmacoll", 0), ("cuda:sdmacoll,cpu:gloo", 0), ("cpu:sdmacoll,cuda:gloo", 2)],
)
def test_a_device_map_routes_each_tensor(world, device_map, ours):
    group = dist.new_group(backend=device_map)
    dist.all_reduce(total := ramp(), group=group)
    dist.all_gather(parts := [ramp() for _ in range(SIZE)], ramp(), group, async_op=True).wait()
    assert torch.equal(total, TOTAL)
    assert torch.equal(sum(parts), TOTAL)
    assert sum(group.stats().values()) == ours
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    ddp(torch.tensor([float(RANK)])).backward()
    assert ddp.module.weight.grad.item() == pytest.approx((SIZE - 1) / 2)
    dist.destroy_process_group(group)


def test_the_store_behaves_as_torchs_own(monkeypatch):
    monkeypatch.setattr(_window_store, "LOG_BYTES", 4096)
    with sdmacoll.Comm(WORLD) as comm:
        python = _window_store.WindowStore(comm, timedelta(seconds=30))
        stores = [dist.PrefixStore(str(RANK), store) for store in (python, dist.HashStore())]
        for name, *arguments in [
            ("compare_set", "a", "x", "y"),
            ("compare_set", "a", "", "y"),
            ("compare_set", "a", "x", "z"),
            ("set", "b", b"\xff\0 "),
            ("get", "b"),
            ("add", "c", 3),
            ("add", "c", -5),
            ("delete_key", "b"),
            ("delete_key", "b"),
            ("check", ["a", "b"]),
        ]:
            ours, theirs = (getattr(store, name)(*arguments) for store in stores)
            assert ours == theirs, (name, arguments)
        assert sorted(comm.allgather(python.add("all", 1))) == list(range(1, SIZE + 1))
        with pytest.raises(sdmacoll.TimeoutError, match="absent"):
            python.wait(["absent"], timedelta(seconds=0.05))
        with pytest.raises(sdmacoll.Error, match="has taken its 4096 bytes"):
            python.set("long", bytes(4096))
        comm.Barrier()
