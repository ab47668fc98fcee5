// MINLOC and MAXLOC, over MPI's pairs of a value and an int, with their padding.
#pragma once

#include <cstring>

#include "reduce.h"

namespace sdmacoll {

template <class Value>
void reduce_pairs_of(bool wants_least, const Fold& fold) {
  struct Pair {
    Value value;
    int index;
  } best, next;
  for (size_t at = 0; at < fold.elements * sizeof(Pair); at += sizeof(Pair)) {
    std::memcpy(&best, fold.sources[0] + at, sizeof(Pair));
    for (int source = 1; source < fold.source_count; ++source) {
      std::memcpy(&next, fold.sources[source] + at, sizeof(Pair));
      const bool is_better = wants_least ? next.value < best.value : next.value > best.value;
      if (is_better || (next.value == best.value && next.index < best.index)) {
        std::memcpy(&best, &next, sizeof(Pair));
      }
    }
    for (int target = 0; target < fold.target_count; ++target) {
      std::memcpy(fold.targets[target] + at, &best, sizeof(Pair));
    }
  }
}

inline void reduce_pairs(Reduction reduction, const Fold& fold) {
  const bool wants_least = reduction.op == kMinLoc;
  if (reduction.type == kInt16) return reduce_pairs_of<short>(wants_least, fold);
  if (reduction.type == kInt32) return reduce_pairs_of<int>(wants_least, fold);
  if (reduction.type == kInt64) return reduce_pairs_of<long long>(wants_least, fold);
  if (reduction.type == kFloat32) return reduce_pairs_of<float>(wants_least, fold);
  reduce_pairs_of<double>(wants_least, fold);
}

}  // namespace sdmacoll
