"""A strict simulated node of eight MI300X, for processes started under `environment()`.

It stands in at the lowest boundary: libamdhip64, libhiprtc, /dev/kfd, sysfs and a small `cupy`.
Each rank gets a device process, which dies with it. Kernels (the real source, built for the host)
and SDMA engines run there, so the rank faults on device memory, and kernels on pageable memory. A
fault on the device prints its cause and aborts the rank, as ROCm does.

Modelled: asynchronous streams over shared hardware queues, a pool for each priority; null-stream
ordering; calls that wait for the whole device; stream capture, by the stricter of HIP's and CUDA's
rules; as options, two ways in which a waiting kernel holds up the runtime; garbage in new memory
(4 MiB at each end); IPC between processes; KFD's buffers and queues, with eight slots on each
engine for all processes; the doorbell erratum; and engines that refuse illegal packets and land
copies late.

It cannot show: speed; caches and weak memory order (writes to a peer's cached memory are only
counted, and not those made by kernels); waves that run in lockstep; whether a source compiles for
a GPU; or that the real driver accepts these requests beside HIP.

Narrower than the real thing: hipHostRegister takes only page-aligned parts of shared memfd
mappings, each of which costs the rank a descriptor; the CPU cannot map doorbells; a graph's
branches run one after another; kernels have no dynamic shared memory, and one that spins must call
back_off() for its other threads to run. Wider: a kernel reaches the memory of all its rank's GPUs,
and `cupy` captures streams, which CuPy 14.2 allows on HIP but documents as unsupported. That `cupy`
does no arithmetic and has only basic indexing; real_cupy.py puts the real one in its place.
"""

import ctypes
import os
import sys
import uuid

from .install import HERE, installed

OPTIONS = {
    "no_device": False,
    "arch": "gfx942",  # or "gfx950"
    "kfd_denied": False,  # opening /dev/kfd gives EACCES, though HIP works
    "kfd_minor": 17,  # the interface is 1.<this>
    "free_queues": 8,  # slots on each engine
    "doorbells": "erratum",  # or "dead", or "sound"
    "no_engine_mask": False,
    "no_ipc": False,  # hipIpcGetMemHandle fails
    "dead_engines": 0,  # a mask of those that are fused off: they give queues, and run nothing
    "deaf_to_peers": False,  # an engine's copies to another process's memory are lost
    "patient_engines": 0,  # engines start after so many milliseconds without a doorbell
    "one_copy_engine": False,  # the runtime's copies run in the order in which they were issued
    "lazy_loading": False,  # a kernel's first launch waits for the device, with the runtime locked
    "hardware_queues": 4,  # for each device and priority
    "latency_us": 0,  # delays each kernel and copy, to expose missing waits
}
COUNTERS = (
    "kernel_launches",
    "packets",
    "runtime_copies",
    "live_queues",
    "ipc_mappings",
    "live_allocations",
    "peer_bytes_into_cached",
    "round_trips",  # with `patient_engines`: how often they started, and
    "busy_engines",  # how many had packets, summed over those times
    "runtime_nanoseconds",  # that the main thread spent in the runtime
)


def variables(**options):
    """Only the options' variables, `SIMGPU_<NAME>`: what to add for a single rank."""
    if unknown := options.keys() - OPTIONS.keys():
        raise TypeError(f"unknown options {sorted(unknown)}; there are {list(OPTIONS)}")
    return {
        f"SIMGPU_{name.upper()}": str(int(value) if isinstance(value, bool) else value)
        for name, value in options.items()
    }


def environment(**options):
    """Variables that put a process on a new simulated node. Builds the simulator if need be."""
    home = installed()
    first = {
        "LD_PRELOAD": home / "lib" / "preload",
        "LD_LIBRARY_PATH": home / "lib",
        "PYTHONPATH": HERE / "site",
    }
    return {
        **{name: f"{path}:{os.environ.get(name, '')}".rstrip(":") for name, path in first.items()},
        "ROCM_PATH": str(home),
        "SIMGPU_HOME": str(home),
        "SIMGPU_PYTHON": sys.executable,
        "SIMGPU_NODE": uuid.uuid4().hex,
        **variables(**options),
    }


def is_active():
    return "SIMGPU_HOME" in os.environ


def counters():
    """This process's counts. A write into a peer's cached memory is counted by the writer."""
    values = (ctypes.c_int64 * len(COUNTERS))()
    ctypes.CDLL(f"{os.environ['SIMGPU_HOME']}/lib/libamdhip64.so").simgpu_counters(values)
    return dict(zip(COUNTERS, values, strict=True))
