"""What errors and the log say of each rank."""

import logging
import os
import re
import socket
import time

import numpy as np
import pytest
from mpi4py import MPI
from support.arrays import host, same, sized, values, zeros
from support.paths import NETWORK_PATHS, PATHS, connect, counter_of, device_of, set_up_gpu

import sdmacoll

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.any_route]

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
FIRST = sized(1, 4)  # setting up the GPU takes numbers too


def name_of(rank):
    pid, machine = WORLD.bcast((os.getpid(), socket.gethostname()), rank)
    return f"rank {rank} (pid {pid} on {machine})"


def poll(ends):
    while not ends():
        time.sleep(0.01)


def test_a_mismatch_names_hosts_and_ends_all_collectives_but_not_free(path):
    names = name_of(0), name_of(1)
    with connect(path) as comm:
        set_up_gpu(comm)
        pair, data = comm.Split(RANK // 2), zeros(1 + (RANK == 1), "int32")
        set_up_gpu(pair)
        if RANK < 2:
            with pytest.raises(sdmacoll.MismatchError) as caught:
                pair.Allreduce(MPI.IN_PLACE, data)
            for text in (*names, f"call {FIRST}", "of 4 bytes", "of 8 bytes", "Every rank must"):
                assert text in str(caught.value)
            for call in (pair.Barrier, pair.Ibarrier, pair.Dup, lambda: pair.window(1)):
                with pytest.raises(sdmacoll.MismatchError, match="failed earlier"):
                    call()
        pair.Free()
        assert pair == MPI.COMM_NULL
        comm.Barrier()


@pytest.mark.host_memory
def test_a_timeout_quotes_the_call_that_a_peer_refused(path):
    refusals = {
        "ValueError: root is 99": lambda comm: comm.Bcast(np.ones(1), 99),
        "TypeError: sendbuf is of type str": lambda comm: comm.Iallgather("", np.ones(1)),
        "ValueError: Split got color -7": lambda comm: comm.Split(-7),
        "ValueError: ": lambda comm: comm.window(-1),
        None: lambda comm: comm.Bcast(np.ones(1), 99),  # and then goes on
    }
    comms, name = (
        [connect(path, timeout=2 if RANK == 0 else None) for _ in refusals],
        name_of(1),
    )
    for comm, call in zip(comms, refusals.values(), strict=True):
        if RANK == 1:
            with pytest.raises((ValueError, TypeError)):
                call(comm)
    comms[-1].Barrier()
    if RANK == 0:
        requests = [comm.Ibarrier() for comm in comms]  # so that they time out together
        for request, cause in zip(requests, refusals, strict=True):
            with pytest.raises(sdmacoll.TimeoutError) as caught:
                poll(request.Test)
            where = "has made no call on this communicator, and whose next call raised"
            text = f"{where} {cause}" if cause else "last entered call 1 (Barrier)"
            assert f"{name}, which {text}" in str(caught.value)
            assert cause or "raised" not in str(caught.value)
    poll(WORLD.Ibarrier().Test)
    for comm in comms:
        comm.Free()


@pytest.mark.host_memory
@pytest.mark.parametrize("path", [path for path in PATHS if path not in NETWORK_PATHS])
def test_a_wait_for_a_message_or_signal_names_the_collective_that_its_peer_is_in(path):
    with connect(path, timeout=1.5 if RANK == 0 else None) as comm, comm.window(1) as win:
        request = comm.Ibarrier() if RANK else None
        WORLD.Barrier()
        if RANK == 0:
            for call in (lambda: comm.p2p.Probe(1), lambda: win.wait_signal(1, 1, timeout=0)):
                with pytest.raises(sdmacoll.TimeoutError, match=r"1 last entered call 3 \(Barrier"):
                    call()
        (request if RANK else comm.Ibarrier()).Wait()


@pytest.mark.parametrize("is_on", [True, False])
def test_the_log(path, is_on, monkeypatch, caplog):
    monkeypatch.setenv("SDMACOLL_LOG", "debug" if is_on else "off")
    caplog.set_level(logging.DEBUG, "sdmacoll")
    right, left, data = (RANK + 1) % SIZE, (RANK - 1) % SIZE, values(3, RANK)
    with connect(path) as comm:
        set_up_gpu(comm)
        comm.Bcast(data, 1)
        comm.Iallreduce(MPI.IN_PLACE, data).Wait()
        assert same(data, SIZE * host(values(3, 1)))
        comm.p2p.Sendrecv(data, right, 7, zeros(5, "int32"), left)
        with comm.window(4, "int32", device=device_of(path)) as win:
            win.put_signal(data, right, offset=1)
            win.wait_signal(left, 1)
        comm.Barrier()
        comm.Allreduce(MPI.IN_PLACE, np.ones(1, np.longdouble))
    there, how = " on the GPU" * (path == "gpu"), r"route \w+ by \w+"
    expected = [
        f"a communicator of {SIZE} ranks, .* uses {counter_of('shm' if there else path)}: .",
        *[r"GPU \S+: .*(engine|host)"] * bool(there),
        rf"call {FIRST} \(Bcast of 12 bytes from root 1{there}\): {how}",
        rf"call {FIRST + 1} \(Allreduce \(SUM of int32\) of 12 bytes.*\): {how}",
        f"sent 12 bytes to rank {right} with tag 7: route",
        f"received 12 bytes from rank {left}",
        f"put_signal of 12 bytes at byte 4 of rank {right}",
        rf"call {FIRST + 4} \(Barrier\): {how}",
        "Allreduce: through MPI, which alone has its op or type",
    ]
    for pattern in expected:
        assert bool(re.search(f"rank {RANK}: {pattern}", caplog.text)) == is_on, pattern
    assert is_on or not caplog.records


def test_a_constructor_that_all_ranks_call_badly_leaves_them_in_step(comm):
    with pytest.raises(TypeError):
        comm.Split_type("shared")
    comm.Dup().Free()
