from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import sdmacoll.torch

torch.set_num_threads(1)
if not hasattr(dist, "all_gather_single"):  # before torch 2.13
    dist.all_gather_single = dist.all_gather_into_tensor
    dist.reduce_scatter_single = dist.reduce_scatter_tensor


@pytest.fixture(scope="module")
def world():
    sdmacoll.torch.init_process_group(timeout=timedelta(seconds=60))
    yield dist.group.WORLD
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture
def carried(world):
    """Checks that a group has made at least so many calls in this test, and none through MPI."""
    before = {world: sum(world.stats().values())}

    def check(group, calls):
        counts = group.stats()
        assert sum(counts.values()) - before.get(group, 0) >= calls
        assert not counts["mpi"]

    return check


@pytest.fixture
def group(world, carried):
    """A fresh one, so that its stats are the test's own."""
    group = dist.new_group(timeout=timedelta(seconds=60))
    yield group
    carried(group, 1)
    dist.destroy_process_group(group)
