"""What is the GPU's own in reductions and personalized calls: the reduction kernel, rounds and
graphs."""

import itertools

import numpy as np
import pytest
from mpi4py import MPI
from support import data, order, reductions
from support.arrays import Bfloat16Tensor, Guarded, host, place, same, values, zeros
from support.gpu import both_routes, captured, new_stream, ready_comm
from support.paths import only, takes_route

import sdmacoll

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.gpu]
comm = pytest.fixture(ready_comm, name="comm")

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
MACHINES = order.machines_of(MPI.COMM_WORLD)
COUNT = 9000 * SIZE  # several rounds of staging, and enough for ranks to share the reducing


def test_the_kernel_has_the_cpus_bits_for_every_op_and_type(comm):
    calls = 0
    for op, dtype in itertools.product(reductions.OPS, reductions.DTYPES):
        if not reductions.is_defined(op, dtype):
            continue
        calls += 1
        rows = reductions.operands(dtype, SIZE, 131, calls)
        unit = 2 if dtype.kind == "V" else 1
        send, recv = (Guarded(rows[0].nbytes, shift=calls % step * unit) for step in (2, 3))
        send.bytes[:] = place(rows[RANK].view("u1"))
        comm.Allreduce(typed(send.bytes, dtype), typed(recv.bytes, dtype), order.OPS[op][0])
        assert recv.holds(order.reduced(op, rows, MACHINES).view("u1")), (op, dtype)
    assert comm.stats() == only("gpu", 1 + calls)


def typed(data, dtype):
    if dtype.kind == "V":
        return Bfloat16Tensor(data.view("u2"))
    return [data, MPI.Datatype.fromcode(dtype.char)]


def total(turn):
    inputs = [order.operands(COUNT, "f4", rank, turn) for rank in range(SIZE)]
    return order.reduced("SUM", inputs, MACHINES)


@both_routes
@pytest.mark.parametrize("name", ["Allreduce", "Reduce"])
def test_long_reductions_reach_shared_buffers_directly(comm, name, shared):
    own, out = place(order.operands(COUNT, "f4", RANK)), zeros(COUNT, "f4", shared)
    receives = name == "Allreduce" or RANK == 0
    with takes_route(comm, "push" if shared and receives else "staged", is_long=True):
        getattr(comm, name)(own, out)
    assert same(out, total(0) * receives)


def lopsided(sender, receiver):
    """One pair needs several rounds, and the last of three or more ranks has nothing at all."""
    if SIZE > 2 and SIZE - 1 in (sender, receiver):
        return 0
    return 20_000 if (sender, receiver) == (0, 1) else 3 + sender


@both_routes
def test_a_training_step_is_replayed_with_new_data(comm, shared):
    sent = [lopsided(RANK, peer) for peer in range(SIZE)]
    received = [lopsided(peer, RANK) for peer in range(SIZE)]
    tokens, routed = zeros(sum(sent), "i4"), zeros(sum(received), "i4", shared)
    gradient, shard = zeros(COUNT, "f4", shared), zeros(COUNT // SIZE, "f4")
    whole, stream = zeros(COUNT, "f4", shared), new_stream()

    def step():
        comm.Alltoallv([tokens, sent], [routed, received], stream=stream)
        comm.Reduce_scatter_block(gradient, shard, stream=stream)
        comm.Allreduce(MPI.IN_PLACE, gradient, sdmacoll.AVG, stream=stream)
        comm.Gather(shard, whole, root=1, stream=stream)

    graph = captured(stream, step)
    for turn in range(2):
        with stream:
            tokens[:] = values(len(tokens), RANK, turn)
            gradient[:] = place(order.operands(COUNT, "f4", RANK, turn))
            graph.launch(stream)
        stream.synchronize()
        blocks = []
        for peer in range(SIZE):
            counts = [lopsided(peer, other) for other in range(SIZE)]
            blocks.append(
                data.values(sum(counts), peer, turn)[sum(counts[:RANK]) :][: counts[RANK]]
            )
        assert same(routed, np.concatenate(blocks))
        assert same(gradient, total(turn) / np.float32(SIZE))
        assert same(whole, total(turn) * (RANK == 1))


@pytest.mark.parametrize(
    ("name", "words"),
    [("Alltoallv", "rank 0 sends 8 bytes to rank 1, which expects 4"), ("Allreduce", "MAX of")],
)
def test_kernels_find_that_ranks_replay_different_graphs(comm, name, words):
    send, recv, stream = values(2 * SIZE, RANK), zeros(2 * SIZE, "i4"), new_stream()

    def call(variant):
        if name == "Allreduce":
            comm.Allreduce(send, recv, [MPI.SUM, MPI.MAX][variant], stream=stream)
        else:
            count = [[2, 1][variant] if {RANK, peer} == {0, 1} else 1 for peer in range(SIZE)]
            sent, received = (count, [1] * SIZE) if RANK == 0 else ([1] * SIZE, count)
            comm.Alltoallv([send, sent], [recv, received], stream=stream)

    graphs = [captured(stream, lambda variant=variant: call(variant)) for variant in (0, 1)]
    comm.Barrier()
    graphs[RANK == 1].launch(stream)
    stream.synchronize()
    with pytest.raises(sdmacoll.MismatchError, match=words):
        comm.Barrier()


def test_a_host_sendbuf_joins_a_call_that_receives_on_the_gpu(comm):
    out = zeros(5, "i4")
    comm.Allreduce(host(values(5, RANK)), out, MPI.MAX)
    assert same(out, np.max([data.values(5, rank) for rank in range(SIZE)], axis=0))
    assert comm.stats() == only("gpu", 2)
