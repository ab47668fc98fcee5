"""Messages, totals and displacements past 2**31 bytes: `huge.py PATH` on two ranks."""

import resource
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import sdmacoll

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.data import block
from support.paths import connect, only

HUGE = 2**31 + 8
PERIOD = 1_000_003


def pieces(array, rank, turn):
    pattern = block(PERIOD, rank, turn)
    for start in range(0, len(array), PERIOD):
        yield array[start : start + PERIOD], pattern[: len(array) - start]


def fill(array, rank, turn):
    for piece, pattern in pieces(array, rank, turn):
        piece[:] = pattern
    return array


def holds(array, rank, turn):
    return all(np.array_equal(*pair) for pair in pieces(array, rank, turn))


path, _, arrays = sys.argv[1].partition("+")
with connect(path) as comm:
    buffer = (sdmacoll.empty if arrays else np.empty)(HUGE + 100_000, np.uint8)
    comm.Bcast(fill(buffer, comm.rank, 0)[:HUGE], root=1)
    assert holds(buffer[:HUGE], 1, 0)

    halves = buffer[:HUGE].reshape(2, -1)
    comm.Allgather(fill(halves[comm.rank], comm.rank, 1), halves)
    assert all(holds(halves[rank], rank, 1) for rank in range(2))

    comm.Allgatherv(block(100_000, comm.rank, 2), [buffer, (100_000, [HUGE, 3])])
    assert holds(buffer[HUGE:], 0, 2)
    assert holds(buffer[3:100_003], 1, 2)

    counts = [HUGE - 5, 100_000]
    own = fill(buffer[counts[0] * comm.rank :][: counts[comm.rank]], comm.rank, 3)
    comm.Iallgatherv(own, [buffer, counts]).Wait()
    assert holds(buffer[: counts[0]], 0, 3)
    assert holds(buffer[counts[0] : sum(counts)], 1, 3)

    status = MPI.Status()
    if comm.rank == 0:
        comm.p2p.Send(fill(buffer[:HUGE], 0, 4), 1)
    else:
        comm.p2p.Recv(buffer, status=status)
        assert holds(buffer[:HUGE], 0, 4)
        assert status.Get_elements(MPI.BYTE) == HUGE

    # Both buffers hold that message, so it arrives shifted.
    comm.Gatherv(buffer[:HUGE] if comm.rank else MPI.IN_PLACE, [buffer, [7, HUGE]])
    assert comm.rank or holds(buffer[7:][:HUGE], 0, 4)

    comm.Allreduce(MPI.IN_PLACE, fill(buffer[:HUGE], comm.rank, 5))
    other = block(PERIOD, 1, 5)
    for piece, pattern in pieces(buffer[:HUGE], 0, 5):
        assert np.array_equal(piece, pattern + other[: len(piece)])

    outgoing = {"long": fill(buffer[:HUGE], 1, 6)} if comm.rank else None
    del buffer, halves, own, piece
    objects = comm.gather(outgoing)
    assert comm.rank or (len(objects[1]["long"]) == HUGE and holds(objects[1]["long"], 1, 6))

    assert comm.stats() == only(path, 8)
    # Mapped peers' pages count as ours; nothing else of this size may have been allocated.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    assert peak < HUGE * (2 if arrays else 1) + (400 << 20), peak
    print("exact")
