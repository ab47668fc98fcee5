import ctypes
from contextlib import contextmanager
from pathlib import Path

import cupy
import numpy as np
from cupy.cuda.runtime import _call as call
from cupy.cuda.runtime import _get as get
from cupy.cuda.runtime import _status as status

__all__ = ["DEFAULT", "call", "get", "held", "kernel", "over", "pinned", "status"]

DEFAULT = 4  # hipMemcpyDefault
INCLUDE = Path(__file__).parents[3] / "csrc" / "include"
SOURCE = """
#include <sdmacoll/ring.h>
using namespace sdmacoll;

SDMACOLL_KERNEL void hold(const u64* gate) {
  while (!load_system(gate)) back_off();
}
SDMACOLL_KERNEL void store(u64* word, u64 value) { *word = value; }

SDMACOLL_KERNEL void send(Queue queue, u64 target, u64 source, u64 bytes, u64* words, u64 polls) {
  const Patience patience{words + 2, polls};
  words[1] = put_signal(queue, target, source, bytes, words, patience) && quiet(queue, patience);
}

struct Line { char tag; double slope; int shift; };
extern "C" __global__ void reverse(char pad, Line line, double* out) {
  __shared__ double tile[8];
  tile[threadIdx.x] = line.slope * (blockIdx.x * blockDim.x + threadIdx.x) + line.shift + pad;
  __syncthreads();
  out[blockIdx.x * blockDim.x + threadIdx.x] = tile[7 - threadIdx.x];
}

// Every thread waits for all the others.
extern "C" __global__ void meet(u64* arrived) {
  atomicAdd(arrived, 1);
  while (load_system(arrived) < gridDim.x * blockDim.x) back_off();
}
"""


def kernel(name):
    return cupy.RawKernel(SOURCE, name, (f"-I{INCLUDE}",))


def over(address, count, dtype="uint64"):
    memory = cupy.cuda.UnownedMemory(address, count * np.dtype(dtype).itemsize, None)
    return cupy.ndarray(count, dtype, cupy.cuda.MemoryPointer(memory, 0))


def pinned():
    word = ctypes.c_uint64.from_address(get("hipHostMalloc", 8, 0))
    word.value = 0
    return word


@contextmanager
def held(stream):
    """A kernel spins on the stream until the block ends, or sets the word that this yields."""
    gate = pinned()
    kernel("hold")((1,), (1,), (ctypes.addressof(gate),), stream=stream)
    try:
        yield gate
    finally:
        gate.value = 1
    stream.synchronize()
