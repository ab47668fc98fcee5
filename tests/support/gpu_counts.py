"""The table of counts in docs/gpu.md. Each function returns some rows, from simulated GPUs."""

import json

from simulated_gpu import real_cupy

from .assembly import float_sum_loop
from .launch import JOBS, mpirun, succeeded


def job(folder, name, hosts=None, **options):
    env = real_cupy.environment(folder, **options) | {"SUITE_DEVICE": "gpu"}
    env |= {"SDMACOLL_CACHE": str(folder / "kernels"), "SDMACOLL_NETWORK": "mpi"}
    ranks = sum(map(int, hosts.split("+"))) if hosts else 8
    arguments = ["-m", "mpi4py", JOBS / "gpu_counts.py", name]
    output = succeeded(mpirun(ranks, *arguments, env=env, hosts=hosts, deadline=400))
    return json.loads(output.splitlines()[-1])


def one_node(folder):
    found = job(folder, "one_node")
    short = "`Allgather` or `Allreduce` of up to 256 KiB"
    return {
        f"{short}: launches": found["short"]["kernel_launches"],
        f"{short}: runtime copies": found["short"]["runtime_copies"],
        "256 MiB `Allreduce`: SDMA packets": found["Allreduce"]["packets"],
        "256 MiB `Iallreduce`: SDMA packets": found["Iallreduce"]["packets"],
        "256 MiB `Iallreduce`: runtime copies": found["Iallreduce"]["runtime_copies"],
        "Buffers for 24 layers that allocate, gather and drop": found["buffers"],
    }


def engines(folder):
    """They start only once no doorbell has rung for a while, so each start is a round trip."""
    found = job(folder, "patient_engines", patient_engines=400)
    long, counts = "256 MiB `Allgather` into `empty` arrays", found["Allgather"]
    return {
        f"{long}: launches": counts["kernel_launches"],
        f"{long}: handshakes with each peer": counts["handshakes"],
        f"{long}: engines busy at once": counts["busy_engines"] // counts["round_trips"],
        "SDMA round trips in a row, for one exchange of 1 MiB": found["exchange"]["round_trips"],
    }


def instructions(_folder):
    return {"gfx942 instructions to sum 4 float32 elements of 8 ranks": len(float_sum_loop())}


def across_nodes(folder):
    peers = job(folder, "across_nodes", "8+8+8+8")["nodes"]["peers"]
    return {"Peers that a rank talks to in an `Allreduce` on 4 nodes of 8": peers}


def enqueueing(folder):
    """Kernels start late, so that the simulator does not compete for the cores."""
    seconds = job(folder, "enqueueing", latency_us=3000)["enqueue_seconds"]
    return {"CPU time to enqueue an `Allgather`, outside the runtime": f"{seconds * 1e6:.0f} µs"}
