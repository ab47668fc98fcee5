// A kernel that writes to a ring.
#include "sdmacoll/ring.h"

using sdmacoll::u64;

// Copies `bytes` in `pieces` parts, each with a signal, then waits for them all.
SDMACOLL_KERNEL void send_pieces(const sdmacoll::Queue* queue, u64 target, u64 source, u64 bytes,
                                 u64 pieces, u64* counter, const u64* abort) {
  const sdmacoll::Patience patience{abort, ~0ull};
  const u64 piece = bytes / pieces;
  for (u64 done = 0; done < bytes; done += piece) {
    if (!put_signal(*queue, target + done, source + done, piece, counter, patience)) return;
  }
  quiet(*queue, patience);
}
