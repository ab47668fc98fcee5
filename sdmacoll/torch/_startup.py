"""Makes process groups, on MPI's ranks if torch's are those, and otherwise through its store."""

import multiprocessing
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from mpi4py import MPI
from torch.distributed.constants import default_pg_timeout

from .._api.comm import Comm
from .._api.rendezvous import check_launcher, duplicate, meet, rendezvous
from .._base.blocking import call_blocking
from .._base.bootstrap import Bootstrap
from .._base.errors import Error
from .._core.runtime.wait import wait_request
from ._device_map import MappedGroup
from ._entry import NAME
from ._group import Group
from ._losses import find_loss
from ._store_bootstrap import StoreComm
from ._window_store import WindowStore

_latest_store: list[dist.Store] = []  # torch holds only the C++ half of a store written in Python


def start_default_group(backend: str, timeout: timedelta | None) -> None:
    world = MPI.COMM_WORLD
    if _has_other_launcher(world):
        dist.init_process_group(backend, timeout=timeout)
        return
    check_launcher()
    limit = timeout or default_pg_timeout
    with rendezvous(world, limit.total_seconds()) as boot:
        here = next(ranks for ranks in boot.machines() if world.rank in ranks)
        is_ours = {entry.rpartition(":")[2] for entry in backend.split(",")} == {NAME}
        store = None if is_ours else _open_tcp_store(boot, limit)
    if store is None:
        store = WindowStore(_own_comm(range(world.size), limit), limit)
        _latest_store[:] = [store]
    places = world.rank, world.size, here.index(world.rank), len(here)
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
    os.environ.update(zip(names, map(str, places), strict=True))
    dist.init_process_group(
        backend, store=store, rank=world.rank, world_size=world.size, timeout=timeout
    )


def _has_other_launcher(world: MPI.Intracomm) -> bool:
    """It raises if there are signs of peers that neither MPI nor torch's variables lead to."""
    size, rank = (int(os.environ.get(name) or 0) for name in ("WORLD_SIZE", "RANK"))
    if world.size == 1 and not size and (rank or multiprocessing.parent_process()):
        raise Error(
            "this process was spawned or has a RANK, but no WORLD_SIZE says how many there are. "
            'Set both, or call dist.init_process_group("sdmacoll", rank=, world_size=). To run '
            "alone, set WORLD_SIZE=1."
        )
    if size <= world.size:
        return False
    absent = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.getenv(name)]
    if absent or world.size > 1:
        lacking = f", and it lacks {' and '.join(absent)}" * (world.size == 1)
        raise Error(
            f"WORLD_SIZE is {size}, but this process's MPI.COMM_WORLD has {world.size}{lacking}, "
            "so it has no way to find the others. Start the job with torchrun or "
            f"`mpirun -np {size}`, or unset WORLD_SIZE."
        )
    return True


def create_group(options: Any, other_backends: dict[str, str]) -> Group:
    """For torch. `other_backends` are by the type of device that they serve."""
    ranks = options.global_ranks_in_group or range(options.group_size)
    comm = _connect(options.store, options.group_rank, ranks, options.timeout)
    if other_backends:
        return MappedGroup(comm, options.store, options.timeout, other_backends)
    return Group(comm)


def twin_of(group: dist.ProcessGroup, timeout: timedelta) -> Group:
    """Ours, on the ranks of a group of another backend. They all call this."""
    store = dist.PrefixStore(NAME, dist.distributed_c10d._get_process_group_store(group))
    return Group(_connect(store, group.rank(), dist.get_process_group_ranks(group), timeout))


def _connect(store: dist.Store, rank: int, ranks: Sequence[int], timeout: timedelta) -> Comm:
    """`ranks` are those of torch's default group, and this one is `ranks[rank]`."""
    world, size = MPI.COMM_WORLD, dist.get_world_size() if dist.is_initialized() else len(ranks)
    if world.size != size:
        return StoreComm.set_up(store, rank, ranks, timeout.total_seconds())
    if ranks[rank] != world.rank:
        raise Error(
            f"this process is rank {ranks[rank]} of {size} to torch, but rank {world.rank} to MPI. "
            "Give torch MPI's ranks, as sdmacoll.torch.init_process_group() does."
        )
    return _own_comm(ranks, timeout)


def _own_comm(ranks: Sequence[int], timeout: timedelta) -> Comm:
    """Only its members call this."""
    world, seconds = MPI.COMM_WORLD, timeout.total_seconds()
    doing = f"making a process group on rank {world.rank}"
    loss = partial(find_loss, ranks, doing)
    what = f"{doing} is waiting for its other ranks"
    wait = partial(wait_request, what=what, timeout=seconds, find_loss=loss)
    if list(ranks) == list(range(world.size)):
        meet(world, seconds, wait)
        handle = duplicate(world, wait)
    else:
        if isinstance(default := dist.group.WORLD, Group):
            _call_roll(default.comm, ranks, seconds)  # since a Create_group cannot be withdrawn
        handle = call_blocking(world, partial(_create_group, world, ranks), wait)
    comm = Comm(handle, timeout=seconds)
    comm._owns_handle = True
    return comm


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
            doing = f"new_group on rank {world.rank}"
            what, loss = f"{doing} is waiting for rank {peer}", partial(find_loss, ranks, doing)
            wait_request(start(bytearray(), peer), what, seconds, loss)


def _open_tcp_store(boot: Bootstrap, timeout: timedelta) -> dist.Store:
    """For torch's own backends, whose threads use it until the process ends. On one machine it
    listens on loopback only."""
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
