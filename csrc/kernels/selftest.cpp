// The selftest's kernel. Launch it with one thread.
#include "sdmacoll/pattern.h"
#include "sdmacoll/ring.h"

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
