// A reduction of arrays in GPU memory, with a loop for each op and type. It gives the CPU's bits.
#pragma once

#include "local_copy.h"
#include "reduction.h"

namespace sdmacoll {

constexpr u32 kUsualSources = 8;  // the GPUs of a node; sums of that many floats are unrolled

template <class T, u32 kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T of[kCount];
};

// No address need be aligned. The target may be exactly one of the sources, if their values are of
// one size; no other overlap is allowed.
struct GpuReduce {
  const u64* sources;  // reduced from left to right
  u32 source_count;
  u32 divisor;
  u64 target;
  u64 elements;
  Share share;

  // For `dispatch`.
  template <u8 kOp, class In, class Out>
  SDMACOLL_FN void run(u32 values_in_element) const {
    constexpr u32 kIn = sizeof(typename In::Stored), kOut = sizeof(typename Out::Stored);
    constexpr u32 kLanes = sizeof(Words16) / (kIn > kOut ? kIn : kOut);
    u64 addresses = target;
    for (u32 i = 0; i < source_count; ++i) addresses |= sources[i];
    const u64 values = elements * values_in_element;
    const u64 vectors = addresses % sizeof(Words16) ? 0 : values / kLanes;
    if constexpr (kOp == kSum && kIsFloat<typename In::Value> && kIn == kOut) {
      if (source_count != kUsualSources || (divisor && divisor != kUsualSources)) {
        by_vectors<kOp, In, Out, kLanes, 0>(vectors, divisor);
      } else if (divisor) {
        by_vectors<kOp, In, Out, kLanes, kUsualSources>(vectors, kUsualSources);
      } else {
        by_vectors<kOp, In, Out, kLanes, kUsualSources>(vectors, 0);
      }
    } else {
      by_vectors<kOp, In, Out, kLanes, 0>(vectors, divisor);
    }
    by_values<kOp, In, Out>(vectors * kLanes, values);
  }

 private:
  template <u8 kOp, class In, class Out, u32 kLanes, u32 kSources>
  SDMACOLL_FN void by_vectors(u64 vectors, u32 by) const {
    using One = Scalars<kOp, In, Out>;
    using Taken = Vector<typename In::Stored, kLanes>;
    Vector<typename Out::Stored, kLanes> given;
    typename In::Value values[kLanes];
    u64 starts[kSources + 1];  // in registers
    for (u32 i = 0; i != kSources; ++i) starts[i] = sources[i];
    for (u64 at = share.index; at < vectors; at += share.count) {
      const u64 offset = at * sizeof(Taken);
      const auto first = load_global<Taken>((kSources ? starts[0] : sources[0]) + offset);
      for (u32 lane = 0; lane < kLanes; ++lane) values[lane] = One::take(first.of[lane]);
      for (u32 i = 1; i < (kSources ? kSources : source_count); ++i) {
        const auto next = load_global<Taken>((kSources ? starts[i] : sources[i]) + offset);
        for (u32 lane = 0; lane < kLanes; ++lane) {
          values[lane] = combine<kOp>(values[lane], One::take(next.of[lane]));
        }
      }
      for (u32 lane = 0; lane < kLanes; ++lane) given.of[lane] = One::give(values[lane], by);
      store_global(target + at * sizeof given, given);
    }
  }

  template <class T>
  struct Bytes {
    u8 of[sizeof(T)];
  };

  template <u8 kOp, class In, class Out>
  SDMACOLL_FN void by_values(u64 first, u64 end) const {
    using One = Scalars<kOp, In, Out>;
    using Taken = typename In::Stored;
    using Given = Bytes<typename Out::Stored>;
    for (u64 at = first + share.index; at < end; at += share.count) {
      typename In::Value value{};
      for (u32 i = 0; i < source_count; ++i) {
        const auto bytes = load_global<Bytes<Taken>>(sources[i] + at * sizeof(Taken));
        const auto next = One::take(bits_as<Taken>(bytes));
        value = i ? combine<kOp>(value, next) : next;
      }
      store_global(target + at * sizeof(Given), bits_as<Given>(One::give(value, divisor)));
    }
  }
};

}  // namespace sdmacoll
