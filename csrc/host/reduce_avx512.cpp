#if defined(__x86_64__)

#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 finds fault with its own header
#endif

#include <immintrin.h>
#include <sched.h>
#include <unistd.h>

#include <cstddef>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq")
#endif

#include "reduce_loop.h"

namespace sdmacoll {
namespace {

struct Avx512 : AnyIsa<64> {
  static Floats widen(Float16, Halves halves) { return _mm512_cvtph_ps(__m256i(halves)); }
  static Floats widen(Bfloat16, Halves halves) {
    return Bfloat16::widen<Floats>(Words(_mm512_cvtepu16_epi32(__m256i(halves))));
  }
  static Halves narrow(Float16, Floats floats) {
    return Halves(_mm512_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
  }
  static Halves narrow(Bfloat16, Floats floats) {
    return Halves(_mm512_cvtepi32_epi16(__m512i(Bfloat16::narrow<Words>(floats))));
  }
  static void stream(char* to, Halves value) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(value));
  }
  template <class V>
  static void stream(char* to, V value) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(value));
  }
};

}  // namespace

void reduce_avx512(Reduction reduction, Pass& pass) { reduce_blocks<Avx512>(reduction, pass); }

}  // namespace sdmacoll

#if defined(__clang__)
#pragma clang attribute pop
#endif

#endif
