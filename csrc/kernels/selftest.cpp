// The selftest's kernels. Launch each with one thread in a block.
#include "sdmacoll/ring.h"

namespace sdmacoll {

// With plain loads, as a user's kernel would read, so that a stale cache line shows.
SDMACOLL_FN u64 count_right_words(const u64* words, u64 count, u64 seed) {
  u64 right = 0;
  for (u64 i = 0; i < count; ++i) right += words[i] == seed + i * 0x9E3779B97F4A7C15ull;
  return right;
}

}  // namespace sdmacoll

// Sends `count` words, `each` in a packet, and checks those that another rank sends to us.
// *passed counts the stages passed: started, sent, signalled, contents.
SDMACOLL_KERNEL void sdmacoll_selftest_pass_on(const sdmacoll::Queue* queue, sdmacoll::u64 target,
                                               sdmacoll::u64 source, sdmacoll::u64 count,
                                               sdmacoll::u64 each, sdmacoll::u64* outbox,
                                               const sdmacoll::u64* received, sdmacoll::u64 seed,
                                               const sdmacoll::u64* inbox, sdmacoll::u64 signals,
                                               sdmacoll::Patience patience, sdmacoll::u64* passed) {
  using namespace sdmacoll;
  store_system(passed, 1);
  for (u64 done = 0; done < count; done += each) {
    const u64 offset = done * sizeof(u64);
    u64* const counter = done + each < count ? nullptr : outbox;
    if (!put_signal(*queue, target + offset, source + offset, each * sizeof(u64), counter,
                    patience)) {
      return;
    }
  }
  store_system(passed, 2);
  if (!wait_signal(inbox, signals, patience)) return;
  store_system(passed, count_right_words(received, count, seed) == count ? 4 : 3);
}

// Every block reads all the words, and says how many are right.
SDMACOLL_KERNEL void sdmacoll_selftest_read(const sdmacoll::u64* words, sdmacoll::u64 count,
                                            sdmacoll::u64 seed, sdmacoll::u64* right) {
  using namespace sdmacoll;
  store_system(right + block_index(), count_right_words(words, count, seed));
}
