#include "copy.h"

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace sdmacoll {
namespace {

constexpr size_t kLine = 64;
// Below this, source and targets fit L1 together, so one pass for each target is the fastest.
constexpr size_t kMinMergedBytes = 24 << 10;
// With several passes over the source, this much of it stays in cache from one to the next.
constexpr size_t kBlockBytes = 128 << 10;

// Copies whole lines to line-aligned targets, of which the first `streamed` are streamed.
// `second` may be null.
using LineCopy = void (*)(char* first, char* second, int streamed, const char* source,
                          size_t bytes);

struct Kernel {
  const char* name;
  LineCopy copy;
};

void copy_portable(char* first, char* second, int, const char* source, size_t bytes) {
  if (!second) {
    std::memcpy(first, source, bytes);
    return;
  }
  for (size_t at = 0; at < bytes; at += kLine) {
    char line[kLine];  // becomes vector registers, NEON on Arm
    std::memcpy(line, source + at, kLine);
    std::memcpy(first + at, line, kLine);
    std::memcpy(second + at, line, kLine);
  }
}

#if defined(__x86_64__)

constexpr size_t kPrefetchDistance = 1536;

struct Avx512 {
  using Vector = __m512i;
  __attribute__((target("avx512f"))) static void load(Vector& to, const Vector* from) {
    to = _mm512_loadu_si512(from);
  }
  __attribute__((target("avx512f"))) static void store(Vector* to, const Vector& value,
                                                       bool streaming) {
    streaming ? _mm512_stream_si512(to, value) : _mm512_store_si512(to, value);
  }
};

struct Avx2 {
  using Vector = __m256i;
  __attribute__((target("avx2"))) static void load(Vector& to, const Vector* from) {
    to = _mm256_loadu_si256(from);
  }
  __attribute__((target("avx2"))) static void store(Vector* to, const Vector& value,
                                                    bool streaming) {
    streaming ? _mm256_stream_si256(to, value) : _mm256_store_si256(to, value);
  }
};

struct Sse2 {
  using Vector = __m128i;
  static void load(Vector& to, const Vector* from) { to = _mm_loadu_si128(from); }
  static void store(Vector* to, const Vector& value, bool streaming) {
    streaming ? _mm_stream_si128(to, value) : _mm_store_si128(to, value);
  }
};

template <class Isa, int kTargets, int kStreamed>
void copy_loop(char* first, char* second, const char* source, size_t bytes) {
  using Vector = typename Isa::Vector;
  constexpr int kWidth = kLine / sizeof(Vector);
  for (size_t at = 0; at < bytes; at += kLine) {
    // The hardware prefetcher stops at each page boundary. What lies past the end is another rank's
    // to write, and must stay in its cache.
    if (const size_t ahead = at + kPrefetchDistance; ahead < bytes) {
      if (kStreamed == kTargets) _mm_prefetch(source + ahead, _MM_HINT_T1);
      if (kStreamed == 0) _mm_prefetch(first + ahead, _MM_HINT_T0);
      if (kStreamed == 0 && kTargets == 2) _mm_prefetch(second + ahead, _MM_HINT_T0);
    }
    // Loads come first: one that follows a store to the same page offset would stall.
    Vector line[kWidth];
#pragma GCC unroll 4
    for (int i = 0; i < kWidth; ++i)
      Isa::load(line[i], reinterpret_cast<const Vector*>(source + at) + i);
#pragma GCC unroll 8
    for (int i = 0; i < kTargets * kWidth; ++i) {
      Vector* target = reinterpret_cast<Vector*>((i < kWidth ? first : second) + at);
      Isa::store(target + i % kWidth, line[i % kWidth], i < kStreamed * kWidth);
    }
  }
  if (kStreamed) _mm_sfence();  // streaming stores are not ordered before a later release store
}

template <class Isa>
void copy_lines(char* first, char* second, int streamed, const char* source, size_t bytes) {
  if (!second && streamed) return copy_loop<Isa, 1, 1>(first, second, source, bytes);
  if (!second) return copy_loop<Isa, 1, 0>(first, second, source, bytes);
  if (streamed == 2) return copy_loop<Isa, 2, 2>(first, second, source, bytes);
  if (streamed == 1) return copy_loop<Isa, 2, 1>(first, second, source, bytes);
  copy_loop<Isa, 2, 0>(first, second, source, bytes);
}

__attribute__((target("avx512f"), flatten)) void copy_avx512(char* first, char* second,
                                                             int streamed, const char* source,
                                                             size_t bytes) {
  copy_lines<Avx512>(first, second, streamed, source, bytes);
}

__attribute__((target("avx2"), flatten)) void copy_avx2(char* first, char* second, int streamed,
                                                        const char* source, size_t bytes) {
  copy_lines<Avx2>(first, second, streamed, source, bytes);
}

#endif

std::vector<Kernel> usable_kernels() {
  std::vector<Kernel> kernels;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) kernels.push_back({"avx512", copy_avx512});
  if (__builtin_cpu_supports("avx2")) kernels.push_back({"avx2", copy_avx2});
  kernels.push_back({"sse2", copy_lines<Sse2>});
#endif
  kernels.push_back({"portable", copy_portable});
  return kernels;
}

const std::vector<Kernel> kernels = usable_kernels();
LineCopy selected = kernels.front().copy;

// Above 2 KiB, the C library may copy with `rep movsb`. On Zen 3 that is up to ten times slower at
// some distances between source and target, which are common among NumPy's arrays.
bool has_erratic_memcpy() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

const bool avoids_memcpy = has_erratic_memcpy();

size_t misalignment(const char* address) { return reinterpret_cast<uintptr_t>(address) % kLine; }

// `second` is null, or as far from a line boundary as `first` is.
void copy_pass(char* first, char* second, int streamed, const char* source, size_t bytes) {
  if (!second && !streamed && !avoids_memcpy) {
    std::memcpy(first, source, bytes);
    return;
  }
  const size_t head = std::min(bytes, (kLine - misalignment(first)) % kLine);
  const size_t tail = head + (bytes - head) / kLine * kLine;
  selected(first + head, second ? second + head : nullptr, streamed, source + head, tail - head);
  for (char* target : {first, second}) {
    if (!target) continue;
    std::memcpy(target, source, head);
    std::memcpy(target + tail, source + tail, bytes - tail);
  }
}

}  // namespace

