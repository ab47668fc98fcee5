"""Runs a seeded mix of calls with each rank as a thread of this process, and checks each result.

ThreadSanitizer sees one process, and knows memory by its address. Here the ranks share one mapping
of the segment and the heap, so it sees both sides of every header, credit and signal.
"""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from mpi4py import MPI

import sdmacoll
from sdmacoll._api import connection, queues
from sdmacoll._base.mpi_bootstrap import MpiBootstrap
from sdmacoll._memory.segment import create_segment

RANKS = 3
LENGTHS = [1, 40, 700, 9_000, 70_000]
DEADLINE = 120


class ThreadBootstrap(MpiBootstrap):
    def __init__(self, rank, table, barrier):
        super().__init__(MPI.COMM_SELF, MPI.Request.Wait)
        self.rank, self.size, self.table, self.barrier = rank, RANKS, table, barrier

    def share(self, value):
        self.table[self.rank] = value
        self.barrier.wait()
        values = list(self.table)
        self.barrier.wait()
        return values

    def machines(self):
        return [range(RANKS)]


def one_mapping(boot, *arguments):
    return boot.share(create_segment(boot, *arguments))[0]


def connect(boot, transport):
    comm = sdmacoll.Comm.__new__(sdmacoll.Comm, MPI.COMM_SELF)
    options = connection.Options(DEADLINE, transport)
    comm._connection = connection.Connection.set_up(boot, options, comm.p2p)
    comm._calls = comm._connection.calls
    return comm


def one_call(comm, rank, turn):
    choices = np.random.default_rng(turn)  # the same on every rank
    length, root = choices.choice(LENGTHS), turn % RANKS
    empty = sdmacoll.empty if choices.integers(2) else np.empty
    blocks = np.arange(RANKS * RANKS * length).reshape(RANKS, RANKS, length) * (turn + 1)
    send, recv = empty((RANKS, length), np.int64), empty((RANKS, length), np.int64)
    send[:], recv[:] = blocks[rank], -1
    name, arguments, expected = [
        ("Allgather", (send[0], recv), blocks[:, 0]),
        ("Alltoall", (send, recv), blocks[:, rank]),
        ("Allreduce", (send, recv), blocks.sum(0)),
        ("Bcast", (send if rank == root else recv, root), blocks[root] if rank != root else -1),
        ("messages", (), blocks[rank - 1]),
    ][turn % 5]
    manner = choices.integers(3)
    if name == "messages" and manner == 0:
        comm.p2p.Sendrecv(send, (rank + 1) % RANKS, turn, recv, (rank - 1) % RANKS, turn)
    elif manner == 0:
        getattr(comm, name)(*arguments)
    else:
        if name == "messages":
            requests = [comm.p2p.Irecv(recv), comm.p2p.Isend(send, (rank + 1) % RANKS, turn)]
        else:
            requests = [getattr(comm, f"I{name.lower()}")(*arguments)]
        if manner == 1:
            threading.Event().wait(0.003)  # leaves the work to the progress thread
        for request in requests:
            request.Wait()
    assert (recv == expected).all(), (name, turn, rank)
    # Through memcpy, which TSan intercepts: the call must have left no peer in these buffers.
    send[:] = recv[:] = blocks[0]


def run_rank(boot, transport, turns):
    comm = connect(boot, transport)
    try:
        for turn in range(turns):
            one_call(comm, boot.rank, turn)
        assert {path for path, calls in comm.stats().items() if calls} == {transport}
        return {route for route, calls in comm._calls.routes().items() if calls}
    finally:
        comm._connection.close("is done", True)


def main(turns):
    os.environ["SDMACOLL_CMA"] = "0"  # TSan cannot see the kernel's copies
    for transport in ("shm", "sdma"):
        meeting = [None] * RANKS, threading.Barrier(RANKS, timeout=DEADLINE)
        with (
            mock.patch.object(queues, "create_segment", one_mapping),
            ThreadPoolExecutor(RANKS) as pool,
        ):
            boots = [ThreadBootstrap(rank, *meeting) for rank in range(RANKS)]
            routes = pool.map(run_rank, boots, [transport] * RANKS, [turns] * RANKS)
            print(transport, *sorted(set.union(*routes)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 600)
