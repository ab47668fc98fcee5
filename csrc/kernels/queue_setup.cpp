// Prepares and proves a new queue. Launch each with one thread in a block.
#include "sdmacoll/pattern.h"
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

// Sends a signal, and then `count` words of a pattern from `source` to `target`. `target` and
// `counter` are in the memory of the queue's GPU. *passed counts the stages passed: started,
// signal, copy's signal, copy's contents.
SDMACOLL_KERNEL void sdmacoll_prove_queue(const sdmacoll::Queue* queue, sdmacoll::u64* source,
                                          sdmacoll::u64* target, sdmacoll::u64 count,
                                          sdmacoll::u64 seed, sdmacoll::u64* counter,
                                          sdmacoll::Patience patience, sdmacoll::u64* passed) {
  using namespace sdmacoll;
  if (load_system(patience.abort)) return;  // the host gave up, and the queue may be gone
  store_system(passed, 1);
  for (u64 i = 0; i < count; ++i) source[i] = pattern_word(seed, i);
  const u64 before = load_system(counter);

  if (!sdmacoll::signal(*queue, counter, patience) || !wait_signal(counter, before + 1, patience)) {
    return;
  }
  store_system(passed, 2);

  const u64 bytes = count * sizeof(u64);
  if (!put_signal(*queue, address_of(target), address_of(source), bytes, counter, patience) ||
      !wait_signal(counter, before + 2, patience)) {
    return;
  }
  store_system(passed, 3);
  if (count_right_words(target, count, seed) == count) store_system(passed, 4);
}

// The blocks are dealt over all of a GPU's L2 caches, and take turns at the words.
SDMACOLL_KERNEL void sdmacoll_write_pattern(sdmacoll::u64* words, sdmacoll::u64 count,
                                            sdmacoll::u64 seed, sdmacoll::u64 blocks) {
  using namespace sdmacoll;
  for (u64 i = block_index(); i < count; i += blocks) words[i] = pattern_word(seed, i);
}

// Every block reads all the words, and says how many are right.
SDMACOLL_KERNEL void sdmacoll_read_pattern(const sdmacoll::u64* words, sdmacoll::u64 count,
                                           sdmacoll::u64 seed, sdmacoll::u64* right) {
  using namespace sdmacoll;
  store_system(right + block_index(), count_right_words(words, count, seed));
}
