// Compiles only if gpu_calls.h agrees with the real HIP and CUDA headers.
#include <cuda.h>
#include <hip/hip_runtime_api.h>
#include <nvrtc.h>

#include <cstddef>
#include <type_traits>

#include "gpu_calls.h"

using namespace sdmacoll;

// Whether the calling convention treats two types alike, and what they point to is as large.
template <class Ours, class Real>
constexpr bool alike() {
  if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Real>) {
    using A = std::remove_cv_t<std::remove_pointer_t<Ours>>;
    using B = std::remove_cv_t<std::remove_pointer_t<Real>>;
    if constexpr (std::is_void_v<A> || std::is_void_v<B>) {
      return std::is_same_v<A, B>;
    } else {
      return alike<A, B>();
    }
  } else {
    return !std::is_pointer_v<Ours> && !std::is_floating_point_v<Real> &&
           sizeof(Ours) == sizeof(Real) && std::is_class_v<Ours> == std::is_class_v<Real>;
  }
}

template <class... T>
struct List {};

template <class... Ours, class... Real>
constexpr bool all_alike(List<Ours...>, List<Real...>) {
  if constexpr (sizeof...(Ours) == sizeof...(Real)) return (alike<Ours, Real>() && ...);
  return false;
}

template <class Function>
struct Parts;
template <class Result, class... Parameters>
struct Parts<Result(Parameters...)> {
  using Types = List<Result, Parameters...>;
};

template <class Ours, class Real>
constexpr bool agrees = all_alike(typename Parts<Ours>::Types{}, typename Parts<Real>::Types{});

static_assert(!agrees<int(u32), decltype(cuMemFree)>);
static_assert(!agrees<int(int*, u64), decltype(cuMemAlloc)>);
static_assert(!agrees<int(u64*), decltype(cuMemAlloc)>);

// The headers turn an outdated name into a newer one by a macro, and we must ask for the newer.
constexpr bool same_text(const char* a, const char* b) {
  return *a == *b && (!*a || same_text(a + 1, b + 1));
}
#define TEXT(symbol) #symbol
#define CHECK(text, symbol, ...)                              \
  static_assert(agrees<__VA_ARGS__, decltype(symbol)>, text); \
  static_assert(same_text(text, TEXT(symbol)), text);
#define CHECK_ONE(symbol, ...) CHECK(#symbol, symbol, __VA_ARGS__)
#define CHECK_BOTH(name, hip, cuda, ...) \
  CHECK(#hip, hip, __VA_ARGS__) CHECK(#cuda, cuda, __VA_ARGS__)

SDMACOLL_COMMON_CALLS(CHECK_BOTH)
SDMACOLL_HIP_CALLS(CHECK_ONE)
SDMACOLL_CUDA_CALLS(CHECK_ONE)

#define SAME(ours, real) static_assert(u64(ours) == u64(real), #real)
#define BOTH(ours, hip, cuda) \
  SAME(ours, hip);            \
  SAME(ours, cuda)

BOTH(kOutOfMemory, hipErrorOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY);
BOTH(kNoDevice, hipErrorNoDevice, CUDA_ERROR_NO_DEVICE);
BOTH(kInvalidDevice, hipErrorInvalidDevice, CUDA_ERROR_INVALID_DEVICE);
BOTH(kInvalidContext, hipErrorInvalidContext, CUDA_ERROR_INVALID_CONTEXT);
BOTH(kNotReady, hipErrorNotReady, CUDA_ERROR_NOT_READY);
BOTH(kPeerAlreadyEnabled, hipErrorPeerAccessAlreadyEnabled, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
BOTH(kHostPortableMapped, hipHostMallocPortable | hipHostMallocMapped,
     CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
BOTH(kHostPortableMapped, hipHostRegisterPortable | hipHostRegisterMapped,
     CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
BOTH(kIpcLazyPeerAccess, hipIpcMemLazyEnablePeerAccess, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
BOTH(kStreamNonBlocking, hipStreamNonBlocking, CU_STREAM_NON_BLOCKING);
BOTH(kEventWithoutTiming, hipEventDisableTiming, CU_EVENT_DISABLE_TIMING);
BOTH(kCaptureRelaxed, hipStreamCaptureModeRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED);
BOTH(0, hipStreamCaptureStatusNone, CU_STREAM_CAPTURE_STATUS_NONE);
SAME(kHipHostCoherent, hipHostMallocCoherent);
SAME(kHipUncached, hipDeviceMallocUncached);
SAME(kHipCopyAnyDirection, hipMemcpyDefault);
SAME(kCudaCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
SAME(kCudaCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
SAME(kLaunchBuffer, CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT);
SAME(kLaunchBufferSize, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT);
SAME(kCudaLaunchEnd, CU_LAUNCH_PARAM_END_AS_INT);
SAME(offsetof(HipProperties, architecture), offsetof(hipDeviceProp_t, gcnArchName));
SAME(sizeof(HipProperties::architecture), sizeof(hipDeviceProp_t::gcnArchName));

// The test writes this from the Python declarations of nvrtc.
#include "nvrtc_checks.h"

int main() {  // these are pointers, so not constant expressions
  return u64(HIP_LAUNCH_PARAM_BUFFER_POINTER) != kLaunchBuffer ||
         u64(HIP_LAUNCH_PARAM_BUFFER_SIZE) != kLaunchBufferSize ||
         u64(HIP_LAUNCH_PARAM_END) != kHipLaunchEnd;
}
