"""The backend's use of streams and futures, with CPU tensors that claim to be on a GPU.

A model stands in for torch.cuda. Its streams run their work only when somebody must have the
result, so a missing wait leaves old data.
"""

import inspect
from collections import deque
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI
from support.training import STEPS, check, make_model, train
from torch.distributed import _functional_collectives as functional

import sdmacoll
from sdmacoll.torch import _memory

pytestmark = pytest.mark.mpi

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


class Stream:
    def __init__(self, device="cpu"):
        self.device, self.work, self.done = device, deque(), 0

    def run_to(self, position):
        while self.done < position:
            self.done += 1
            self.work.popleft()()

    def synchronize(self):
        self.record_event().synchronize()

    def record_event(self):
        position = self.done + len(self.work)
        return SimpleNamespace(
            query=lambda: self.done >= position, synchronize=lambda: self.run_to(position)
        )

    def wait_event(self, event):
        self.work.append(event.synchronize)

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Immediate(deque):
    def append(self, work):
        work()


class EnqueuingComm:
    """Takes only calls with `stream=`, and makes them on the host as the stream gets there."""

    def __init__(self, comm):
        self.comm, self.rank, self.size, self.error = comm, comm.rank, comm.size, None
        self.stats = comm.stats

    def _connected(self):
        return SimpleNamespace(serves_gpus=True, calls=SimpleNamespace(gpu=self))

    def check(self):
        if self.error:
            raise self.error

    def __getattr__(self, name):
        def enqueue(*arguments, stream):
            values = [on_host(value) for value in arguments]
            stream.work.append(lambda: getattr(self.comm, name)(*values))

        return enqueue


def on_host(value):
    if isinstance(value, list):
        return list(map(on_host, value))
    return value.numpy() if isinstance(value, torch.Tensor) else value


@pytest.fixture
def cuda(group, monkeypatch):
    model = SimpleNamespace(current=Stream(), recorded=[], futures=[])

    @contextmanager
    def use(stream):
        before, model.current = model.current, stream
        try:
            yield
        finally:
            model.current = before

    class Future(torch.futures.Future):
        """torch's C++ cannot wait for the model, so the result is there as soon as it is set."""

        def __init__(self, devices):
            super().__init__()
            model.futures.append((devices, model.current))

        def set_result(self, result):
            model.current.synchronize()
            super().set_result(result)

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "Stream", Stream)
        patch.setattr(torch.cuda, "stream", use)
        patch.setattr(torch.cuda, "current_stream", lambda device: model.current)
        patch.setattr(torch.futures, "Future", Future)
        patch.setattr(torch.Tensor, "is_cuda", True)
        patch.setattr(torch.Tensor, "record_stream", lambda *pair: model.recorded.append(pair))
        patch.setattr(group, "comm", EnqueuingComm(group.comm))
        yield model
        model.current.synchronize()


def ramp(turn, rank=RANK):
    return torch.arange(9.0) * (rank + 1) + turn


def total(turn):
    return sum(ramp(turn, rank) for rank in range(SIZE))


def late(cuda, turn):
    """A tensor that the current stream has yet to fill."""
    tensor = torch.zeros(9)
    cuda.current.work.append(lambda: tensor.copy_(ramp(turn)))
    return tensor


def test_a_blocking_call_goes_on_the_current_stream(cuda, group):
    dist.all_reduce(tensor := late(cuda, 1), group=group)
    assert group._side is None
    assert not tensor.any()
    cuda.current.synchronize()
    assert torch.equal(tensor, total(1))


def test_an_async_call_follows_the_current_stream_and_wait_only_orders_the_waiters(cuda, group):
    work = dist.all_reduce(tensor := late(cuda, 2), group=group, async_op=True)
    cuda.current.synchronize()
    assert torch.equal(tensor, ramp(2))  # the call does not hold that stream up
    with torch.cuda.stream(waiter := Stream()):
        assert work.wait()
    assert not work.is_completed()
    waiter.synchronize()
    assert work.is_success()
    assert torch.equal(tensor, total(2))

    work = dist.all_reduce(tensor := late(cuda, 3), group=group, async_op=True)
    group._side.synchronize()
    assert torch.equal(tensor, total(3))


