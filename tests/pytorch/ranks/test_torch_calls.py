"""Each of torch's calls, against what one process computes from every rank's data."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from mpi4py import MPI
from torch.distributed import ReduceOp

import sdmacoll.torch

pytestmark = pytest.mark.mpi

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
RANKS, LAST = range(SIZE), SIZE - 1
LAYOUTS = [
    torch.clone,
    lambda t: t.T.contiguous().T,
    lambda t: torch.nn.Parameter(t.repeat(1, 2)[:, ::2].copy_(t)),
    lambda t: sdmacoll.torch.empty(t.shape, dtype=t.dtype).copy_(t),
    lambda t: torch.nn.Parameter(t.clone()),
]


def data(rank, turn=0, rows=3, columns=5):
    random = torch.Generator().manual_seed(100 * rank + turn)
    return torch.randint(1, 4, (rows, columns), generator=random).float()


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("columns", [0, 5, 9000])
@pytest.mark.parametrize("shift", range(len(LAYOUTS)))
def test_collectives_with_a_different_layout_on_each_rank(group, is_async, columns, shift):
    make = functools.partial(data, columns=columns)
    lay = LAYOUTS[(RANK + shift) % len(LAYOUTS)]

    def blank(rows=3):
        return lay(torch.zeros(rows, columns))

    def call(function, *arguments, **options):
        work = function(*arguments, group=group, async_op=is_async, **options)
        assert work.wait() if is_async else work is None

    everyones = [make(rank) for rank in RANKS]
    call(dist.broadcast, out := lay(make(RANK)), LAST)
    same(out, everyones[LAST])
    call(dist.all_reduce, out := lay(make(RANK)))
    same(out, sum(everyones))
    call(dist.reduce, out := lay(make(RANK)), LAST)
    same(out, sum(everyones) if RANK == LAST else make(RANK))
    call(dist.all_gather_single, out := blank(3 * SIZE), lay(make(RANK)))
    same(out, torch.cat(everyones))
    call(dist.all_gather, out := [blank() for _ in RANKS], lay(make(RANK)))
    same(out, everyones)
    call(dist.all_gather, out := [blank(rank) for rank in RANKS], lay(make(RANK, rows=RANK)))
    same(out, [make(rank, rows=rank) for rank in RANKS])
    out = [blank() for _ in RANKS] if RANK == LAST else None
    call(dist.gather, lay(make(RANK)), out, LAST)
    same(out, everyones if RANK == LAST else None)
    call(dist.scatter, out := blank(), [lay(t) for t in everyones] if RANK == LAST else None, LAST)
    same(out, make(RANK))

    whole = lay(torch.cat([make(RANK, peer) for peer in RANKS]))
    call(dist.reduce_scatter_single, out := blank(), whole)
    same(out, sum(make(rank, RANK) for rank in RANKS))
    splits = [[3] * SIZE] * 2 if RANK == LAST else []
    call(dist.all_to_all_single, out := blank(3 * SIZE), whole, *splits)
    same(out, torch.cat([make(rank, RANK) for rank in RANKS]))
    call(dist.reduce_scatter, out := blank(RANK), [lay(make(RANK, to, to)) for to in RANKS])
    same(out, sum(make(rank, RANK, RANK) for rank in RANKS))

    sent = [make(RANK, peer, RANK * (peer + 1)) for peer in RANKS]  # rank 0 sends nothing
    expected = [make(peer, RANK, peer * (RANK + 1)) for peer in RANKS]
    rows = [list(map(len, tensors)) for tensors in (expected, sent)]
    call(dist.all_to_all_single, out := blank(sum(rows[0])), lay(torch.cat(sent)), *rows)
    same(out, torch.cat(expected))
    call(dist.all_to_all, out := [blank(count) for count in rows[0]], [lay(t) for t in sent])
    same(out, expected)
    call(dist.barrier)
    assert sum(group.stats().values()) == 14


def test_ops_and_dtypes(group):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    integers = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool]
    for op, combine, dtypes in [
        (ReduceOp.SUM, torch.add, [*floats, *integers, torch.complex64]),
        (ReduceOp.PRODUCT, torch.mul, floats + integers),
        (ReduceOp.MIN, torch.minimum, floats + integers),
        (ReduceOp.MAX, torch.maximum, floats + integers),
        (ReduceOp.BAND, torch.bitwise_and, integers),
        (ReduceOp.BOR, torch.bitwise_or, integers),
        (ReduceOp.BXOR, torch.bitwise_xor, integers),
    ]:
        for dtype in dtypes:
            everyones = [(data(rank) - 1).to(dtype) for rank in RANKS]
            dist.all_reduce(out := everyones[RANK].clone(), op, group)
            same(out, functools.reduce(combine, everyones))
    total = sum(map(data, RANKS))
    for dtype in floats:
        for op, expected in [
            (ReduceOp.AVG, total / SIZE),
            (dist._make_nccl_premul_sum(0.25), total / 4),
            (dist._make_nccl_premul_sum(torch.tensor([2.0])), total * 2),
        ]:
            dist.all_reduce(out := data(RANK).to(dtype), op, group)
            same(out, expected.to(dtype))
            whole = data(RANK).to(dtype).repeat(SIZE, 1)
            dist.reduce_scatter_single(out.zero_(), whole, op, group)
            same(out, expected.to(dtype))
            same(whole[:3], data(RANK).to(dtype))
    dist.broadcast(out := data(RANK).to(torch.float8_e4m3fn), LAST, group)
    same(out.float(), data(LAST))
    dist.broadcast(out := (data(RANK) * 1j).conj().imag[0, 0], LAST, group)
    same(out, -data(LAST)[0, 0])


def test_tensors_stay_resizable_and_inference_tensors_are_written(group):
    dist.all_reduce(tensor := data(RANK), group=group)
    assert tensor.untyped_storage().resize_(0).nbytes() == 0
    with torch.inference_mode():
        tensor = data(RANK).T
    dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
    same(tensor, sum(map(data, RANKS)).T)


def test_peers_write_straight_into_empty_tensors(group):
    out = sdmacoll.torch.empty(3 * SIZE, 10_001, dtype=torch.bfloat16)
    assert out.untyped_storage().nbytes() == out.nbytes
    other = sdmacoll.torch.empty(out.shape, dtype=out.dtype).zero_()  # it would reuse a freed block
    dist.all_gather_single(out, data(RANK, columns=10_001).bfloat16(), group)
    same(out.float(), torch.cat([data(rank, columns=10_001) for rank in RANKS]))
    assert not other.any()
    assert group.comm._connected().calls.routes()["push"] == group.stats()["shm"]
    address = out.data_ptr()
    del out
    assert sdmacoll.torch.empty(other.shape, dtype=other.dtype).data_ptr() == address
    with pytest.raises(ValueError, match="negative"):
        sdmacoll.torch.empty(2, -1)


def test_objects_and_functional_and_coalesced_forms(group):
    dist.all_gather_object(out := [None] * SIZE, "x" * RANK, group)
    assert out == ["x" * rank for rank in RANKS]
    dist.broadcast_object_list(out := [RANK, {"rank": RANK}], LAST, group)
    assert out == [LAST, {"rank": LAST}]
    dist.scatter_object_list(out := [None], [[RANK] * rank for rank in RANKS], LAST, group)
    assert out == [[LAST] * RANK]
    dist.gather_object(RANK, out := [None] * SIZE if RANK == 0 else None, 0, group)
    assert out == (list(RANKS) if RANK == 0 else None)

    total = sum(map(data, RANKS))
    dist.all_reduce(out := functional.all_reduce(data(RANK), "sum", group), group=group)
    same(out.wait(), SIZE * total)
    out = functional.all_to_all_single(data(RANK, rows=SIZE), None, None, group)
    same(out.wait(), torch.stack([data(rank, rows=SIZE)[RANK] for rank in RANKS]))
    out = [data(RANK).T, data(RANK)]
    with dist._coalescing_manager(group, torch.device("cpu"), async_ops=True) as batch:
        for tensor in out:
            dist.all_reduce(tensor, group=group)
    batch.wait()
    same(out, [total.T, total])


def test_the_groups_own_short_forms(group):
    everyones = list(map(data, RANKS))
    group.broadcast(out := data(RANK), LAST).wait()
    same(out, everyones[LAST])
    same(group.allreduce(data(RANK)).get_future().wait(), [sum(everyones)])
    group.allreduce([out := data(RANK)], op=ReduceOp.MAX).wait()
    same(out, functools.reduce(torch.maximum, everyones))
    group.allgather(parts := [torch.zeros(3, 5) for _ in RANKS], data(RANK)).wait()
    same(parts, everyones)
    group.reduce_scatter(out, [data(RANK, peer) for peer in RANKS]).wait()
    same(out, sum(data(rank, RANK) for rank in RANKS))
    group.barrier().wait()
    assert sum(group.stats().values()) == 6


def test_messages(group):
    left, right = (RANK - 1) % SIZE, (RANK + 1) % SIZE
    large = functools.partial(data, columns=100_000)
    out = [torch.zeros(100_000, 3).T, torch.zeros(3, 5)]
    operations = [
        dist.P2POp(dist.isend, data(RANK, 1), right, group, 1),
        dist.P2POp(dist.isend, large(RANK), right, group, 2),
        dist.P2POp(dist.irecv, out[0], left, group, 2),
        dist.P2POp(dist.irecv, out[1], left, group, 1),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    same(out, [large(left), data(left, 1)])
    dist.isend(large(RANK, 2), right, group)  # dropped, with its tensor
    assert dist.recv(out[0], group=group) == left
    same(out[0], large(left, 2))
    dist.barrier(group)


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="it takes an argument that is newer")
def test_subgroups_in_any_rank_order(world, carried):
    for members in ([LAST], [LAST, 0], list(RANKS[1:])):
        group = dist.new_group(members, sort_ranks=False)
        if RANK in members:
            dist.all_gather_single(out := torch.zeros(3 * len(members), 5), data(RANK), group)
            same(out, torch.cat([data(rank) for rank in members]))
            carried(group, 1)
            dist.destroy_process_group(group)
    gloo = dist.new_group(backend="gloo")
    dist.all_reduce(out := data(RANK), group=gloo)
    same(out, sum(map(data, RANKS)))


def test_bad_input_is_named_and_leaves_the_group_usable(group):
    good, wide = data(RANK), torch.zeros(3 * SIZE, 5)
    for error, message, function, *arguments in [
        (TypeError, "broadcast: torch.sparse_coo tensors", dist.broadcast, good.to_sparse(), 0),
        (TypeError, "tensors on meta", dist.broadcast, good.to("meta"), 0),
        (TypeError, "RedOpType.* is not supported", dist.all_reduce, good, ReduceOp.RedOpType(9)),
        (TypeError, "AVG is not .* torch.bool", dist.all_reduce, good.bool(), ReduceOp.AVG),
        (TypeError, "SUM is not .*float8_e5m2", dist.all_reduce, good.to(torch.float8_e5m2)),
        (TypeError, "all_reduce: .*BAND", dist.all_reduce, good, ReduceOp.BAND),
        (
            TypeError,
            "PREMUL_SUM .*int32",
            dist.all_reduce,
            good.int(),
            dist._make_nccl_premul_sum(0.5),
        ),
        (TypeError, "float32 and torch.int32", dist.all_gather_single, wide, good.int()),
        (ValueError, "15 elements, but needs 15 for", dist.all_gather_single, good, good),
        (ValueError, "list has 1 items", dist.all_gather, [good], good),
        (ValueError, "do not split", dist.all_to_all_single, wide, wide, [1] * SIZE, [3] * SIZE),
        (ValueError, "expanded", dist.all_reduce, good[:1].expand(2, 5)),
        (ValueError, "tag is -1", functools.partial(dist.irecv, tag=-1), good),
    ]:
        with pytest.raises(error, match=message):
            function(*arguments, group=group)
    dist.all_reduce(good, group=group)
    same(good, sum(map(data, RANKS)))
