"""Runs the manual's blocks on two ranks, among the names that they assume: `manual.py cpu|gpu`."""

import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import sdmacoll

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.manual import blocks

KIND, WORLD, N = sys.argv[1], MPI.COMM_WORLD, 1024
RANK, OTHER = WORLD.rank, 1 - WORLD.rank
ROWS = np.arange(2 * N, dtype="float32").reshape(2, N)


def assumed(comm):
    names = {"np": np, "MPI": MPI, "sdmacoll": sdmacoll, "comm": comm, "n": N}
    names |= {name: ROWS[RANK].copy() for name in ("x", "a", "b", "shard", "gradient")}
    names |= {"whole": np.zeros_like(ROWS), "status": MPI.Status(), "compute": lambda: None}
    names |= {"block": ROWS[RANK].astype("int64"), "left": OTHER, "right": OTHER}
    names |= {"used": (used := []), "use": lambda array: used.append(array.copy())}
    names |= {"tasks": range(9), "done": (done := []), "run": done.append}
    if KIND == "gpu":
        import cupy

        cupy.cuda.Device(RANK).use()
        names |= {"cupy": cupy, "x": cupy.asarray(ROWS[RANK])}
        names |= {"s": cupy.cuda.Stream()}
    return names


def check(code, names):
    if KIND == "gpu":
        names["s"].synchronize()
    results = {"out": ROWS, "whole": ROWS, "gradient": ROWS.mean(0)}
    for name in results.keys() & code.co_names:
        got = names[name].get() if KIND == "gpu" else names[name]
        assert np.array_equal(got, results[name]), name
    if "Recv" in code.co_names:
        assert np.array_equal(names["b"], ROWS[0])
    if "wait_signal" in code.co_names and "use" in code.co_names:
        assert np.array_equal(names["used"], [ROWS[OTHER]])
    if "tasks" in code.co_names:
        assert sorted(WORLD.allreduce(names["done"])) == list(names["tasks"])
    assert names["comm"].stats()["mpi"] == 0


for code in blocks(KIND):
    with sdmacoll.Comm(WORLD, timeout=30) as comm:
        names = assumed(comm)
        exec(code, names)
        check(code, names)
print("ran")
