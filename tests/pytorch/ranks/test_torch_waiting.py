"""Futures, overlap, and ranks that disagree or stay away."""

import os
import threading
import time
from contextlib import suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI
from support.paths import configured, only

import sdmacoll

pytestmark = pytest.mark.mpi

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
BRIEF = timedelta(seconds=0.05)


def ramp(count, rank=RANK):
    return torch.arange(count) * (rank + 1)


def total(count):
    return sum(ramp(count, rank) for rank in range(SIZE))


def test_futures_complete_in_order_while_nobody_waits(group):
    tensors, done = [ramp(1 << 19), *map(ramp, range(1, 40))], threading.Event()
    if RANK:
        WORLD.Barrier()
    futures = [dist.all_reduce(t, group=group, async_op=True).get_future() for t in tensors]
    if not RANK:  # it has started them all, though no peer has started any
        assert not futures[0].done()
        WORLD.Barrier()
    torch.futures.collect_all(futures).add_done_callback(lambda _: done.set())
    assert done.wait(30)
    for tensor, future in zip(tensors, futures, strict=True):
        assert torch.equal(tensor, total(len(tensor)))
        assert future.value()[0] is tensor


def test_a_callback_can_wait_for_a_later_future(group):
    def reduce(tensor):
        return dist.all_reduce(tensor, group=group, async_op=True).get_future()

    future = reduce(ramp(50_000)).then(lambda first: reduce(first.value()[0]).wait()[0])
    assert torch.equal(future.wait(), SIZE * total(50_000))


@pytest.mark.parametrize("path", ["shm", "mpi"])
def test_a_blocking_call_meets_a_peers_async_one(world, path):
    with configured(path):
        group = dist.new_group(timeout=timedelta(seconds=30))
    for count in (3, 50_000):
        if work := dist.all_reduce(tensor := ramp(count), group=group, async_op=RANK == 0):
            work.get_future().wait()
        assert torch.equal(tensor, total(count))
    assert group.stats() == only(path, 2)
    dist.destroy_process_group(group)


def test_a_dropped_work_still_delivers(group):
    out = [torch.zeros(9, dtype=torch.int64) for _ in range(SIZE)]
    dist.all_gather(out, ramp(9), group, async_op=True)
    dist.barrier(group, async_op=True).get_future().wait()
    assert torch.equal(sum(out), total(9))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_uses_nor_disturbs_a_call_under_way(group):
    if RANK:
        WORLD.Barrier()
    works = [dist.all_reduce(ramp(9000), group=group, async_op=True) for _ in range(2)]
    future = works[0].get_future()
    if not RANK:
        if not (child := os.fork()):
            try:
                works.clear()
                dist.barrier(group)
            except sdmacoll.Error as error:
                os._exit(7 * ("forked child" in str(error)))
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        WORLD.Barrier()
    assert torch.equal(future.wait()[0], total(9000))
    assert torch.equal(works[1].result()[0], total(9000))


def test_abort_ends_the_calls_that_wait(world):
    group = dist.new_group()
    if RANK == 0:
        work = dist.barrier(group, async_op=True)
        group.abort()
        with pytest.raises(sdmacoll.Error, match="aborted"):
            work.wait()
    else:
        with pytest.raises(sdmacoll.PeerLostError, match="aborted"):
            dist.recv(ramp(1), 0, group)
    dist.destroy_process_group(group)


def test_a_wait_with_a_timeout_can_be_repeated(group):
    if RANK:
        WORLD.Barrier()
    work = dist.all_reduce(tensor := ramp(7), group=group, async_op=True)
    if not RANK:
        with pytest.raises(sdmacoll.TimeoutError, match="all_reduce"):
            work.wait(BRIEF)
        assert not work.is_completed()
        WORLD.Barrier()
    assert work.wait(timedelta(seconds=30))
    assert work.is_success()
    assert torch.equal(tensor, total(7))


@pytest.mark.parametrize("how", ["blocking", "wait", "future"])
def test_disagreement_is_named_as_torch_names_the_call(world, how):
    group = dist.new_group()

    def call():
        work = dist.all_reduce(ramp(4 + RANK), group=group, async_op=how != "blocking")
        (work if how == "wait" else work.get_future()).wait()

    kind = RuntimeError if how == "future" else sdmacoll.MismatchError
    with pytest.raises(kind, match=r"torch\.distributed\.all_reduce: .*disagree"):
        call()
    dist.destroy_process_group(group)
    with pytest.raises(sdmacoll.Error, match="destroyed"):
        group.barrier()


def test_bfloat16_is_not_broadcast_into_float16(world):
    group = dist.new_group()
    tensor = ramp(5).to(torch.float16 if RANK else torch.bfloat16)
    before = tensor.clone()
    if RANK:
        with pytest.raises(sdmacoll.Error, match=r"sends bfloat16 .* receives float16"):
            dist.broadcast(tensor, 0, group)
    else:
        with suppress(sdmacoll.Error):  # a root need not wait to hear of it
            dist.broadcast(tensor, 0, group)
    assert torch.equal(tensor, before)
    WORLD.Barrier()
    dist.destroy_process_group(group)


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="it takes an argument that is newer")
def test_timeouts_are_honoured(world):
    patient, group = dist.new_group(), dist.new_group(timeout=timedelta(seconds=1.5))
    if RANK == 0:
        future = dist.all_reduce(ramp(3), group=group, async_op=True).get_future()
        with pytest.raises(sdmacoll.TimeoutError, match="barrier"):
            dist.barrier(patient, timeout=BRIEF)
        with pytest.raises(RuntimeError, match=r"TimeoutError.*all_reduce.*rank 1"):
            future.wait()
    request = WORLD.Ibarrier()
    while not request.Test():
        time.sleep(0.01)
    if RANK:
        dist.barrier(patient)
    if SIZE > 2 and RANK == 0:
        with pytest.raises(sdmacoll.TimeoutError, match=r"new_group .* rank 2"):
            dist.new_group([0, 2], timeout=BRIEF, use_local_synchronization=True)
