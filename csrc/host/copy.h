// CPU copies, with the vector width and the kind of store chosen at run time.
#pragma once

#include <cstddef>

namespace sdmacoll {

// Copies `source` to each target, reading it from memory once. Streaming stores bypass the cache;
// they are fenced before the return, so a release store afterwards publishes them as usual.
void fan_out(char* const* targets, int count, const char* source, size_t bytes, bool streaming);

// The output size from which streaming pays: what is written would leave this core's cache anyway.
size_t streaming_threshold();

// The kernels that this CPU can run, best first; null past the last. The first is the default.
const char* copy_kernel_name(int index);
void select_copy_kernel(int index);

}  // namespace sdmacoll
