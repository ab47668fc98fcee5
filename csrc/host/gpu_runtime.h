// One face for HIP and the CUDA driver. Any thread may call it; each call returns the error code.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <string>
#include <type_traits>

#include "gpu_calls.h"

namespace sdmacoll {

class GpuRuntime {
 public:
  // Fills the table from a dlopen handle. Returns the first missing symbol, or null.
  const char* bind(void* library, bool hip) {
    hip_ = hip;
#define SDMACOLL_BIND(member, symbol) \
  if (!(member = reinterpret_cast<decltype(member)>(dlsym(library, symbol)))) return symbol;
#define SDMACOLL_COMMON(name, hip_symbol, cuda_symbol, ...) \
  SDMACOLL_BIND(name##_, hip ? #hip_symbol : #cuda_symbol)
#define SDMACOLL_OWN(name, ...) SDMACOLL_BIND(name##_, #name)
    SDMACOLL_COMMON_CALLS(SDMACOLL_COMMON)
    if (hip) {
      SDMACOLL_HIP_CALLS(SDMACOLL_OWN)
    } else {
      SDMACOLL_CUDA_CALLS(SDMACOLL_OWN)
    }
#undef SDMACOLL_BIND
#undef SDMACOLL_COMMON
#undef SDMACOLL_OWN
    return nullptr;
  }

#define SDMACOLL_METHOD(name, ...)   \
  template <class... Values>         \
  int name(Values... values) {       \
    return call(name##_, values...); \
  }
  SDMACOLL_COMMON_CALLS(SDMACOLL_METHOD)
#undef SDMACOLL_METHOD

  std::string error_name(int code) {
    const char* name = nullptr;
    if (hip_) {
      name = hipGetErrorName_(code);
    } else {
      cuGetErrorName_(code, &name);
    }
    return std::string(name ? name : "error") + " (" + std::to_string(code) + ")";
  }

  // CUDA's runtime API, which torch and CuPy use, keeps the current device in the thread's current
  // context, and takes a thread without one to be on device 0. A CUdevice is the device's ordinal.
  int current_device(int* device) {
    if (hip_) return call(hipGetDevice_, device);
    *device = 0;
    return has_context() ? cuCtxGetDevice_(device) : 0;
  }

  // The device to go back to after a visit, or -1. Under CUDA, going back to device 0 would make a
  // context there for a thread that had none.
  int chosen_device() {
    int device;
    return (hip_ || has_context()) && current_device(&device) == 0 ? device : -1;
  }

  int set_device(int device) {
    if (hip_) return call(hipSetDevice_, device);
    u64 context;
    const int code = primary_context(device, &context);
    return code ? code : cuCtxSetCurrent_(context);
  }

  int enable_peer_access(int peer) {
    u64 context;
    int code = hip_ ? call(hipDeviceEnablePeerAccess_, peer, 0) : primary_context(peer, &context);
    if (!hip_ && !code) code = call(cuCtxEnablePeerAccess_, context, 0);
    return code == kPeerAlreadyEnabled ? 0 : code;
  }

  int architecture(int device, std::string* name) {
    if (hip_) {
      HipProperties properties{};
      const int code = call(hipGetDevicePropertiesR0600_, &properties, device);
      *name = properties.architecture;
      return code;
    }
    int major = 0, minor = 0;
    int code = cuDeviceGetAttribute_(&major, kCudaCapabilityMajor, device);
    if (!code) code = cuDeviceGetAttribute_(&minor, kCudaCapabilityMinor, device);
    *name = "sm_" + std::to_string(10 * major + minor);
    return code;
  }

  // NVIDIA's L2 is coherent with its copy engines, so plain memory serves there.
  int allocate_uncached(u64* address, u64 bytes) {
    return hip_ ? call(hipExtMallocWithFlags_, address, bytes, kHipUncached)
                : allocate(address, bytes);
  }

  // Coherent, so that a running kernel and the host see each other's stores.
  int allocate_pinned(u64* address, u64 bytes) {
    return host_allocate(address, bytes, kHostPortableMapped | (hip_ ? kHipHostCoherent : 0));
  }

  int copy_async(u64 target, u64 source, u64 bytes, u64 stream) {
    return hip_ ? call(hipMemcpyAsync_, target, source, bytes, kHipCopyAnyDirection, stream)
                : call(cuMemcpyAsync_, target, source, bytes, stream);
  }

  int memset_async(u64 target, u8 value, u64 bytes, u64 stream) {
    return hip_ ? call(hipMemsetAsync_, target, value, bytes, stream)
                : call(cuMemsetD8Async_, target, value, bytes, stream);
  }

  int stream_wait_event(u64 stream, u64 event) { return stream_wait(stream, event, 0); }

  // `arguments` holds the kernel's parameters, laid out as the members of a struct would be.
  // `bytes` ends at the last of them: CUDA refuses padding after it.
  int launch(u64 function, u32 blocks, u32 threads, u64 stream, const void* arguments, u64 bytes) {
    u64 extra[] = {kLaunchBuffer, reinterpret_cast<u64>(arguments), kLaunchBufferSize,
                   reinterpret_cast<u64>(&bytes), hip_ ? kHipLaunchEnd : kCudaLaunchEnd};
    return launch_kernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, nullptr, extra);
  }

 private:
  static constexpr int kMostDevices = 128;

  template <class Function, class... Values>
  int call(Function function, Values... values) {
    const int code = function(values...);
    if (code == 0) return 0;
    if (hip_) {
      hipGetLastError_();  // or torch would take our error for that of its next launch
    } else if (code == kInvalidContext && !has_context() && set_device(0) == 0) {
      return function(values...);
    }
    return code;
  }

  bool has_context() {
    u64 context = 0;
    return cuCtxGetCurrent_(&context) == 0 && context != 0;
  }

  // Retained for the life of the process, so a race that retains twice is harmless.
  int primary_context(int device, u64* context) {
    if (device < 0 || device >= kMostDevices) return kInvalidDevice;
    if ((*context = contexts_[device])) return 0;
    const int code = cuDevicePrimaryCtxRetain_(context, device);
    if (!code) contexts_[device] = *context;
    return code;
  }

  bool hip_ = false;
  std::atomic<u64> contexts_[kMostDevices]{};
#define SDMACOLL_COMMON(name, hip_symbol, cuda_symbol, ...) \
  std::add_pointer_t<__VA_ARGS__> name##_ = nullptr;
#define SDMACOLL_OWN(name, ...) std::add_pointer_t<__VA_ARGS__> name##_ = nullptr;
  SDMACOLL_COMMON_CALLS(SDMACOLL_COMMON)
  SDMACOLL_HIP_CALLS(SDMACOLL_OWN)
  SDMACOLL_CUDA_CALLS(SDMACOLL_OWN)
#undef SDMACOLL_COMMON
#undef SDMACOLL_OWN
};

}  // namespace sdmacoll