def test_the_allocator_hears_of_the_side_stream_only_if_nobody_waits(cuda, group):
    dist.all_reduce(late(cuda, 0), group=group, async_op=True).wait()
    assert not cuda.recorded
    dist.all_reduce(tensor := late(cuda, 1), group=group, async_op=True)
    assert {(used.data_ptr(), stream) for used, stream in cuda.recorded} == {
        (tensor.data_ptr(), group._side)
    }
    group._side.synchronize()
    assert torch.equal(tensor, total(1))


def test_a_future_knows_its_device_and_is_set_on_the_side_stream(cuda, group):
    work = dist.all_reduce(tensor := late(cuda, 4), group=group, async_op=True)
    assert work.get_future() is work.get_future()
    assert cuda.futures == [([group._side.device], group._side)]
    assert work.get_future().value()[0] is tensor
    assert torch.equal(tensor, total(4))


def test_a_coalesced_work_orders_every_stream_that_waits(cuda, group):
    group._start_coalescing("cuda")
    tensors = [late(cuda, turn) for turn in range(2)]
    for tensor in tensors:
        dist.all_reduce(tensor, group=group, async_op=True)
    work = group._end_coalescing("cuda")
    work.wait()
    with torch.cuda.stream(waiter := Stream()):
        work.wait()
    waiter.synchronize()
    assert all(map(torch.equal, tensors, map(total, range(2))))
    assert not cuda.recorded


def test_wait_blocks_for_a_timeout_and_raises_what_the_gpu_reports(cuda, group):
    work = dist.all_reduce(late(cuda, 5), group=group, async_op=True)
    with pytest.raises(sdmacoll.TimeoutError, match="all_reduce is waiting"):
        work.wait(timedelta(seconds=0.05))
    group._side.synchronize()
    group.comm.error = sdmacoll.PeerLostError("rank 1 was killed")
    with pytest.raises(sdmacoll.PeerLostError, match="all_reduce: rank 1 was killed"):
        work.wait()
    assert not work.is_success()


def test_functional_collectives_wait_on_the_stream_that_uses_the_result(cuda, group):
    result = functional.wait_tensor(functional.all_reduce(ramp(6), "sum", group))
    assert torch.equal(result, ramp(6))  # the host has not waited
    cuda.current.synchronize()
    assert torch.equal(result, total(6))


def test_ddp_and_its_join(cuda, group):
    """The reducer's C++ takes our works and futures. Streams run at once, as its own work does."""
    group._side = Stream()
    cuda.current.work = group._side.work = Immediate()
    model = torch.nn.parallel.DistributedDataParallel(make_model(), process_group=group)
    check(train(model, (RANK, SIZE), workers=0))
    assert len(cuda.futures) >= STEPS
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(1, 1, False), process_group=group
    )
    with model.join(divide_by_initial_world_size=False):
        for step in range(RANK + 1):
            model.zero_grad()
            model(torch.tensor([float(RANK)])).backward()
            assert model.module.weight.grad.item() == pytest.approx((step + SIZE - 1) / 2)


def test_the_heap_fits_torchs_pluggable_allocator(monkeypatch):
    """A CPU build has the Python of these classes, and none of the C++ beneath."""
    taken = []
    monkeypatch.setattr(_memory, "this_gpu", lambda: None)
    monkeypatch.setattr(
        torch._C, "_cuda_customAllocator", lambda *addresses: taken.append(addresses), raising=False
    )
    _memory.heap_allocator.__wrapped__()
    assert len(set(*taken)) == 2
    assert next(iter(inspect.signature(torch.cuda.MemPool).parameters)) == "allocator"
    assert list(inspect.signature(torch.cuda.use_mem_pool).parameters) == ["pool", "device"]
