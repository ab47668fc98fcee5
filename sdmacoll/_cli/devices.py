"""Where a command's arrays live, and who competes with us there."""

from argparse import ArgumentParser, Namespace
from functools import partial

import numpy as np
from mpi4py import MPI

from .._api.arrays import empty
from .._api.comm import Comm
from .._core.gpu.collective import GpuCollectives
from .._core.gpu.context import GpuContext
from .._gpu.context import Gpu, this_gpu
from .._gpu.discovery import load
from .._gpu.errors import GpuError
from . import gpu_bytes, rivals
from .common import describe_run
from .operations import OPERATIONS
from .workloads import Allocator, Workload

LABELS = {
    "numpy": "NumPy arrays",
    "shared": "sdmacoll.empty",
    "gpu": "GPU arrays",
    "gpu_shared": "empty on GPU",
}


def define_device(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=["cpu", "gpu"],
        help="where the arrays are (default: gpu if every rank has a usable one)",
    )


def local_rank() -> int:
    """Collective."""
    machine = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    rank = machine.rank
    machine.Free()
    return rank


def select_gpu(rank_here: int) -> Gpu:
    runtime = load()
    runtime.set_device(rank_here % runtime.device_count())
    return this_gpu()


def describe_gpu(gpu: Gpu) -> str:
    return f"GPU {gpu.ordinal}, {gpu.runtime.architecture(gpu.ordinal)} at {gpu.bus}"


def describe_runtime(gpu: Gpu) -> str:
    name = "HIP" if gpu.runtime.vendor == "amd" else "CUDA"
    return f"{name} {'.'.join(map(str, gpu.runtime.version))}, {gpu.runtime.library}"


def why_no_gpu() -> str | None:
    """Collective: select each rank's GPU, and say why one of them cannot be used."""
    rank_here, reason = local_rank(), None
    try:
        _ = select_gpu(rank_here).kernels
    except (GpuError, MemoryError) as error:
        reason = f"rank {MPI.COMM_WORLD.rank}: {error}"
    return next(filter(None, MPI.COMM_WORLD.allgather(reason)), None)


def gpu_collectives_of(comm: Comm) -> GpuCollectives:
    """Collective: set the communicator up for GPU arrays, as its first call on them does."""
    comm.Bcast(gpu_bytes.ordinary(8))
    collectives = comm._connected().calls.gpu
    assert collectives
    return collectives


def gpu_context_of(comm: Comm) -> GpuContext:
    return gpu_collectives_of(comm).context


class Cpu:
    name = "cpu"
    plain = "numpy"  # the kind of array that mpi4py gets
    vendor: rivals.Vendor | None = None

    def __init__(self, why: str = "") -> None:
        self.arrays: dict[str, Allocator] = {"numpy": np.empty, "shared": empty}
        self._why = why

    def mpi(self, operation: str, nbytes: int) -> Workload:
        return OPERATIONS[operation](MPI.COMM_WORLD, nbytes, np.empty)

    def facts(self, comm: Comm) -> dict[str, str]:
        return {"device": f"cpu{self._why}"} | describe_run(comm)


class Gpus(Cpu):
    name = plain = "gpu"

    def __init__(self, with_vendor: bool) -> None:
        self.arrays = {"gpu": gpu_bytes.ordinary, "gpu_shared": gpu_bytes.shared}
        self._is_aware = all(MPI.COMM_WORLD.allgather(rivals.mpi_is_gpu_aware()))
        self._vendor_facts = {}
        if with_vendor:
            self.vendor, fact = rivals.find_vendor()
            self._vendor_facts = {rivals.vendor_name(): fact}

    def mpi(self, operation: str, nbytes: int) -> Workload:
        make = partial(OPERATIONS[operation], MPI.COMM_WORLD, nbytes)
        if self._is_aware and operation != "put_signal":
            return make(gpu_bytes.ordinary)
        return rivals.StagedByHand(make(np.empty))

    def facts(self, comm: Comm) -> dict[str, str]:
        """Collective."""
        gpus = MPI.COMM_WORLD.allgather(describe_gpu(this_gpu()))
        facts = {
            "device": f"gpu; {describe_runtime(this_gpu())}",
            "GPUs": "; ".join(f"rank {rank}: {gpu}" for rank, gpu in enumerate(gpus)),
        } | describe_run(comm)
        if comm._connected().serves_gpus:
            context = gpu_context_of(comm)
            facts["transport"] = f"sdma, {context.describe()}"
            if context.off_node_ranks:
                facts["transport"] += "; between machines, through pinned host memory"
            facts["copies"] = "the host drives p2p, with the runtime's copies"
        else:
            facts["transport"] += "; GPU arrays pass through a host copy, and windows are on hosts"
        facts["mpi4py"] = (
            "is given GPU arrays, but its put_signal is staged by hand through host memory"
            if self._is_aware
            else "is staged by hand through host memory, as this MPI does not say it is GPU-aware"
        )
        return facts | self._vendor_facts


def choose_device(options: Namespace, with_vendor: bool = False) -> Cpu:
    """Collective."""
    touches = getattr(options, "touch", False)
    if touches and options.device == "gpu":
        raise ValueError("--touch works on arrays with NumPy: leave it out, or use --device cpu")
    if touches or options.device == "cpu":
        return Cpu()
    reason = why_no_gpu()
    if reason and options.device == "gpu":
        raise ValueError(f"--device gpu needs a GPU on every rank, but on {reason}")
    return Cpu(", as not every rank has a usable GPU") if reason else Gpus(with_vendor)
