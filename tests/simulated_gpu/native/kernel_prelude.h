// Put ahead of every kernel source: the parts of the HIP language that simple kernels use.
#pragma once

#include "kernel_abi.h"

#define __global__ __attribute__((used))  // compiler.py finds kernels by this
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local  // the threads of a block are fibers of one thread
#define threadIdx (simgpu_place()->thread)
#define blockIdx (simgpu_place()->block)
#define blockDim (simgpu_place()->block_size)
#define gridDim (simgpu_place()->grid_size)

using size_t = decltype(sizeof 0);
constexpr int warpSize = 64;

inline void __syncthreads() { simgpu_barrier(); }
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence() { __threadfence_system(); }

template <class T, class U>
T atomicAdd(T* word, U value) {
  T old = *word, sum;
  do {
    sum = old + value;
  } while (!__atomic_compare_exchange(word, &old, &sum, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
  return old;
}

namespace simgpu {

template <class... Args>
constexpr Layout layout_of(void (*)(Args...)) {
  Layout layout{};
  const unsigned sizes[] = {sizeof(Args)..., 0}, alignments[] = {alignof(Args)..., 0};
  for (unsigned& i = layout.count; i < sizeof...(Args); ++i) {
    layout.offsets[i] = (layout.bytes + alignments[i] - 1) / alignments[i] * alignments[i];
    layout.sizes[i] = sizes[i];
    layout.bytes = layout.offsets[i] + sizes[i];
  }
  return layout;
}

template <unsigned... I>
struct Indices {};

template <class... Args, unsigned... I>
void call(void (*kernel)(Args...), const char* arguments, Indices<I...>) {
  constexpr Layout layout = layout_of(static_cast<void (*)(Args...)>(nullptr));
  kernel(*reinterpret_cast<const Args*>(arguments + layout.offsets[I])...);
}

template <class... Args>
void call(void (*kernel)(Args...), const char* arguments) {
  call(kernel, arguments, Indices<__integer_pack(sizeof...(Args))...>{});
}

}  // namespace simgpu

#define SIMGPU_ENTRY(name)                               \
  extern "C" const simgpu::Entry simgpu_entry_##name = { \
      simgpu::layout_of(name),                           \
      [](const char* simgpu_arguments) { simgpu::call(name, simgpu_arguments); }};
