// Lets a thread sleep until a counter moves, in this process or another.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <climits>

#include "sdmacoll/ring.h"

namespace sdmacoll {

// Belongs to whoever writes the counters. Sleepers set the flag and the owner clears it.
struct Bell {
  u32 sleepers;
};

// Call after moving a counter. There is no fence between that store and this load, since it would
// stall every small call for a cache miss. So a sleeper that arms the bell within those few
// nanoseconds is missed, and wakes at the end of its nap instead: naps must be short.
inline void ring_bell(Bell* bell) {
  if (__builtin_expect(__atomic_load_n(&bell->sleepers, __ATOMIC_RELAXED) == 0, 1)) return;
  __atomic_store_n(&bell->sleepers, 0, __ATOMIC_SEQ_CST);
  syscall(SYS_futex, &bell->sleepers, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Sleeps until the bell rings, a signal arrives or the time, under a second, has passed.
inline void nap(Bell* bell, const Condition& condition, double seconds) {
  __atomic_store_n(&bell->sleepers, 1, __ATOMIC_RELAXED);
  __atomic_thread_fence(__ATOMIC_SEQ_CST);  // the flag is visible before our last look
  if (holds(condition)) return;
  const timespec length{0, static_cast<long>(seconds * 1e9)};
  syscall(SYS_futex, &bell->sleepers, FUTEX_WAIT, 1, &length, nullptr, 0);
}

// Fetches a line for writing, so that a store to it later need not wait for other cores.
inline void claim_line(const void* address) {
#if defined(__x86_64__)
  __asm__ volatile("prefetchw %0" ::"m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

inline void pause_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

}  // namespace sdmacoll
