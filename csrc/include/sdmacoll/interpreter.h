// Runs a plan by writing SDMA packets, through the ring code that GPU kernels use.
#pragma once

#include "plan.h"

namespace sdmacoll {

SDMACOLL_FN bool try_step(const Plan& plan, Link* links, int rank, Cursor& cursor) {
  const Step& step = plan.steps[cursor.index];
  Link& link = links[step.peer];
  if (step.kind == kWait) return try_wait(step, link, cursor);
  if (step.kind == kReduce) return false;

  cursor.needed_from = kOwnEngine;
  if (step.kind == kQuiet) return try_quiet(*link.queue, cursor.partial, cursor.need);

  u64* counter = step.signal == kNoSignal ? nullptr : link.outbox + step.signal;
  const Transfer transfer =
      step.kind == kSignal ? Transfer{} : transfer_of(plan, step, cursor.round, links, rank);
  return try_put_signal(*link.queue, transfer.target, transfer.source, transfer.bytes, counter,
                        cursor.partial, cursor.need);
}

// Runs as far as it can without waiting, and returns whether the plan is finished. It also
// stops at a reduction, which the caller makes and moves the cursor past.
SDMACOLL_FN bool advance(const Plan& plan, Link* links, int rank, Cursor& cursor) {
  for (; cursor.round != plan.rounds; ++cursor.round, cursor.index = 0) {
    for (; cursor.index != plan.count; ++cursor.index, cursor.partial = 0) {
      if (!runs_in(plan.steps[cursor.index], cursor.round)) continue;
      if (!try_step(plan, links, rank, cursor)) return false;
    }
  }
  return true;
}

}  // namespace sdmacoll
