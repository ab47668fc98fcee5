// What a user might write for cupy.RawKernel.
#include <sdmacoll/device.h>

using u64 = unsigned long long;

SDMACOLL_KERNEL void gate(const sdmacoll::u64* word) {
  while (!sdmacoll::load_system(word)) sdmacoll::back_off();
}

SDMACOLL_KERNEL void fill(int* array, int value) { array[threadIdx.x] = value; }

// Sends base + index to the right, and doubles what comes from the left. Signal 1 is a credit.
SDMACOLL_KERNEL void relay(sdmacoll::Window win, int* scratch, const int* inbox, int* result,
                           int base, int left, int right, u64 round) {
  const unsigned index = threadIdx.x;
  scratch[index] = base + index;
  __threadfence_system();
  __syncthreads();
  if (index == 0 && win.wait_signal(right, round - 1, 1)) {
    win.put_signal(scratch, blockDim.x * sizeof(int), right, 0, 0);
  }
  __syncthreads();
  if (win.wait_signal(left, round, 0)) result[index] = 2 * inbox[index];
  __syncthreads();
  if (index == 0 && win.signal(left, 1)) win.quiet();
}

SDMACOLL_KERNEL void send(sdmacoll::Window win, int* succeeded, const int* source, u64 bytes,
                          int peer, u64 offset, int signal) {
  *succeeded = win.put_signal(source, bytes, peer, offset, signal) && win.quiet();
}

SDMACOLL_KERNEL void receive(sdmacoll::Window win, int* succeeded, int peer) {
  *succeeded = win.wait_signal(peer, 1, 0);
}
