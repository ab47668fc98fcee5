"""The contenders on GPU arrays: plain mpi4py, and RCCL or NCCL through CuPy."""

import ctypes
import os
from itertools import repeat
from typing import Any

from mpi4py import MPI

from .._api.cupy_arrays import require_cupy
from .._gpu.context import this_gpu
from . import gpu_bytes
from .common import mpi_library
from .gpu_bytes import GpuBytes
from .workloads import Workload

_QUERIES = {"amd": ("rocm", "hip"), "nvidia": ("cuda",)}  # Open MPI says rocm, and MPICH hip


def mpi_is_gpu_aware() -> bool:
    """Trying is no way to find out: an MPI that is not crashes."""
    path = mpi_library()
    if path is None:
        return False
    if "CRAY MPICH" in MPI.Get_library_version():
        return os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    library = ctypes.CDLL(path)
    names = [f"MPIX_Query_{kind}_support" for kind in _QUERIES[this_gpu().runtime.vendor]]
    return any(getattr(library, name)() == 1 for name in names if hasattr(library, name))


class StagedByHand(Workload):
    """A host workload, with a copy from the GPU before each call and one back after it."""

    def __init__(self, host: Workload) -> None:
        super().__init__(host.comm, host.counts, gpu_bytes.ordinary, len(host.input))
        self._host, self.legs = host, host.legs
        if host.output is host.input:
            self.output = self.input

    def run(self, times: int) -> None:
        host = self._host
        for _ in repeat(None, times):
            self.input.get(host.input)
            host.run(1)
            if self.output is not self.input:
                self.output.set(host.output)

    def spoil(self) -> None:
        super().spoil()
        self._host.spoil()

    def refill(self) -> None:
        self._host.refill()
        self.input.set(self._host.input)

    def first_error(self) -> str | None:
        self.output.get(self._host.output)
        return self._host.first_error()

    def bus_share(self) -> float:
        return self._host.bus_share()

    def close(self) -> None:
        self._host.close()


class Vendor:
    """RCCL or NCCL under mpi4py's names. Like ours, each call ends when its data is there."""

    OPERATIONS = ("allgather", "broadcast", "p2p")

    def __init__(self, nccl: Any) -> None:
        cupy, world = require_cupy(), MPI.COMM_WORLD
        self.rank, self.size = world.rank, world.size
        cupy.cuda.Device(this_gpu().ordinal).use()
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._byte = nccl.NCCL_UINT8
        token = world.bcast(nccl.get_unique_id() if world.rank == 0 else None)
        self._nccl = nccl.NcclCommunicator(world.size, token, world.rank)

    def Allgather(self, send: GpuBytes, recv: GpuBytes) -> None:
        self._nccl.allGather(send.address, recv.address, len(send), self._byte, self._stream.ptr)
        self._stream.synchronize()

    def Bcast(self, data: GpuBytes, root: int) -> None:
        address = data.address
        self._nccl.broadcast(address, address, len(data), self._byte, root, self._stream.ptr)
        self._stream.synchronize()

    def Send(self, data: GpuBytes, peer: int) -> None:
        self._nccl.send(data.address, len(data), self._byte, peer, self._stream.ptr)
        self._stream.synchronize()

    def Recv(self, data: GpuBytes, peer: int) -> None:
        self._nccl.recv(data.address, len(data), self._byte, peer, self._stream.ptr)
        self._stream.synchronize()


def vendor_name() -> str:
    return "RCCL" if this_gpu().runtime.vendor == "amd" else "NCCL"


def find_vendor() -> tuple[Vendor | None, str]:
    """Collective: the library if every rank has it, and a sentence for the report."""
    world, reason = MPI.COMM_WORLD, None
    try:
        require_cupy()
        from cupy.cuda import nccl

        if not nccl.available:
            raise ImportError("cupy.cuda.nccl.available is false")
        version = nccl.get_version()
    except (ImportError, RuntimeError) as error:
        reason = f"CuPy on rank {world.rank} does not have it ({' '.join(str(error).split()):.200})"
    if len(set(world.allgather((MPI.Get_processor_name(), this_gpu().bus)))) < world.size:
        reason = reason or "it refuses ranks that share a GPU"
    if reason := next(filter(None, world.allgather(reason)), None):
        return None, f"not compared, as {reason}"
    return Vendor(nccl), f"version {version}, on {', '.join(Vendor.OPERATIONS)}"
