"""Each kind of parallelism follows one process that trains on the whole batch."""

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI
from support.training import STEPS, check, make_model, sharded, train
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss

import sdmacoll.torch

pytestmark = pytest.mark.mpi

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


def test_ddp(group, carried):
    model = make_model()
    model[0].bias.data += RANK  # until rank 0's arrives
    model = nn.parallel.DistributedDataParallel(model, process_group=group, bucket_cap_mb=1e-4)
    check(train(model, (RANK, SIZE)))
    carried(group, 2 * STEPS)


def test_ddp_averages_over_the_ranks_that_have_not_joined(group):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, False), process_group=group)
    with model.join(divide_by_initial_world_size=False):
        for step in range(RANK + 1):
            model.zero_grad()
            model(torch.tensor([float(RANK)])).backward()
            assert model.module.weight.grad.item() == pytest.approx((step + SIZE - 1) / 2)


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_calls_from_compiled_code(group):
    @torch.compile(backend="eager")
    def double_and_sum(tensor):
        tensor = 2 * tensor
        dist.broadcast(tensor[:1], 0, group)
        dist.all_reduce(tensor, group=group, async_op=True).wait()
        return tensor + 1

    out = double_and_sum(torch.full((2,), RANK + 1.0))
    assert out.tolist() == [2 * SIZE + 1, SIZE * (SIZE + 1) + 1]


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3)])
def test_fsdp2(world, carried, dtype, tolerance):
    model = sharded(init_device_mesh("cpu", (SIZE,)), mp_policy=MixedPrecisionPolicy(dtype))
    if dtype is torch.bfloat16:
        sdmacoll.torch.use_all_gather(model)
    check(train(model, (RANK, SIZE)), tolerance=tolerance)
    carried(world, 5 * STEPS)


def test_hsdp(world, carried):
    mesh = init_device_mesh("cpu", (2, SIZE // 2), mesh_dim_names=("replicate", "shard"))
    check(train(sharded(mesh), (RANK, SIZE)))
    carried(mesh.get_group("replicate"), 2 * STEPS)
    carried(mesh.get_group("shard"), 5 * STEPS * (SIZE > 2))


def test_only_the_gather_moves_off_gloo(world, carried):
    model = sharded(DeviceMesh.from_group(dist.new_group(backend="gloo"), "cpu"))
    gather = sdmacoll.torch.use_all_gather(model)
    model._set_unshard_async_op(True)
    check(train(model, (RANK, SIZE)))
    carried(gather, 3 * STEPS)
    with pytest.raises(ValueError, match="fully_shard"):
        sdmacoll.torch.use_all_gather(make_model())


def test_tensor_parallel(world, carried):
    mesh = init_device_mesh("cpu", (SIZE,))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    check(train(parallelize_module(make_model(), mesh, plan)))
    carried(world, STEPS)
    whole = torch.arange(35.0).view(5, 7)
    moved = distribute_tensor(whole, mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    assert torch.equal(moved.full_tensor(), whole)
    with pytest.raises(TypeError, match=r"DTensor.*to_local"):
        world.allreduce([moved])


def test_two_stage_pipeline(world, carried):
    group, _ = dist.new_subgroups(2)
    is_last = group.rank() == 1
    model = make_model()[2:] if is_last else make_model()[:2]
    stage = PipelineStage(model, group.rank(), 2, torch.device("cpu"), group=group)
    schedule = Schedule1F1B(stage, n_microbatches=2, loss_fn=mse_loss)

    def step(inputs, targets):
        schedule.step(target=targets) if is_last else schedule.step(inputs)

    check(train(model, step=step), slice(2, 4) if is_last else slice(2))
    carried(group, 4 * STEPS)
