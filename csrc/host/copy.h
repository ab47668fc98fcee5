// CPU copies, with the vector width and the kind of store chosen at run time.
#pragma once

#include <cstddef>

namespace sdmacoll {

// Copies `source` to each target, reading it from memory once. The first `streamed` targets get
// streaming stores, which bypass the cache. Those are fenced before the return, so a release store
// afterwards publishes them as usual.
void fan_out(char* const* targets, int count, int streamed, const char* source, size_t bytes);

// The size of the largest cache that a core has to itself.
size_t private_cache_bytes();
// How much of the last cache is near a core, or 0 if that is unknown.
size_t shared_cache_bytes();

// The kernels that this CPU can run, best first; null past the last. The first is the default.
const char* copy_kernel_name(int index);
void select_copy_kernel(int index);

}  // namespace sdmacoll
