// A lock of one word, with or without the GIL. Taking it acquires what its last holder released.
#pragma once

#include "bell.h"

namespace sdmacoll {

struct Lock {
  u32 held;
};

inline bool is_held(const Lock* lock) { return __atomic_load_n(&lock->held, __ATOMIC_RELAXED); }

inline bool try_lock(Lock* lock) {
  return !is_held(lock) && !__atomic_exchange_n(&lock->held, 1, __ATOMIC_ACQUIRE);
}

inline void unlock(Lock* lock) { __atomic_store_n(&lock->held, 0, __ATOMIC_RELEASE); }

// For a lock that is only ever held for a few instructions.
inline void lock_briefly(Lock* lock) {
  for (int tries = 0; !try_lock(lock); ++tries) {
    tries < 64 ? pause_cpu() : back_off();  // the holder may be waiting for this CPU
  }
}

}  // namespace sdmacoll
