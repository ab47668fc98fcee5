"""Counts what calls ask of simulated GPUs: `gpu_counts.py NAME` under mpirun prints JSON."""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

sys.path.insert(0, str(Path(__file__).parents[1]))
import simulated_gpu
from support import data
from support.arrays import empty, same, values, xp
from support.gpu import new_stream

import sdmacoll
from sdmacoll._gpu import hardware

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LONG = (256 << 20) // 4  # items
EDGE = 1000  # only so many items at the start of a long block hold data

hardware.PROOF_SECONDS = 60  # patient engines are slow to answer
comm = sdmacoll.Comm(WORLD, timeout=200)
comm.Bcast(empty(0))
collectives = comm._connected().calls.gpu
assert collectives.context.name == "hardware"


def counted(call):
    """The most on any rank."""
    xp.cuda.Device().synchronize()
    WORLD.Barrier()
    greeted, before = collectives.handshakes(), simulated_gpu.counters()
    call()
    xp.cuda.Device().synchronize()
    counts = {name: count - before[name] for name, count in simulated_gpu.counters().items()}
    greetings = np.subtract(collectives.handshakes(), greeted)
    counts |= {"handshakes": int(greetings.max()), "peers": int(np.count_nonzero(greetings))}
    ranks = WORLD.allgather(counts)
    return {name: max(counts[name] for counts in ranks) for name in counts}


def most(all_counts):
    return {name: max(counts[name] for counts in all_counts) for name in all_counts[0]}


def marked(count, turn=0):
    array = xp.zeros(count, "i4")
    array[:EDGE].set(data.values(EDGE, RANK, turn))
    return array


def total(count, turn=0):
    return sum(data.values(count, rank, turn) for rank in range(SIZE))


def short_calls():
    found, stream = [], new_stream()
    for count in (1, 1 << 10, 16 << 10, 64 << 10):
        own, whole, summed = values(count, RANK), empty(count * SIZE, "i4"), empty(count, "i4")
        found.append(counted(lambda: comm.Allgather(own, whole, stream=stream)))  # noqa: B023
        found.append(counted(lambda: comm.Allreduce(own, summed, stream=stream)))  # noqa: B023
        assert same(whole, data.gathered(data.values, count, SIZE))
        assert same(summed, total(count))
    return most(found)


def allgather(count):
    own, whole, stream = marked(count), empty((SIZE, count), "i4", shared=True), new_stream()
    comm.Allgather(own, whole)  # peers map the new array
    tries = [counted(lambda: comm.Allgather(own, whole, stream=stream)) for _ in range(3)]
    assert all(same(whole[rank, :EDGE], data.values(EDGE, rank)) for rank in range(SIZE))
    return min(tries, key=lambda counts: counts["round_trips"])  # a late rank adds some


def long_allreduce(call, turn):
    array = marked(LONG, turn)
    counts = counted(lambda: call(MPI.IN_PLACE, array))
    assert same(array[:EDGE], total(EDGE, turn))
    return counts


def buffers_of_layers():
    """No call can end before all are enqueued, as rank 0 begins last."""
    own, stream, places = values(1 << 18, RANK), new_stream(), set()
    if RANK == 0:
        WORLD.Barrier()
    with stream:
        for _ in range(24):
            layer = empty(len(own) * SIZE, "i4")
            comm.Allgather(own, layer, stream=stream)
            places.add(layer.data.ptr)
            del layer
    if RANK != 0:
        WORLD.Barrier()
    stream.synchronize()
    return WORLD.allreduce(len(places), MPI.MAX)


def one_node():
    return {
        "short": short_calls(),
        "Allreduce": long_allreduce(comm.Allreduce, 0),
        "Iallreduce": long_allreduce(lambda *buffers: comm.Iallreduce(*buffers).Wait(), 1),
        "buffers": buffers_of_layers(),
    }


def patient_engines():
    return {"exchange": allgather(1 << 18), "Allgather": allgather(LONG // SIZE)}


def across_nodes():
    found = []
    for count in (1, 1 << 20):
        array = values(count, RANK)
        found.append(counted(lambda: comm.Allreduce(MPI.IN_PLACE, array)))  # noqa: B023
        assert same(array, total(count))
    return {"nodes": most(found)}


def enqueueing():
    """Rank 0's CPU time outside the runtime. The other ranks sleep meanwhile."""
    own, whole, stream = values(1 << 10, RANK), empty(SIZE << 10, "i4"), new_stream()
    samples, calls = [], 50
    for _ in range(15):
        WORLD.Barrier()
        time.sleep(0.1 if RANK else 0.02)
        with stream:
            start, in_runtime = time.perf_counter(), simulated_gpu.counters()["runtime_nanoseconds"]
            for _ in range(calls):
                comm.Allgather(own, whole, stream=stream)
            in_runtime = simulated_gpu.counters()["runtime_nanoseconds"] - in_runtime
            samples.append((time.perf_counter() - start - in_runtime * 1e-9) / calls)
        stream.synchronize()
    assert same(whole, data.gathered(data.values, 1 << 10, SIZE))
    return {"enqueue_seconds": statistics.median(samples)}


result = globals()[sys.argv[1]]()
if RANK == 0:
    print(json.dumps(result))
