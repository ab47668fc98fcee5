"""Makes process groups from MPI's ranks."""

import os
import socket
import sys
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from mpi4py import MPI
from torch.distributed.constants import default_pg_timeout

from .._api.rendezvous import check_launcher, duplicate, meet, rendezvous
from .._base.blocking import call_blocking
from .._base.errors import Error
from .._core.runtime.wait import wait_request
from ._group import DEVICES, NAME, Group


def init_process_group(backend: str = NAME, *, timeout: timedelta | None = None) -> None:
    """Start torch.distributed on the ranks of MPI.COMM_WORLD, with no address or port to set.

    `backend` may also name one of torch's own, such as "gloo" or "nccl".
    """
    if timeout is not None and not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
        raise ValueError(f"timeout must be a datetime.timedelta above 0, not {timeout!r}")
    if dist.is_initialized():
        raise ValueError("torch.distributed is running already; destroy_process_group() ends it")
    check_launcher()
    world = MPI.COMM_WORLD
    if world.size == 1 and "TORCHELASTIC_RUN_ID" in os.environ:
        _check_place(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    store = _open_store(timeout or default_pg_timeout)
    dist.init_process_group(
        backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout
    )


def make_group(ranks: Sequence[int], timeout: timedelta) -> Group:
    """Only its members call this. `ranks` are those of torch's default group."""
    world, seconds = MPI.COMM_WORLD, timeout.total_seconds()
    if dist.is_initialized():
        _check_place(dist.get_rank(), dist.get_world_size())
    what = f"making a process group on rank {world.rank} is waiting for its other ranks"
    wait = partial(wait_request, what=what, timeout=seconds)
    if list(ranks) == list(range(world.size)):
        meet(world, seconds, wait)
        return Group(duplicate(world, wait), timeout)
    if isinstance(default := dist.group.WORLD, Group):
        _call_roll(default.handle, ranks, seconds)  # since a Create_group cannot be withdrawn
    return Group(call_blocking(world, partial(_create_group, world, ranks), wait), timeout)


def _create_group(world: MPI.Intracomm, ranks: Sequence[int]) -> MPI.Intracomm:
    everyone = world.Get_group()
    members = everyone.Incl(ranks)
    try:
        return world.Create_group(members)
    finally:
        members.Free()
        everyone.Free()


def _call_roll(world: MPI.Intracomm, ranks: Sequence[int], seconds: float) -> None:
    """All report to the first, which answers once all have."""
    is_first = world.rank == ranks[0]
    turns = (world.Irecv, world.Isend) if is_first else (world.Isend, world.Irecv)
    for start in turns:
        for peer in ranks[1:] if is_first else ranks[:1]:
            what = f"new_group on rank {world.rank} is waiting for rank {peer}"
            wait_request(start(bytearray(), peer), what, seconds)


def _check_place(rank: int, size: int) -> None:
    world = MPI.COMM_WORLD
    if (rank, size) != (world.rank, world.size):
        raise Error(
            f"this process is rank {rank} of {size} to torch, but rank {world.rank} of "
            f"{world.size} to MPI. sdmacoll needs an MPI launcher in place of torchrun: run "
            f"`mpirun -np {size} python {os.path.basename(sys.argv[0])}`, and call "
            "sdmacoll.torch.init_process_group()."
        )


def _open_store(timeout: timedelta) -> dist.Store:
    """Groups of other backends meet through it. On one machine it listens on loopback only."""
    with rendezvous(MPI.COMM_WORLD, timeout.total_seconds()) as boot:
        hosts = boot.share(socket.gethostname())
        is_local = len(set(hosts)) == 1
        host, store = "127.0.0.1" if is_local else hosts[0], None
        if boot.rank == 0:
            listener = socket.create_server((host if is_local else "", 0), backlog=socket.SOMAXCONN)
            port = listener.getsockname()[1]
            store = dist.TCPStore(
                host, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
            )
        port = boot.share(store and store.port)[0]
        store = store or dist.TCPStore(host, port, timeout=timeout)
        boot.share(None)  # the store ends with rank 0, which must not leave before all have joined
    return store


def _create(options: Any, backend_options: object) -> Group:
    if not options.global_ranks_in_group:
        _check_place(options.group_rank, options.group_size)
    return make_group(options.global_ranks_in_group or range(options.group_size), options.timeout)


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=DEVICES)
