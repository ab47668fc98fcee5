"""A job of three ranks that goes up to what the system and MPI allow, and then past it."""

import contextlib
import gc
import os
import resource
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from mpi4py import MPI

import sdmacoll
from sdmacoll._memory import handover, segment

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.data import block

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
AHEAD, BEHIND = (RANK + 1) % SIZE, (RANK - 1) % SIZE


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def a_process_holds_one_descriptor_for_each_peer():
    before, pair = descriptors(), WORLD.Split(RANK // 2)
    kept, received = [sdmacoll.Comm(pair)], []
    real = handover._Mailbox.close
    with (
        patch.object(handover, "_MOST_IN_FLIGHT", 1),
        patch.object(handover._Mailbox, "close", lambda m: (received.append([*m.gifts]), real(m))),
    ):
        kept += [sdmacoll.Comm(WORLD) for _ in range(3)]
    assert sorted(received[0]) == ([0, 1, 2] if RANK == 2 else [RANK, 2])  # no heap comes twice
    assert descriptors() == before + SIZE
    return kept[-1]


def running_out_of_descriptors(comm, rank, spare):
    """At each of the steps that take one."""
    limits, filling = resource.getrlimit(resource.RLIMIT_NOFILE), []
    if rank == RANK:
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
        with contextlib.suppress(OSError):
            while True:
                filling.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(spare):
            os.close(filling.pop())
    windows = [comm.window(1) for _ in range(spare - 2)]  # making one takes three for a moment
    with pytest.raises(sdmacoll.Error, match=f"rank {rank} .* all 200 file descr.*`ulimit -n`"):
        comm.window(1)
    for descriptor in filling:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    del windows
    gc.collect()


def running_out_of_mpi_contexts():
    taken = []
    with contextlib.suppress(MPI.Exception):
        while True:
            taken.append(MPI.COMM_SELF.Dup())
    for _ in range(2):
        with pytest.raises(sdmacoll.Error, match=r"no communicators left .* call Free"):
            sdmacoll.Comm(WORLD, timeout=20)
        taken.pop().Free()
    for handle in taken:
        handle.Free()


def pairs_that_never_talk_take_no_memory():
    files, real = [], segment.Mapping
    with (
        patch.object(segment, "_MOST_RESERVED", 4096),
        patch.object(segment, "may_refuse_pages", lambda: False),
        patch.object(segment, "Mapping", lambda *given: (files.append(given[0]), real(*given))[1]),
    ):
        comm = sdmacoll.Comm(WORLD, timeout=20)
    comm.Barrier()
    status = os.fstat(files[0].fileno())
    assert status.st_blocks * 512 < status.st_size // 10
    comm.Barrier()
    recv = np.empty(8000, np.uint8)
    for turn in range(40):  # all round each ring, of which one ends the file
        for peer in range(SIZE):
            comm.p2p.Sendrecv(block(8000, RANK + turn), peer, 0, recv, peer)
            assert np.array_equal(recv, block(8000, peer + turn))
    assert comm.stats()["shm"] == 2 + 2 * 40 * SIZE


def thousands_of_requests_may_be_pending(comm):
    """Far more than a channel's slots. All are unmatched when the receives begin, with the last."""
    count = 3000
    sent, received = np.arange(count) + RANK * count, np.zeros(count, int)
    requests = [comm.p2p.Isend(sent[tag : tag + 1], AHEAD, tag) for tag in range(count)]
    comm.p2p.Probe(BEHIND, count - 1)
    requests += [comm.p2p.Irecv(received[tag : tag + 1], BEHIND, tag) for tag in range(count)]
    for request in requests:
        request.Wait()
    assert np.array_equal(received, np.arange(count) + BEHIND * count)
    assert comm.stats()["mpi"] == 0


world = a_process_holds_one_descriptor_for_each_peer()
for rank, spare in [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 5)]:
    running_out_of_descriptors(world, rank, spare)
running_out_of_mpi_contexts()
pairs_that_never_talk_take_no_memory()
thousands_of_requests_may_be_pending(world)
os.write(1, f"rank {RANK}: done\n".encode())
