// CPU reductions, with the vector width chosen at run time. Every kernel gives the same bits.
#pragma once

#include <cstddef>

#include "sdmacoll/reduction.h"

namespace sdmacoll {

// No pointer need be aligned. A target may be exactly one of the sources, if its values are no
// wider than theirs; no other overlap is allowed.
struct LocalReduce {
  const char* const* sources;  // reduced from left to right
  char* const* targets;        // each gets the result
  size_t elements;
  int source_count;  // at least 1
  int target_count;
  int streamed;        // the first so many targets may get streaming stores, as in `fan_out`
  int ranks;           // what AVG divides by
  bool from_partials;  // sources hold partial values (see `partial_bytes`), not elements
  bool to_partials;    // store partial values, rather than divide and round
};

// One pass over the sources. The reduction must be defined.
void reduce(Reduction reduction, const LocalReduce& work);

// The kernels that this CPU can run, best first; null past the last. The first is the default.
const char* reduce_kernel_name(int index);
void select_reduce_kernel(int index);

}  // namespace sdmacoll
