"""GPU tensors. torch cannot use the simulated GPU, so these need a real one."""

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI
from support.training import STEPS, check, make_model, sharded, train
from torch.distributed.device_mesh import init_device_mesh

import sdmacoll.torch

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("default:sdmacoll:RuntimeWarning")]

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
DELAY_CYCLES = 20_000_000


@pytest.fixture(scope="module", autouse=True)
def own_gpu():
    torch.cuda.set_device(RANK % torch.cuda.device_count())


def values(count, rank, turn, dtype=torch.float32):
    return ((torch.arange(count) * (turn + 1) + 5 * rank) % 31).to(dtype)


def late(tensor):
    """A GPU copy that the current stream has yet to fill."""
    ready = tensor.cuda()
    result = torch.zeros_like(ready)
    torch.cuda._sleep(DELAY_CYCLES)
    return result.copy_(ready)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_a_comm_takes_tensors_that_their_stream_is_still_filling(dtype):
    with sdmacoll.Comm(MPI.COMM_WORLD, timeout=60) as comm, torch.cuda.stream(torch.cuda.Stream()):
        for turn, count in enumerate([1, 1000, 100_003]):
            blocks = torch.stack([values(count, rank, turn, dtype) for rank in range(SIZE)])
            whole = sdmacoll.torch.empty(SIZE, count, dtype=dtype, device="cuda")
            comm.Allgather(late(blocks[RANK]), whole)
            assert torch.equal(whole.cpu(), blocks)
            total = late(blocks[RANK])
            comm.Allreduce(MPI.IN_PLACE, total, stream=torch.cuda.current_stream())
            assert torch.equal(total.cpu(), blocks.sum(0))
        assert comm.stats()["sdma"] == 6


@pytest.mark.parametrize("async_op", [False, True])
def test_collectives(group, async_op):
    def run(call, *arguments):
        if work := call(*arguments, group=group, async_op=async_op):
            work.wait()

    for turn, count in enumerate([SIZE, 50_000 * SIZE]):
        blocks = torch.stack([values(count, rank, turn) for rank in range(SIZE)])
        run(dist.all_reduce, total := late(blocks[RANK]))
        assert torch.equal(total.cpu(), blocks.sum(0))
        run(dist.broadcast, copy := late(blocks[RANK]), SIZE - 1)
        assert torch.equal(copy.cpu(), blocks[-1])
        columns = torch.zeros(count, SIZE, device="cuda")
        run(dist.all_gather, list(columns.unbind(1)), late(blocks[RANK]))
        assert torch.equal(columns.cpu().T, blocks)
        run(dist.all_to_all_single, copy, late(blocks[RANK]))
        assert torch.equal(copy.cpu(), blocks.chunk(SIZE, 1)[RANK].flatten())
    assert group.stats()["sdma"] == 8


def test_a_future_orders_its_callbacks_stream(group):
    work = dist.all_reduce(late(values(1000, RANK, 1)), group=group, async_op=True)
    doubled = work.get_future().then(lambda future: 2 * future.value()[0]).wait()
    assert torch.equal(doubled.cpu(), 2 * sum(values(1000, rank, 1) for rank in range(SIZE)))


def test_tensors_of_a_pool_over_the_heap_are_written_directly(group):
    pool, count = torch.cuda.MemPool(group.mem_allocator), 1 << 20
    with torch.cuda.use_mem_pool(pool):
        whole = torch.empty(SIZE * count, device="cuda")
    with sdmacoll.Comm(MPI.COMM_WORLD, timeout=60) as comm:
        comm.Allgather(late(values(count, RANK, 2)), whole)
        assert comm._connected().calls.routes()["push"] == 1
    assert torch.equal(whole.cpu(), torch.cat([values(count, rank, 2) for rank in range(SIZE)]))
    dist.barrier(group)


def test_messages(group):
    got = torch.zeros(100_000, device="cuda")
    sending = dist.isend(late(values(len(got), RANK, 0)), (RANK + 1) % SIZE, group)
    dist.recv(got, (RANK - 1) % SIZE, group)
    sending.wait()
    assert torch.equal(got.cpu(), values(len(got), (RANK - 1) % SIZE, 0))
    assert group.stats()["sdma"] == 2


def test_ddp(group):
    model = make_model().cuda()
    model[0].bias.data += RANK  # until rank 0's arrives
    model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    check(train(model, (RANK, SIZE), workers=0))
    assert group.stats()["sdma"] >= STEPS


def test_fsdp2(world):
    before = world.stats()["sdma"]
    check(train(sharded(init_device_mesh("cuda", (SIZE,))), (RANK, SIZE), workers=0))
    assert world.stats()["sdma"] - before >= 5 * STEPS
