// Lets a thread sleep until a counter moves, in this process or another.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <cerrno>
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
  __atomic_store_n(&bell->sleepers, 0, __ATOMIC_SEQ_CST);  // whoever sees 0 sees the counter
  syscall(SYS_futex, &bell->sleepers, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Call before the last look at the counters, and then sleep.
inline void arm_bell(Bell* bell) {
  __atomic_store_n(&bell->sleepers, 1, __ATOMIC_RELAXED);
  __atomic_thread_fence(__ATOMIC_SEQ_CST);  // the flag is visible before that look
}

inline bool is_armed(const Bell* bell) {
  return __atomic_load_n(&bell->sleepers, __ATOMIC_RELAXED);
}

// Sleeps until the bell rings, a signal arrives or the time has passed.
inline void sleep_on(Bell* bell, double seconds) {
  const time_t whole = static_cast<time_t>(seconds);
  const timespec length{whole, static_cast<long>((seconds - whole) * 1e9)};
  syscall(SYS_futex, &bell->sleepers, FUTEX_WAIT, 1, &length, nullptr, 0);
}

constexpr int kMostBells = 128;

// The same for several bells. Returns false at once where the kernel cannot: before Linux 5.16,
// and in some containers.
inline bool sleep_on_any(Bell* const* bells, int count, double seconds) {
  constexpr long kFutexWaitv = 449;
  constexpr u32 kWords32 = 2;
  struct {
    u64 value, address;
    u32 flags, reserved;
  } waiters[kMostBells];
  for (int i = 0; i < count; ++i) waiters[i] = {1, address_of(&bells[i]->sleepers), kWords32, 0};
  timespec until;
  clock_gettime(CLOCK_MONOTONIC, &until);
  const long long nanoseconds = until.tv_nsec + static_cast<long long>(seconds * 1e9);
  until = {until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
  const long result = syscall(kFutexWaitv, waiters, count, 0, &until, CLOCK_MONOTONIC);
  return result >= 0 || (errno != ENOSYS && errno != EPERM);
}

inline void nap(Bell* bell, const Condition& condition, double seconds) {
  arm_bell(bell);
  if (!holds(condition)) sleep_on(bell, seconds);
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
