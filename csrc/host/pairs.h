// MINLOC and MAXLOC, over MPI's pairs of a value and an int, with their padding.
#pragma once

#include <cstring>

#include "reduce.h"

namespace sdmacoll {

template <class Value>
void reduce_pairs_of(bool wants_least, const LocalReduce& work) {
  struct Pair {
    Value value;
    int index;
  } best, next;
  for (size_t at = 0; at < work.elements * sizeof(Pair); at += sizeof(Pair)) {
    std::memcpy(&best, work.sources[0] + at, sizeof(Pair));
    for (int source = 1; source < work.source_count; ++source) {
      std::memcpy(&next, work.sources[source] + at, sizeof(Pair));
      const bool is_better = wants_least ? next.value < best.value : next.value > best.value;
      if (is_better || (next.value == best.value && next.index < best.index)) {
        std::memcpy(&best, &next, sizeof(Pair));
      }
    }
    for (int target = 0; target < work.target_count; ++target) {
      std::memcpy(work.targets[target] + at, &best, sizeof(Pair));
    }
  }
}

inline void reduce_pairs(Reduction reduction, const LocalReduce& work) {
  const bool wants_least = reduction.op == kMinLoc;
  if (reduction.type == kInt16) return reduce_pairs_of<short>(wants_least, work);
  if (reduction.type == kInt32) return reduce_pairs_of<int>(wants_least, work);
  if (reduction.type == kInt64) return reduce_pairs_of<long long>(wants_least, work);
  if (reduction.type == kFloat32) return reduce_pairs_of<float>(wants_least, work);
  reduce_pairs_of<double>(wants_least, work);
}

}  // namespace sdmacoll
