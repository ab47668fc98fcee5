// Launch with one block of `call.threads` threads.
#include "sdmacoll/window_call.h"

SDMACOLL_KERNEL void sdmacoll_window_call(const sdmacoll::WindowCall call) { perform(call); }
