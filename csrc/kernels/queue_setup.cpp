// Prepares and proves a new queue. Launch each with a single thread.
#include "sdmacoll/ring.h"

// For memory that only the driver knows, and the runtime's memset would refuse.
SDMACOLL_KERNEL void sdmacoll_clear_words(sdmacoll::u64* words, sdmacoll::u64 count) {
  for (sdmacoll::u64 i = 0; i < count; ++i) sdmacoll::store_system(words + i, 0);
  sdmacoll::release_system();  // the engine bypasses the caches
}

SDMACOLL_KERNEL void sdmacoll_describe_queue(sdmacoll::Queue* queue, sdmacoll::u64* ring,
                                             sdmacoll::u64 bytes, const sdmacoll::u64* rptr,
                                             sdmacoll::u64* wptr, sdmacoll::u64* doorbell,
                                             sdmacoll::u64* quiets_done,
                                             sdmacoll::ProducerState* state) {
  *queue = {ring, bytes, rptr, wptr, doorbell, quiets_done, state};
  *state = {};
  sdmacoll::store_system(quiets_done, 0);
  sdmacoll::release_system();  // the engine bypasses the caches
}

// Sends a signal, then copies the first `count` words of `scratch` to the next `count` and compares
// them. *passed counts the stages passed: started, signal, copy's signal, copy's contents.
SDMACOLL_KERNEL void sdmacoll_prove_queue(const sdmacoll::Queue* queue, sdmacoll::u64* scratch,
                                          sdmacoll::u64 count, sdmacoll::u64* counter,
                                          sdmacoll::Patience patience, sdmacoll::u64* passed) {
  using namespace sdmacoll;
  if (load_system(patience.abort)) return;  // the host gave up, and the queue may be gone
  store_system(passed, 1);

  u64* const target = scratch + count;
  const u64 pattern = 0x9E3779B97F4A7C15ull;  // odd, so no word is zero
  for (u64 i = 0; i < count; ++i) {
    store_system(scratch + i, (i + 1) * pattern);
    store_system(target + i, 0);
  }
  store_system(counter, 0);
  release_system();  // the zeros before the engine's writes

  if (!sdmacoll::signal(*queue, counter, patience) || !wait_signal(counter, 1, patience)) return;
  store_system(passed, 2);

  const u64 bytes = count * sizeof(u64);
  if (!put_signal(*queue, address_of(target), address_of(scratch), bytes, counter, patience) ||
      !wait_signal(counter, 2, patience)) {
    return;
  }
  store_system(passed, 3);

  for (u64 i = 0; i < count; ++i) {
    if (load_system(target + i) != (i + 1) * pattern) return;
  }
  store_system(passed, 4);
}
