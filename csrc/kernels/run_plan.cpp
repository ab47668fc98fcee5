// The GPU entry point: one lane runs one plan. It compiles as HIP, as CUDA and as host C++.
#include "sdmacoll/interpreter.h"

// Launch with a single thread. If patience runs out, *stalled_at becomes 1 + the index of the step.
SDMACOLL_KERNEL void sdmacoll_run_plan(sdmacoll::Plan plan, sdmacoll::Link* links, int rank,
                                       sdmacoll::Patience patience, sdmacoll::u64* stalled_at) {
  sdmacoll::Cursor cursor{};
  if (!sdmacoll::run(plan, links, rank, cursor, patience)) {
    sdmacoll::store_system(stalled_at, cursor.index + 1);
  }
}
