// A stand-in CUDA driver over the simulated HIP. It adds what sets CUDA apart: a thread has no
// context until it is given one, and most calls fail without. It shows nothing of a real driver.
#include <type_traits>

#include "gpu_calls.h"

using namespace sdmacoll;

#define DECLARE(hip, ...) extern "C" std::type_identity_t<__VA_ARGS__> hip;
#define DECLARE_COMMON(name, hip, cuda, ...) DECLARE(hip, __VA_ARGS__)
SDMACOLL_COMMON_CALLS(DECLARE_COMMON)
SDMACOLL_HIP_CALLS(DECLARE)

namespace {

constexpr u64 kFirstContext = 0xC000;
thread_local u64 current = 0;

template <auto function>
struct InContext;
template <class... Parameters, int (*function)(Parameters...)>
struct InContext<function> {
  static int call(Parameters... values) { return current ? function(values...) : kInvalidContext; }
};

constexpr bool starts_with(const char* text, const char* start) {
  return !*start || (*text == *start && starts_with(text + 1, start + 1));
}

constexpr bool needs_context(const char* name) {
  return !starts_with(name, "cuInit") && !starts_with(name, "cuDriver") &&
         !starts_with(name, "cuDevice") && !starts_with(name, "cuThread");
}

}  // namespace

#define FORWARD(name, hip, cuda, ...)                                                           \
  extern "C" auto choose_##name() { return needs_context(#cuda) ? InContext<hip>::call : hip; } \
  extern "C" std::type_identity_t<__VA_ARGS__> cuda __attribute__((ifunc("choose_" #name)));
SDMACOLL_COMMON_CALLS(FORWARD)

extern "C" {

int cuGetErrorName(int code, const char** name) { return *name = hipGetErrorName(code), 0; }
int cuCtxGetCurrent(u64* context) { return *context = current, 0; }
int cuCtxSetCurrent(u64 context) { return hipSetDevice((current = context) - kFirstContext); }
int cuCtxGetDevice(int* device) { return InContext<hipGetDevice>::call(device); }
int cuDevicePrimaryCtxRetain(u64* context, int device) {
  int count = 0;
  hipGetDeviceCount(&count);
  *context = kFirstContext + device;
  return device < count ? 0 : kInvalidDevice;
}
int cuDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == kCudaCapabilityMajor ? 8 : 6, 0;
}
int cuCtxEnablePeerAccess(u64 context, u32 flags) {
  return InContext<hipDeviceEnablePeerAccess>::call(context - kFirstContext, flags);
}
int cuMemcpyAsync(u64 target, u64 source, u64 bytes, u64 stream) {
  return InContext<hipMemcpyAsync>::call(target, source, bytes, kHipCopyAnyDirection, stream);
}
int cuMemsetD8Async(u64 target, u8 value, u64 bytes, u64 stream) {
  return InContext<hipMemsetAsync>::call(target, value, bytes, stream);
}
}
