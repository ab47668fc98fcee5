"""A kernel that computes, sends and receives: mpirun -np 4 python fused_kernel.py"""

import cupy
import numpy as np
from mpi4py import MPI

import sdmacoll

SOURCE = r"""
#include <sdmacoll/device.h>

enum { kData, kFree };

// Launch one block: __syncthreads() is what tells its first thread that all have written.
SDMACOLL_KERNEL void step(sdmacoll::Window win, const int* inbox, int* outbox, int* total, int n,
                          int rank, int left, int right, int round) {
  __shared__ bool ok;
  for (int i = threadIdx.x; i < n; i += blockDim.x) outbox[i] = i * round + rank;
  __threadfence_system();  // in every thread that wrote: the copy engine may bypass its cache
  __syncthreads();

  if (threadIdx.x == 0) {
    ok = win.wait_signal(right, round - 1, kFree) &&  // it has read our previous block
         win.put_signal(outbox, n * sizeof(int), right, 0, kData) &&
         win.wait_signal(left, round, kData);
  }
  __syncthreads();
  if (!ok) return;  // the host raises the reason at its next call on the window

  for (int i = threadIdx.x; i < n; i += blockDim.x) total[i] += inbox[i];
  __syncthreads();
  if (threadIdx.x == 0 && win.signal(left, kFree)) win.quiet();  // outbox is free again
}
"""
N, ROUNDS = 4096, 5

cupy.cuda.Device(MPI.COMM_WORLD.rank % cupy.cuda.runtime.getDeviceCount()).use()
step = cupy.RawKernel(SOURCE, "step", options=("-std=c++17", f"-I{sdmacoll.get_include()}"))
step.compile()  # now, since loading a kernel can wait for others that are running

with (
    sdmacoll.Comm(MPI.COMM_WORLD, timeout=60) as comm,
    comm.window(N, "int32", device="gpu", signals=2) as win,
):
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    outbox, total = cupy.empty(N, "int32"), cupy.zeros(N, "int32")
    for turn in range(1, ROUNDS + 1):
        numbers = map(np.int32, (N, comm.rank, left, right, turn))
        step((1,), (64,), (win.device_handle(), win.local, outbox, total, *numbers))
    cupy.cuda.get_current_stream().synchronize()
    win.wait_signal(right, ROUNDS, signal=1)  # its last signal has landed, so we may leave

    expected = sum(np.arange(N) * turn + left for turn in range(1, ROUNDS + 1))
    assert np.array_equal(total.get(), expected)
    if comm.rank == 0:
        print(f"all {ROUNDS} rounds added up")
