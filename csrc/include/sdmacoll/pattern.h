// The data with which queues are proven.
#pragma once

#include "platform.h"

namespace sdmacoll {

SDMACOLL_FN u64 pattern_word(u64 seed, u64 index) { return seed + index * 0x9E3779B97F4A7C15ull; }

// With plain loads, as a user's kernel would read, so that a stale cache line shows.
SDMACOLL_FN u64 count_right_words(const u64* words, u64 count, u64 seed) {
  u64 right = 0;
  for (u64 i = 0; i < count; ++i) right += words[i] == pattern_word(seed, i);
  return right;
}

}  // namespace sdmacoll
