#include "reduce.h"

#include <vector>

#include "reduce_loop.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace sdmacoll {
namespace {

// From this size it pays to align the stores first.
constexpr size_t kMinAlignedBytes = 2048;

// SSE2 on x86, and NEON on Arm.
struct Baseline : AnyIsa<16> {
#if defined(__x86_64__)
  template <class V>
  static void stream(char* to, V value) {
    if constexpr (sizeof(V) == kBytes) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(value));
    } else {
      _mm_stream_si64(reinterpret_cast<long long*>(to), bits_as<long long>(value));
    }
  }
#endif
};

struct Kernel {
  const char* name;
  ReduceBlocks blocks;
};

std::vector<Kernel> usable_kernels() {
  std::vector<Kernel> kernels;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
    kernels.push_back({"avx512", reduce_avx512});
  // F16C is older than AVX2, and some compilers cannot ask for it.
  if (__builtin_cpu_supports("avx2")) kernels.push_back({"avx2", reduce_avx2});
#endif
  kernels.push_back({"baseline", reduce_blocks<Baseline>});
  return kernels;
}

const std::vector<Kernel> kernels = usable_kernels();
ReduceBlocks selected = kernels.front().blocks;

// Takes the pass to its end, by single vectors and then single values.
template <u8 kOp, class In, class Out>
__attribute__((noinline)) void reduce_rest(Pass& pass) {
  using One = Scalars<kOp, In, Out>;
  using Stored = typename In::Stored;
  if ((pass.end - pass.at) * sizeof(typename In::Value) >= Baseline::kBytes)
    reduce_vectors<Baseline, 1, kOp, In, Out>(pass);
  const LocalReduce& work = pass.work;
  for (size_t at = pass.at; at < pass.end; ++at) {
    auto value = One::take(load<Stored>(work.sources[0] + at * sizeof(Stored)));
    for (int i = 1; i < work.source_count; ++i)
      value = combine<kOp>(value, One::take(load<Stored>(work.sources[i] + at * sizeof(Stored))));
    const auto result = One::give(value, pass.divisor);
    for (int i = 0; i < work.target_count; ++i) store(work.targets[i] + at * sizeof result, result);
  }
  pass.at = pass.end;
}

struct Rest {
  void (*reduce)(Pass&);
  u32 values;        // in an element
  u32 target_bytes;  // of a value

  template <u8 kOp, class In, class Out>
  void run(u32 values_in_element) {
    *this = {reduce_rest<kOp, In, Out>, values_in_element, sizeof(typename Out::Stored)};
  }
};

// Looked up rather than chosen in each call, for the sake of tiny reductions.
struct Rests {
  Rest of[kReduceOps][kElementTypes][2][2];

  Rests() {
    for (u8 op = 0; op < kReduceOps; ++op)
      for (u8 type = 0; type < kElementTypes; ++type)
        for (int i = 0; i < 4; ++i) fill({op, type}, i / 2, i % 2);
  }

  __attribute__((noinline)) void fill(Reduction reduction, bool from, bool to) {
    dispatch(reduction, from, to, of[reduction.op][reduction.type][from][to]);
  }
};

const Rests rests;

__attribute__((noinline)) void reduce_bulk(Reduction reduction, const Rest& rest, Pass& pass) {
  const size_t end = pass.end;
  if (end * rest.target_bytes >= kMinAlignedBytes && pass.work.target_count) {
    pass.end = -reinterpret_cast<size_t>(pass.work.targets[0]) % kLine / rest.target_bytes;
    rest.reduce(pass);
    pass.end = end;
    pass.streamed = pass.work.streamed;
  }
  selected(reduction, pass);
#if defined(__x86_64__)
  if (pass.streamed) _mm_sfence();  // streaming stores are not ordered before a later release store
#endif
}

}  // namespace

void reduce(Reduction reduction, const LocalReduce& work) {
  const Rest& rest = rests.of[reduction.op][reduction.type][work.from_partials][work.to_partials];
  Pass pass{work, 0, work.elements * rest.values,
            divisor_of(reduction, work.to_partials, work.ranks), 0};
  if (pass.end * rest.target_bytes >= kLine) reduce_bulk(reduction, rest, pass);
  rest.reduce(pass);
}

const char* reduce_kernel_name(int index) {
  return static_cast<size_t>(index) < kernels.size() ? kernels[index].name : nullptr;
}

void select_reduce_kernel(int index) { selected = kernels[index].blocks; }

}  // namespace sdmacoll
