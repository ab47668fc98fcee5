#if defined(__x86_64__)

#include <immintrin.h>
#include <sched.h>
#include <unistd.h>

#include <cstddef>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#include "reduce_loop.h"

namespace sdmacoll {
namespace {

struct Avx2 : AnyIsa<32> {
  static Floats widen(Float16, Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }
  static Floats widen(Bfloat16, Halves halves) {
    return Bfloat16::widen<Floats>(Words(_mm256_cvtepu16_epi32(__m128i(halves))));
  }
  static Halves narrow(Float16, Floats floats) {
    return Halves(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
  }
  static Halves narrow(Bfloat16, Floats floats) {
    const __m256i words = __m256i(Bfloat16::narrow<Words>(floats));
    return Halves(
        _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }
  static void stream(char* to, Halves value) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(value));
  }
  template <class V>
  static void stream(char* to, V value) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(value));
  }
};

}  // namespace

void reduce_avx2(Reduction reduction, Pass& pass) { reduce_blocks<Avx2>(reduction, pass); }

}  // namespace sdmacoll

#if defined(__clang__)
#pragma clang attribute pop
#endif

#endif
