// One lane runs one round of a collective. It compiles as HIP, as CUDA and as host C++.
#include "sdmacoll/exchange.h"

SDMACOLL_KERNEL void sdmacoll_run_plan(const sdmacoll::Exchange exchange) {
  using namespace sdmacoll;
  if (is_stopped(exchange.status)) return;
  Cursor cursor{};
  while (advance(exchange, cursor) == kBlockedStep) {
    if (wait_briefly(cursor.need)) continue;
    report_call(exchange);
    if (!wait_watched(cursor.need, cursor.needed_from, exchange.status)) return;
  }
}
