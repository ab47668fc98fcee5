// The vector loop of a reduction. Each instruction set compiles it in a file of its own, since
// compilers choose how to compare vectors before they inline.
#pragma once

#include "reduce.h"

namespace sdmacoll {

// A reduction under way. It counts values, of which an element may have several.
struct Pass {
  const LocalReduce& work;
  size_t at;
  size_t end;
  u32 divisor;
  int streamed;
};

// Each takes the pass as far as whole blocks of its vectors go.
using ReduceBlocks = void (*)(Reduction, Pass&);
void reduce_avx2(Reduction reduction, Pass& pass);
void reduce_avx512(Reduction reduction, Pass& pass);

namespace {

constexpr size_t kLine = 64;
constexpr int kBlockVectors = 4;
constexpr size_t kPrefetchDistance = 1024;

template <class T, size_t kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};
template <class T, size_t kBytes>
struct VectorOf<Complex<T>, kBytes> : VectorOf<T, kBytes> {};
template <class T, size_t kBytes>
using Vector = typename VectorOf<T, kBytes>::Type;

template <class T>
constexpr bool kIsComplex = false;
template <class T>
constexpr bool kIsComplex<Complex<T>> = true;

template <class T>
T load(const char* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void store(char* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// What an instruction set does unless it has a better way.
template <size_t kWidth>
struct AnyIsa {
  static constexpr size_t kBytes = kWidth;
  using Floats = Vector<float, kBytes>;
  using Words = Vector<u32, kBytes>;
  using Halves = Vector<unsigned short, kBytes / 2>;

  template <class Format>
  static Floats widen(Format, Halves halves) {
    return Format::template widen<Floats>(__builtin_convertvector(halves, Words));
  }
  template <class Format>
  static Halves narrow(Format, Floats floats) {
    return __builtin_convertvector(Format::template narrow<Words>(floats), Halves);
  }
  template <class V>
  static void stream(char* to, V value) {
    store(to, value);
  }
};

// `combine` for real and imaginary parts in turn. `kLane` counts up to the number of lanes.
template <class V, int... kLane>
V complex_product(V a, V b) {
  if constexpr (sizeof...(kLane) * sizeof(a[0]) < sizeof(V)) {
    return complex_product<V, kLane..., sizeof...(kLane)>(a, b);
  } else {
    const V crossed = V{a[kLane ^ 1]...} * V{b[kLane | 1]...};
    return a * V{b[kLane & ~1]...} + crossed * V{(kLane & 1 ? 1 : -1)...};
  }
}

// `Scalars`, for vectors.
template <class Isa, u8 kOp, class In, class Out>
struct Vectors {
  using Value = typename In::Value;
  using Values = Vector<Value, Isa::kBytes>;
  static constexpr size_t kLanes = Isa::kBytes / sizeof(Value);
  using Taken = Vector<typename In::Stored, kLanes * sizeof(typename In::Stored)>;
  using Given = Vector<typename Out::Stored, kLanes * sizeof(typename Out::Stored)>;

  static Values take(const char* from) {
    if constexpr (sizeof(Taken) == sizeof(Values)) {
      return operand<kOp>(load<Values>(from));
    } else {
      return Isa::widen(In{}, load<Taken>(from));
    }
  }

  static Values join(Values a, Values b) {
    if constexpr (kIsComplex<Value>) {
      return complex_product(a, b);
    } else {
      return combine<kOp>(a, b);
    }
  }

  static Given give(Values values, u32 divisor) {
    if constexpr (kIsFloat<Value>) {
      using Number = decltype(+values[0]);
      if (kOp == kSum && divisor) values /= static_cast<Number>(divisor);
      values = with_one_nan<Number>(values);
    }
    if constexpr (sizeof(Given) == sizeof(Values)) {
      return values;
    } else {
      return Isa::narrow(Out{}, values);
    }
  }
};

template <class Isa, int kCount, u8 kOp, class In, class Out>
__attribute__((flatten)) void reduce_vectors(Pass& pass) {
  using Lanes = Vectors<Isa, kOp, In, Out>;
  constexpr size_t kTaken = sizeof(typename Lanes::Taken), kGiven = sizeof(typename Lanes::Given);
  constexpr size_t kIn = sizeof(typename In::Stored), kOut = sizeof(typename Out::Stored);
  constexpr size_t kStep = kCount * Lanes::kLanes;
  // Copies, as stores through char pointers could otherwise change them.
  const LocalReduce work = pass.work;
  const size_t end = pass.end;
  const u32 divisor = pass.divisor;
  const int streamed = kCount > 1 ? pass.streamed : 0;
  size_t at = pass.at;
  for (; at + kStep <= end; at += kStep) {
    // The hardware prefetcher stops at each page boundary. What lies past the end is another rank's
    // to write, and must stay in its cache.
    const size_t ahead = (end - at - kStep) * kIn >= kPrefetchDistance ? kPrefetchDistance : 0;
    const auto source = [&](int index) {
      const char* from = work.sources[index] + at * kIn;
#pragma GCC unroll 4
      for (size_t line = 0; line < kCount * kTaken / kLine; ++line)
        __builtin_prefetch(from + ahead + line * kLine);
      return from;
    };
    typename Lanes::Values values[kCount];
    const char* from = source(0);
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) values[i] = Lanes::take(from + i * kTaken);
    for (int index = 1; index < work.source_count; ++index) {
      from = source(index);
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i)
        values[i] = Lanes::join(values[i], Lanes::take(from + i * kTaken));
    }
    typename Lanes::Given results[kCount];
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) results[i] = Lanes::give(values[i], divisor);
    for (int index = 0; index < work.target_count; ++index) {
      char* to = work.targets[index] + at * kOut;
      if (index < streamed && reinterpret_cast<size_t>(to) % kGiven == 0) {
#pragma GCC unroll 4
        for (int i = 0; i < kCount; ++i) Isa::stream(to + i * kGiven, results[i]);
      } else {
#pragma GCC unroll 4
        for (int i = 0; i < kCount; ++i) store(to + i * kGiven, results[i]);
      }
    }
  }
  pass.at = at;
}

template <class Isa>
struct Blocks {
  Pass& pass;

  template <u8 kOp, class In, class Out>
  void run(u32) {
    reduce_vectors<Isa, kBlockVectors, kOp, In, Out>(pass);
  }
};

template <class Isa>
void reduce_blocks(Reduction reduction, Pass& pass) {
  Blocks<Isa> blocks{pass};
  dispatch(reduction, pass.work.from_partials, pass.work.to_partials, blocks);
}

}  // namespace
}  // namespace sdmacoll
