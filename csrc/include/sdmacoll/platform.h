// All memory ordering used by the shared headers, for HIP, CUDA and the host.
//
// Device builds include nothing, so a run-time compiler needs no SDK headers. There, loads and
// stores are relaxed and callers order them with drain() and the fences. On the host every load
// acquires and every store releases, which gives the same guarantees on x86 and Arm, so the
// fences have nothing left to do.
#pragma once

#if defined(__HIP__) || defined(__HIPCC_RTC__)
#define SDMACOLL_HIP 1
#elif defined(__CUDA__) || defined(__CUDACC__)
#define SDMACOLL_CUDA 1
#else
#include <sched.h>
#include <unistd.h>
#endif

#if defined(SDMACOLL_HIP) || defined(SDMACOLL_CUDA)
#define SDMACOLL_FN __attribute__((device)) inline
#define SDMACOLL_KERNEL extern "C" __attribute__((global))
#define SDMACOLL_SHARED __attribute__((shared))
#else
#define SDMACOLL_FN inline
#define SDMACOLL_KERNEL extern "C"
#define SDMACOLL_SHARED static thread_local
#endif

#if defined(SDMACOLL_HIP)
#define SDMACOLL_MOST_THREADS(count) __attribute__((amdgpu_flat_work_group_size(1, count)))
#elif defined(SDMACOLL_CUDA)
#define SDMACOLL_MOST_THREADS(count) __attribute__((launch_bounds(count)))
#else
#define SDMACOLL_MOST_THREADS(count)
#endif

namespace sdmacoll {

using u8 = unsigned char;
using u32 = unsigned int;
using u64 = unsigned long long;

// "agent" scope reaches the other waves of this GPU; "system" also reaches peers and the host.

#if defined(SDMACOLL_HIP)

SDMACOLL_FN u64 load_agent(const u64* word) {
  return __hip_atomic_load(word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
SDMACOLL_FN u64 load_system(const u64* word) {
  return __hip_atomic_load(word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
SDMACOLL_FN void store_agent(u64* word, u64 value) {
  __hip_atomic_store(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
SDMACOLL_FN void store_system(u64* word, u64 value) {
  __hip_atomic_store(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
SDMACOLL_FN bool compare_swap_agent(u64* word, u64 expected, u64 desired) {
  return __hip_atomic_compare_exchange_strong(word, &expected, desired, __ATOMIC_RELAXED,
                                              __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
SDMACOLL_FN void add_system(u64* word, u64 value) {
  __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}
// Waits for this wave's earlier stores. Unlike a release fence, it does not write back L2.
SDMACOLL_FN void drain() { __asm__ volatile("s_waitcnt vmcnt(0) lgkmcnt(0)" ::: "memory"); }
SDMACOLL_FN void release_system() { __builtin_amdgcn_fence(__ATOMIC_RELEASE, ""); }
SDMACOLL_FN void acquire_system() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, ""); }
SDMACOLL_FN void back_off() { __builtin_amdgcn_s_sleep(1); }
SDMACOLL_FN void doze() { __builtin_amdgcn_s_sleep(32); }
SDMACOLL_FN u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
SDMACOLL_FN u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
SDMACOLL_FN void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

#elif defined(SDMACOLL_CUDA)

// A host thread serves the only rings of an NVIDIA GPU, so both scopes are the system's.
SDMACOLL_FN u64 load_system(const u64* word) {
  u64 value;
  asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}
SDMACOLL_FN void store_system(u64* word, u64 value) {
  asm volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}
SDMACOLL_FN u64 load_agent(const u64* word) { return load_system(word); }
SDMACOLL_FN void store_agent(u64* word, u64 value) { store_system(word, value); }
SDMACOLL_FN bool compare_swap_agent(u64* word, u64 expected, u64 desired) {
  u64 old;
  asm volatile("atom.relaxed.sys.cas.b64 %0, [%1], %2, %3;"
               : "=l"(old)
               : "l"(word), "l"(expected), "l"(desired)
               : "memory");
  return old == expected;
}
SDMACOLL_FN void add_system(u64* word, u64 value) {
  asm volatile("red.relaxed.sys.add.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}
SDMACOLL_FN void drain() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
SDMACOLL_FN void release_system() { drain(); }
SDMACOLL_FN void acquire_system() { drain(); }
SDMACOLL_FN void back_off() { asm volatile("nanosleep.u32 64;"); }
SDMACOLL_FN void doze() { asm volatile("nanosleep.u32 1000;"); }
SDMACOLL_FN u32 thread_index() {
  u32 index;
  asm("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
SDMACOLL_FN u32 block_index() {
  u32 index;
  asm("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  return index;
}
// Unlike bar.sync, it lets the lanes of a warp come one by one.
SDMACOLL_FN void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

#else

inline u64 load_system(const u64* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }
inline void store_system(u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
inline u64 load_agent(const u64* word) { return load_system(word); }
inline void store_agent(u64* word, u64 value) { store_system(word, value); }
inline bool compare_swap_agent(u64* word, u64 expected, u64 desired) {
  return __atomic_compare_exchange_n(word, &expected, desired, false, __ATOMIC_ACQ_REL,
                                     __ATOMIC_ACQUIRE);
}
inline void add_system(u64* word, u64 value) { __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL); }
inline void drain() {}
inline void release_system() {}
inline void acquire_system() {}
inline void back_off() { sched_yield(); }
inline void doze() { usleep(100); }
#if defined(threadIdx)  // a host build that runs kernels as a grid supplies HIP's names
inline u32 thread_index() { return threadIdx.x; }
inline u32 block_index() { return blockIdx.x; }
inline void sync_block() { __syncthreads(); }
#else
inline u32 thread_index() { return 0; }
inline u32 block_index() { return 0; }
inline void sync_block() {}
#endif

#endif

// Plain accesses. AMD's compiler must be told that an integer is an address in global memory.
#if defined(SDMACOLL_HIP)
template <class T>
SDMACOLL_FN T load_global(u64 address) {
  T value;
  __builtin_memcpy(&value, (const __attribute__((address_space(1))) T*)address, sizeof value);
  return value;
}
template <class T>
SDMACOLL_FN void store_global(u64 address, T value) {
  __builtin_memcpy((__attribute__((address_space(1))) T*)address, &value, sizeof value);
}
#else
template <class T>
SDMACOLL_FN T load_global(u64 address) {
  return *reinterpret_cast<const T*>(address);
}
template <class T>
SDMACOLL_FN void store_global(u64 address, T value) {
  *reinterpret_cast<T*>(address) = value;
}
#endif

}  // namespace sdmacoll
