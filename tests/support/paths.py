"""The configurations that the multi-rank suite runs over, and checks of the path taken."""

import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import simulated_gpu
from mpi4py import MPI

import sdmacoll
from sdmacoll._base.mpi_bootstrap import MpiBootstrap
from sdmacoll._core.schedule import schedule
from sdmacoll._core.shm import groups
from sdmacoll._transport.net import ucx
from sdmacoll._transport.sdma.transport import packets_executed
from sdmacoll._ucx.library import NoUcxError

from .arrays import ON_GPU, empty, xp

# "staged" is shm without process_vm_readv. "ucx" and "mpi" use that network between all ranks.
# "hosts" is `auto`, in a job that spans machines, whose network is SDMACOLL_NETWORK.
# "gpu" keeps GPU arrays there, and "gpu-hosts" is that path in a job that spans machines.
PATHS = os.environ.get("SUITE_PATHS", "gpu" if ON_GPU else "shm staged sdma mpi").split()
GPUS_ARE_OFF_NODE = PATHS == ["gpu-hosts"]
PATHS = ["gpu"] if GPUS_ARE_OFF_NODE else PATHS
NETWORK = os.environ.get("SDMACOLL_NETWORK", "ucx")
NETWORK_PATHS = ("ucx", "mpi", "hosts", *["gpu"] * GPUS_ARE_OFF_NODE)
ON_TREE = "SUITE_TREE" in os.environ  # all communicators then are
ENGINE = os.environ.get("SUITE_ENGINE")  # what a simulated job must end up with


@contextmanager
def over_mpi():
    """Each rank of a communicator that is made inside counts as a machine."""
    with (
        mock.patch.object(MpiBootstrap, "machines", lambda boot: [[r] for r in range(boot.size)]),
        mock.patch.dict(os.environ, SDMACOLL_NETWORK="mpi"),
    ):
        yield


def on_a_tree(most_read_flat=0):
    """Communicators that are made inside take a large machine's plans, with two L3 caches."""

    def injected(function):
        return lambda places: function([(0, 0, rank % 2) for rank in range(len(places))])

    return mock.patch.multiple(
        groups,
        paths_to_root=injected(groups.paths_to_root),
        positions=injected(groups.positions),
        FEWEST_RANKS=2,
        MOST_READ_FLAT=most_read_flat,
    )


if ON_TREE:
    on_a_tree().start()
if group_size := int(os.environ.get("SUITE_GROUP", "0")):
    schedule.SMALLEST_GROUP = group_size
    assert schedule.group_size_for(2 * group_size) == group_size


def barriers_on_tree(comm):
    executor = comm._connected().queues.collectives
    return executor.barriers_on_tree() if comm._connected().path == "shm" else 0


def without_ucx():
    return mock.patch.object(ucx, "network", side_effect=NoUcxError("UCX was not found"))


@contextmanager
def configured(path):
    """Communicators made inside take `path`, given the transport that this yields."""
    with (
        mock.patch.dict(os.environ, SDMACOLL_CMA="0" if path == "staged" else "1"),
        over_mpi() if path == "mpi" else nullcontext(),
    ):
        yield {"staged": "shm", "mpi": "auto", "gpu": "auto", "hosts": "auto"}.get(path, path)


def connect(path, timeout=None):
    with configured(path) as transport:
        return sdmacoll.Comm(MPI.COMM_WORLD, timeout=timeout, transport=transport)


def counter_of(path):
    if GPUS_ARE_OFF_NODE and path != "mpi":
        return NETWORK
    return {"staged": "shm", "gpu": "sdma", "hosts": NETWORK}.get(path, path)


def only(path, calls, barriers=0):
    """The stats after so many calls. A barrier has no array, so it never goes to the GPU."""
    counts = {"shm": 0, "sdma": 0, "ucx": 0, "mpi": 0} | {counter_of(path): calls}
    counts[counter_of("shm" if path == "gpu" else path)] += barriers
    return counts


def is_off_node(comm, first, second):
    """Whether a network carries the messages between those ranks."""
    return not any({first, second} <= set(ranks) for ranks in comm._connected().machines)


def device_of(path):
    """Where its windows are."""
    return "gpu" if path == "gpu" else "cpu"


def engine_of(comm):
    return comm._connected().calls.gpu.context.name


def set_up_gpu(comm):
    """The first collective on the GPU blocks, even if it is a nonblocking one."""
    if ON_GPU:
        comm.Bcast(empty(0))


def effective(path, comm):
    """Where the kernel denies process_vm_readv, "shm" behaves as "staged"."""
    return "staged" if path == "shm" and "staging" in comm._connected().describe() else path


@contextmanager
def takes_route(comm, route, sends=False, is_long=False):
    """The block makes one call. `sends` is whether peers get our bytes."""
    calls = comm._connected().calls
    before, packets = calls.routes(), packets_executed()["atomic"]
    by_gpu, was_set_up = calls.by_gpu, calls.gpu is not None
    if ENGINE:  # launches count as they run, and the test's own must not
        xp.cuda.Device().synchronize()
    counted = simulated_gpu.counters() if ENGINE else {}
    barriers = barriers_on_tree(comm)
    yield
    taken = [name for name, count in calls.routes().items() if count != before[name]]
    if calls.by_gpu > by_gpu:  # short messages go through slots, whatever the buffers
        assert taken == [route] or (taken == ["eager"] and not is_long)
    elif barriers_on_tree(comm) > barriers:  # test_tree.py has its routes
        assert len(taken) == 1
    elif comm._connected().path in ("ucx", "mpi"):  # its messages go whole, or are pushed
        assert taken in (["eager"], ["push"])
    else:
        assert taken in ([[one] for one in route.split(" or ")])
    used_engine = packets_executed()["atomic"] > packets
    assert used_engine == (comm._connected().path == "sdma" and route != "eager")
    assert calls.by_gpu - by_gpu == (ON_GPU and comm._connected().serves_gpus)
    if counted and was_set_up and sends:
        grew = {name for name, count in simulated_gpu.counters().items() if count > counted[name]}
        assert engine_of(comm) == ENGINE
        assert "kernel_launches" in grew
        if not GPUS_ARE_OFF_NODE:
            assert ("packets" in grew) == (ENGINE == "hardware" and taken != ["eager"])