void fan_out(char* const* targets, int count, int streamed, const char* source, size_t bytes) {
  if (bytes < kMinMergedBytes) {
    for (int i = 0; i < count; ++i) copy_pass(targets[i], nullptr, 0, source, bytes);
    return;
  }
  const size_t block = count == 1 ? bytes : kBlockBytes;
  for (size_t at = 0; at < bytes; at += block) {
    for (int i = 0, width; i < count; i += width) {
      width = i + 1 < count && misalignment(targets[i + 1]) == misalignment(targets[i]) ? 2 : 1;
      copy_pass(targets[i] + at, width == 2 ? targets[i + 1] + at : nullptr,
                std::clamp(streamed - i, 0, width), source + at, std::min(block, bytes - at));
    }
  }
}

size_t private_cache_bytes() {
  long bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  return bytes > 0 ? bytes : 1 << 20;
}

size_t shared_cache_bytes() {
  long bytes = 0;
#ifdef _SC_LEVEL3_CACHE_SIZE
  bytes = sysconf(_SC_LEVEL3_CACHE_SIZE);
#endif
  return std::clamp(bytes, 0L, 32L << 20);  // a larger one is in parts, or slow
}

const char* copy_kernel_name(int index) {
  return static_cast<size_t>(index) < kernels.size() ? kernels[index].name : nullptr;
}

void select_copy_kernel(int index) { selected = kernels[index].copy; }

}  // namespace sdmacoll
