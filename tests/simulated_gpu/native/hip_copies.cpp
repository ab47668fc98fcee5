// Copies and fills.
#include <vector>

#include "runtime.h"

namespace simgpu {
namespace {

constexpr int kDeviceToDevice = 3, kDefault = 4, kWithoutComputeUnits = 1024;

void note_write(const Span& target, u64 bytes) {
  const auto& allocation = target.allocation;
  if (allocation && allocation->kind == Allocation::kImported && allocation->cached) {
    shared().counters[kPeerBytesIntoCached] += bytes;
  }
}

void copy(void* to, const void* from, u64 bytes, int kind, Stream* stream, bool blocking) {
  require((kind >= 0 && kind <= kDefault) || kind == kWithoutComputeUnits, kInvalidMemcpyDirection);
  if (bytes == 0) return;
  const Span target = resolve(to, bytes), source = resolve(from, bytes);
  if (kind <= kDeviceToDevice) {
    const auto fits = [](const Span& span, bool device) {
      return device ? bool(span.allocation) : !span.on_device();
    };
    require(fits(target, kind & 1) && fits(source, kind & 2));
  }
  // Pageable memory always makes the caller wait, and a copy within device memory never does.
  const bool pageable = !target.allocation || !source.allocation;
  const bool wait = pageable || (blocking && !(target.on_device() && source.on_device()));
  const auto work = [=] {
    ++shared().counters[kRuntimeCopies];
    note_write(target, bytes);
    char *into = target.reach(), *out_of = source.reach();
    if (bytes == 8 && (u64(into) | u64(out_of)) % 8 == 0) {  // a polled counter must not tear
      __atomic_store_n(at<u64>(u64(into)), *at<u64>(u64(out_of)), __ATOMIC_RELEASE);
    } else {
      memmove(into, out_of, bytes);
    }
  };
  enqueue(stream, work, wait, true);
}

struct Axis {
  int64_t length, target_stride, source_stride;
};

void copy_along(const Axis* axis, const Axis* end, char* target, const char* source, u64 bytes) {
  if (axis == end) return void(memmove(target, source, bytes));
  for (int64_t i = 0; i < axis->length; ++i) {
    copy_along(axis + 1, end, target + i * axis->target_stride, source + i * axis->source_stride,
               bytes);
  }
}

Span resolve_strided(const char* start, const std::vector<Axis>& axes, int64_t Axis::* stride,
                     u64 bytes) {
  int64_t below = 0, above = bytes;
  for (const Axis& axis : axes) {
    (axis.*stride < 0 ? below : above) += (axis.length - 1) * std::abs(axis.*stride);
  }
  Span span = resolve(start - below, below + above);
  span.start += below;
  return span;
}

}  // namespace

API int hipMemcpy(void* target, const void* source, size_t bytes, int kind) {
  return api([&] {
    refuse_during_capture();
    copy(target, source, bytes, kind, nullptr, true);
  });
}

API int hipMemcpyAsync(void* target, const void* source, size_t bytes, int kind, Stream* stream) {
  return api([&] { copy(target, source, bytes, kind, stream, false); });
}

API int hipMemsetAsync(void* pointer, int value, size_t bytes, Stream* stream) {
  return api([&] {
    if (bytes == 0) return;
    const Span target = resolve(pointer, bytes);
    require(bool(target.allocation));
    const auto work = [=] {
      note_write(target, bytes);
      memset(target.reach(), value, bytes);
    };
    enqueue(stream, work, !target.on_device());  // HIP fills host memory with the CPU
  });
}

// Stands for CuPy's own kernels and copies, which the counters leave out. If `staged` is not 0,
// the source is that many bytes of host memory, and is read before this returns.
API int simgpu_assign(char* to, const char* from, const Axis* first, int count, size_t bytes,
                      size_t staged, Stream* stream) {
  return api([&] {
    const std::vector<Axis> axes(first, first + count);
    const Span target = resolve_strided(to, axes, &Axis::target_stride, bytes);
    const Span source = resolve_strided(from, axes, &Axis::source_stride, bytes);
    const auto stage = std::make_shared<std::string>(from, staged);
    const auto work = [=] {
      copy_along(axes.data(), axes.data() + count, target.reach(),
                 staged ? stage->data() : source.reach(), bytes);
    };
    enqueue(stream, work, !target.allocation, !target.allocation);
  });
}

}  // namespace simgpu
