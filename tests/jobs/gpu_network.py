"""Jobs with GPU arrays across test hosts: `gpu_network.py NAME [ARGUMENT...]`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mpi4py import MPI

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import data, order
from support.arrays import gathered, place, same, values, xp, zeros
from support.gpu import captured, new_stream
from support.job import report
from support.paths import set_up_gpu

import sdmacoll
from sdmacoll._base.abort import abort

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
COUNT = 1_000_003


def bytes_received():
    WORLD.Barrier()
    count = int(Path("/sys/class/net/eth0/statistics/rx_bytes").read_text())
    WORLD.Barrier()
    return count


def crosses_once():
    """What enters this machine, in blocks. If each rank got its own copy, there would be more."""
    machines = order.machines_of(WORLD)
    on_node, count = machines.count(machines[RANK]), len(set(machines))

    def enters(blocks, call, *arguments):
        before = bytes_received()
        call(*arguments)
        entered = (bytes_received() - before) / (4 * COUNT)
        if call == comm.Allreduce:  # where a machine's share depends on its place in the tree
            entered = WORLD.allreduce(entered / on_node) / count
        assert blocks - 0.01 < entered < 1.25 * blocks + 0.4, (call, entered, blocks)

    inputs = [order.operands(COUNT, "f4", rank) for rank in range(SIZE)]
    with sdmacoll.Comm(WORLD, timeout=30) as comm:
        set_up_gpu(comm)
        for shared in (False, True):
            everyones, one = zeros(COUNT * SIZE, "i4", shared), zeros(COUNT, "i4", shared)
            one[:] = values(COUNT, RANK)
            enters(SIZE - on_node, comm.Allgather, one, everyones)
            enters(machines[RANK] != machines[-1], comm.Bcast, one, SIZE - 1)
            assert same(everyones, gathered(values, COUNT, SIZE))
            assert same(one, data.values(COUNT, SIZE - 1))
            total = zeros(COUNT, "f4", shared)
            enters(2 * (count - 1) / count, comm.Allreduce, place(inputs[RANK]), total)
            assert same(total, order.reduced("SUM", inputs, machines))
        halves = [order.operands(999, "f2", rank) for rank in range(SIZE)]
        comm.Allreduce(MPI.IN_PLACE, mean := place(halves[RANK]), sdmacoll.AVG)
        assert same(mean, order.reduced("AVG", halves, machines))
        assert comm.stats() == {"shm": 0, "sdma": 0, "ucx": 8, "mpi": 0}
        gets_are_replayed(comm)
    report("exact")


def gets_are_replayed(comm):
    peer, fetched, stream = SIZE - 1 - RANK, zeros(COUNT, "i4"), new_stream()
    with comm.window(COUNT, "i4", device="gpu") as win:
        graph = captured(stream, lambda: win.get(fetched, peer, stream=stream))
        for turn in range(2):
            win.local[:] = values(COUNT, RANK, turn)
            xp.cuda.Device().synchronize()
            comm.Barrier()
            graph.launch(stream)
            stream.synchronize()
            comm.Barrier()
            assert same(fetched, data.values(COUNT, peer, turn))


def loses_rank_1(how):
    """Each kind of waiting kernel ends, and the next call names the rank."""
    comm, buffer = sdmacoll.Comm(WORLD), values(COUNT, RANK)
    set_up_gpu(comm)
    windows = [comm.window(COUNT, "i4", device="gpu") for _ in range(3)]
    streams = [new_stream() for _ in range(4)]
    WORLD.Barrier()
    if RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL) if how == "kill" else signal.pause()
    if how == "cut":
        subprocess.run(["cut-link", "host2"], check=True)
    windows[0].wait_signal(1, 1, stream=streams[0])
    comm.Bcast(buffer, stream=streams[1])
    if how == "kill":  # or the transfers might yet succeed
        streams[0].synchronize()
    windows[1].put(buffer, 1, stream=streams[2])
    windows[1].quiet(stream=streams[2])
    windows[2].get(buffer, 1, stream=streams[3])
    xp.cuda.Device().synchronize()
    for call in (comm.Barrier, *(win.quiet for win in windows)):
        with pytest.raises(sdmacoll.PeerLostError, match=r"rank 1 \(pid \d+ on host2\)"):
            call()
    report("all four ended")
    abort(3)


globals()[sys.argv[1]](*sys.argv[2:])
