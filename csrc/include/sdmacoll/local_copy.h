// A copy by loads and stores, shared among some threads.
#pragma once

#include "platform.h"

namespace sdmacoll {

// One of `count` threads that do a job together.
struct Share {
  u64 index, count;
};

struct alignas(16) Words16 {
  u64 low, high;
};

template <class Unit>
SDMACOLL_FN void copy_in_units(u64 target, u64 source, u64 bytes, Share share) {
  constexpr u32 kInFlight = 4;  // loads that a thread starts before its first store
  const u64 end = bytes / sizeof(Unit) * sizeof(Unit), step = share.count * sizeof(Unit);
  u64 at = share.index * sizeof(Unit);
  for (; at + (kInFlight - 1) * step < end; at += kInFlight * step) {
    Unit units[kInFlight];
    for (u32 i = 0; i < kInFlight; ++i) units[i] = load_global<Unit>(source + at + i * step);
    for (u32 i = 0; i < kInFlight; ++i) store_global(target + at + i * step, units[i]);
  }
  for (; at < end; at += step) store_global(target + at, load_global<Unit>(source + at));
  for (at = end + share.index; at < bytes; at += share.count) {
    store_global(target + at, load_global<u8>(source + at));
  }
}

SDMACOLL_FN void copy_share(u64 target, u64 source, u64 bytes, Share share) {
  if ((target | source) % 16 == 0) return copy_in_units<Words16>(target, source, bytes, share);
  if ((target | source) % 4 == 0) return copy_in_units<u32>(target, source, bytes, share);
  copy_in_units<u8>(target, source, bytes, share);
}

}  // namespace sdmacoll
