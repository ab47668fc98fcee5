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
constexpr size_t kPrefetchDistance = 2048;
// Below this, source and targets fit L1 together and the C library's copy is the fastest.
constexpr size_t kMinVectorBytes = 24 << 10;
// With several passes over the source, this much of it stays in cache from one to the next.
constexpr size_t kBlockBytes = 128 << 10;

// Copies whole lines to line-aligned targets. `second` may be null.
using LineCopy = void (*)(char* first, char* second, const char* source, size_t bytes,
                          bool streaming);

struct Kernel {
  const char* name;
  LineCopy copy;
};

void copy_portable(char* first, char* second, const char* source, size_t bytes, bool) {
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

template <class Isa, bool kStreaming, bool kBoth>
void copy_loop(char* first, char* second, const char* source, size_t bytes) {
  for (size_t at = 0; at < bytes; at += kLine) {
    // The hardware prefetcher stops at each page boundary.
    if (kStreaming) _mm_prefetch(source + at + kPrefetchDistance, _MM_HINT_T1);
    Isa::template line<kStreaming>(first + at, source + at);
    if (kBoth) Isa::template line<kStreaming>(second + at, source + at);
  }
  if (kStreaming) _mm_sfence();  // streaming stores are not ordered before a later release store
}

template <class Isa>
void copy_lines(char* first, char* second, const char* source, size_t bytes, bool streaming) {
  if (!second) return copy_loop<Isa, true, false>(first, second, source, bytes);
  if (streaming) return copy_loop<Isa, true, true>(first, second, source, bytes);
  copy_loop<Isa, false, true>(first, second, source, bytes);
}

__attribute__((target("avx512f"), flatten)) void copy_avx512(char* first, char* second,
                                                             const char* source, size_t bytes,
                                                             bool streaming) {
  copy_lines<Avx512>(first, second, source, bytes, streaming);
}

__attribute__((target("avx2"), flatten)) void copy_avx2(char* first, char* second,
                                                        const char* source, size_t bytes,
                                                        bool streaming) {
  copy_lines<Avx2>(first, second, source, bytes, streaming);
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
void copy_pass(char* first, char* second, const char* source, size_t bytes, bool streaming) {
  if (!second && !streaming) {
    std::memcpy(first, source, bytes);
    return;
  }
  const size_t head = std::min(bytes, (kLine - misalignment(first)) % kLine);
  const size_t tail = head + (bytes - head) / kLine * kLine;
  selected(first + head, second ? second + head : nullptr, source + head, tail - head, streaming);
  for (char* target : {first, second}) {
    if (!target) continue;
    std::memcpy(target, source, head);
    std::memcpy(target + tail, source + tail, bytes - tail);
  }
}

}  // namespace

void fan_out(char* const* targets, int count, const char* source, size_t bytes, bool streaming) {
  if (bytes < kMinVectorBytes) {
    for (int i = 0; i < count; ++i) std::memcpy(targets[i], source, bytes);
    return;
  }
  const size_t block = count == 1 ? bytes : kBlockBytes;
  for (size_t at = 0; at < bytes; at += block) {
    for (int i = 0; i < count;) {
      char* first = targets[i++] + at;
      const bool paired = i < count && misalignment(targets[i]) == misalignment(first);
      char* second = paired ? targets[i++] + at : nullptr;
      copy_pass(first, second, source + at, std::min(block, bytes - at), streaming);
    }
  }
}

size_t streaming_threshold() {
  long private_cache = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  private_cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  return (private_cache > 0 ? private_cache : 1 << 20) * 3 / 2;
}

const char* copy_kernel_name(int index) {
  return static_cast<size_t>(index) < kernels.size() ? kernels[index].name : nullptr;
}

void select_copy_kernel(int index) { selected = kernels[index].copy; }

}  // namespace sdmacoll
