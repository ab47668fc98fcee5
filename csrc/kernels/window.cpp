// One lane makes one call on a window.
#include "sdmacoll/window_call.h"

SDMACOLL_KERNEL void sdmacoll_window_call(const sdmacoll::WindowCall call) { perform(call); }
