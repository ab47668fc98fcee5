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
constexpr size_t kPrefetchDistance = 1536;
// Below this, source and targets fit L1 together and the C library's copy is the fastest.
constexpr size_t kMinVectorBytes = 24 << 10;
// With several passes over the source, this much of it stays in cache from one to the next.
constexpr size_t kBlockBytes = 128 << 10;

// Copies whole lines to line-aligned targets, of which the first `streamed` are streamed.
// `second` may be null if `first` is streamed.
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

struct Avx512 {
  template <bool kStreaming>
  __attribute__((target("avx512f"))) static void line(char* target, const char* source) {
    const __m512i value = _mm512_loadu_si512(source);
    auto* to = reinterpret_cast<__m512i*>(target);
    kStreaming ? _mm512_stream_si512(to, value) : _mm512_store_si512(to, value);
  }
};

struct Avx2 {
  template <bool kStreaming>
  __attribute__((target("avx2"))) static void line(char* target, const char* source) {
    for (int i = 0; i < 2; ++i) {
      const __m256i value = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source) + i);
      auto* to = reinterpret_cast<__m256i*>(target) + i;
      kStreaming ? _mm256_stream_si256(to, value) : _mm256_store_si256(to, value);
    }
  }
};

struct Sse2 {
  template <bool kStreaming>
  static void line(char* target, const char* source) {
    for (int i = 0; i < 4; ++i) {
      const __m128i value = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source) + i);
      auto* to = reinterpret_cast<__m128i*>(target) + i;
      kStreaming ? _mm_stream_si128(to, value) : _mm_store_si128(to, value);
    }
  }
};

template <class Isa, int kTargets, int kStreamed>
void copy_loop(char* first, char* second, const char* source, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kLine) {
    // The hardware prefetcher stops at each page boundary.
    if (kStreamed == kTargets) _mm_prefetch(source + at + kPrefetchDistance, _MM_HINT_T1);
    if (kStreamed == 0) _mm_prefetch(first + at + kPrefetchDistance, _MM_HINT_T0);
    if (kStreamed == 0) _mm_prefetch(second + at + kPrefetchDistance, _MM_HINT_T0);
    Isa::template line<kStreamed >= 1>(first + at, source + at);
    if (kTargets == 2) Isa::template line<kStreamed == 2>(second + at, source + at);
  }
  if (kStreamed) _mm_sfence();  // streaming stores are not ordered before a later release store
}

template <class Isa>
void copy_lines(char* first, char* second, int streamed, const char* source, size_t bytes) {
  if (!second) return copy_loop<Isa, 1, 1>(first, second, source, bytes);
  if (streamed == 2) return copy_loop<Isa, 2, 2>(first, second, source, bytes);
  if (streamed == 1) return copy_loop<Isa, 2, 1>(first, second, source, bytes);
  copy_loop<Isa, 2, 0>(first, second, source, bytes);
}

__attribute__((target("avx512f"), flatten)) void copy_avx512(char* first, char* second, int streamed, const char* source, size_t bytes) {
  copy_lines<Avx512>(first, second, streamed, source, bytes);
}

__attribute__((target("avx2"), flatten)) void copy_avx2(char* first, char* second, int streamed, const char* source, size_t bytes) {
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

size_t misalignment(const char* address) { return reinterpret_cast<uintptr_t>(address) % kLine; }

// `second` is null, or as far from a line boundary as `first` is.
void copy_pass(char* first, char* second, int streamed, const char* source, size_t bytes) {
  if (!second && !streamed) {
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
  if (bytes < kMinVectorBytes) {
    for (int i = 0; i < count; ++i) std::memcpy(targets[i], source, bytes);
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

const char* copy_kernel_name(int index) {
  return static_cast<size_t>(index) < kernels.size() ? kernels[index].name : nullptr;
}

void select_copy_kernel(int index) { selected = kernels[index].copy; }

}  // namespace sdmacoll
