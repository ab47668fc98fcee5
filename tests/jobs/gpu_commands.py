"""Runs a command on the simulated GPU, with one thing changed: SCENARIO COMMAND [ARGUMENT ...]."""

import ctypes
import sys

import numpy as np
from mpi4py import MPI

import sdmacoll
from sdmacoll._cli.gpu_bytes import GpuBytes
from sdmacoll._cli.launch import launch
from sdmacoll._cli.selftest import fixture, queues, runner

WORLD = MPI.COMM_WORLD


def without_cupy():
    sys.modules["cupy"] = None


def with_wrong_data():
    """One bit in the ring's longest transfer, and a collective that one rank sees none of."""

    def set_wrongly(self, data, real=GpuBytes.set):
        if len(self) == 8 * fixture.WORDS and WORLD.rank == 0:
            data[-1] ^= 1
        real(self, data)

    def allgatherv(self, send, recv, real=sdmacoll.Comm.Allgatherv, **options):
        before = recv[0].get()
        real(self, send, recv, **options)
        if self.rank == 1:
            recv[0].set(before)

    def launch_late(fixture, name, blocks, *words, real=queues._launch):
        if name == "sdmacoll_read_pattern":  # it finds what an earlier turn left
            GpuBytes(words[0], 8).set(np.zeros(1, np.uint64))
        return real(fixture, name, blocks, *words)

    GpuBytes.set, sdmacoll.Comm.Allgatherv, queues._launch = set_wrongly, allgatherv, launch_late


def with_a_hang_that_holds_the_gil():
    runner._GRACE_SECONDS = 0.1
    fixture.select_gpu = lambda rank: ctypes.PyDLL(None).sleep(600)


def with_rccl():
    """It has CuPy's signatures, and moves the bytes through MPI."""
    from cupy.cuda import nccl

    class Communicator:
        def __init__(self, ndev, commId, rank):
            assert (ndev, commId, rank) == (WORLD.size, b"token", WORLD.rank)

        def allGather(self, sendbuf, recvbuf, count, datatype, stream):
            blocks = WORLD.allgather(GpuBytes(sendbuf, count).get())
            GpuBytes(recvbuf, count * WORLD.size).set(np.concatenate(blocks))

        def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
            GpuBytes(recvbuff, count).set(WORLD.bcast(GpuBytes(sendbuff, count).get(), root))

        def send(self, sendbuf, count, datatype, peer, stream):
            WORLD.send(GpuBytes(sendbuf, count).get(), peer)

        def recv(self, recvbuf, count, datatype, peer, stream):
            GpuBytes(recvbuf, count).set(WORLD.recv(source=peer))

    nccl.available, nccl.NCCL_UINT8, nccl.NcclCommunicator = True, 1, Communicator
    nccl.get_version, nccl.get_unique_id = lambda: 22600, lambda: b"token"


scenario, command = sys.argv[1:3]
del sys.argv[1:3]
globals()[scenario]()
launch(command, "rounds" if command in ("allgather", "broadcast") else command)
