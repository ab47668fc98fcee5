// Copies between packed bytes and a strided view, in the view's logical order.
#pragma once

#include "platform.h"

namespace sdmacoll {

constexpr u32 kMostAxes = 16;
constexpr u32 kStridedBlock = 256;  // threads

struct Strided {
  u64 packed;
  u64 scattered;
  u64 units;               // in all
  u64 lengths[kMostAxes];  // the fastest axis first
  u64 strides[kMostAxes];  // in bytes; negative ones wrap
  u32 axes;
  u32 unit;  // 1, 2, 4 or 8 bytes, to which all addresses are aligned
  u32 packs;
  u32 blocks;
};

template <class Unit>
SDMACOLL_FN void copy_units(const Strided& copy) {
  const u64 threads = u64{copy.blocks} * kStridedBlock;
  for (u64 i = u64{block_index()} * kStridedBlock + thread_index(); i < copy.units; i += threads) {
    u64 address = copy.scattered, rest = i;
    for (u32 axis = 0; axis < copy.axes; ++axis) {
      address += rest % copy.lengths[axis] * copy.strides[axis];
      rest /= copy.lengths[axis];
    }
    Unit* const packed = reinterpret_cast<Unit*>(copy.packed) + i;
    Unit* const scattered = reinterpret_cast<Unit*>(address);
    *(copy.packs ? packed : scattered) = *(copy.packs ? scattered : packed);
  }
}

}  // namespace sdmacoll
