// The HIP and CUDA driver calls that we make, declared by hand so that building needs no SDK.
// Handles and device addresses are u64, and enums int. The tests compare all this with real
// headers.
#pragma once

#include "sdmacoll/platform.h"

namespace sdmacoll {

struct IpcHandle {
  char bytes[64];
};

// The part of hipDeviceProp_tR0600 that we read.
struct alignas(8) HipProperties {
  char before[1160];
  char architecture[256];
  char after[56];
};

// The same in both runtimes:
constexpr int kOutOfMemory = 2;
constexpr int kNoDevice = 100;
constexpr int kInvalidDevice = 101;
constexpr int kInvalidContext = 201;
constexpr int kNotReady = 600;
constexpr int kPeerAlreadyEnabled = 704;
constexpr u32 kHostPortableMapped = 3;
constexpr u32 kIpcLazyPeerAccess = 1;
constexpr u32 kStreamNonBlocking = 1;
constexpr u32 kEventWithoutTiming = 2;
constexpr int kCaptureRelaxed = 2;
constexpr u64 kLaunchBuffer = 1;
constexpr u64 kLaunchBufferSize = 2;

constexpr u64 kHipLaunchEnd = 3;
constexpr u32 kHipHostCoherent = 0x40000000;
constexpr u32 kHipUncached = 3;
constexpr int kHipCopyAnyDirection = 4;

constexpr u64 kCudaLaunchEnd = 0;
constexpr int kCudaCapabilityMajor = 75;
constexpr int kCudaCapabilityMinor = 76;

// clang-format off

// X(our name, HIP's symbol, CUDA's symbol, type)
#define SDMACOLL_COMMON_CALLS(X) \
  X(init, hipInit, cuInit, int(u32)) \
  X(version, hipRuntimeGetVersion, cuDriverGetVersion, int(int*)) \
  X(device_count, hipGetDeviceCount, cuDeviceGetCount, int(int*)) \
  X(pci_bus_id, hipDeviceGetPCIBusId, cuDeviceGetPCIBusId, int(char*, int, int)) \
  X(can_access_peer, hipDeviceCanAccessPeer, cuDeviceCanAccessPeer, int(int*, int, int)) \
  X(synchronize, hipDeviceSynchronize, cuCtxSynchronize, int()) \
  X(allocate, hipMalloc, cuMemAlloc_v2, int(u64*, u64)) \
  X(free, hipFree, cuMemFree_v2, int(u64)) \
  X(host_allocate, hipHostMalloc, cuMemHostAlloc, int(u64*, u64, u32)) \
  X(host_free, hipHostFree, cuMemFreeHost, int(u64)) \
  X(host_register, hipHostRegister, cuMemHostRegister_v2, int(u64, u64, u32)) \
  X(host_unregister, hipHostUnregister, cuMemHostUnregister, int(u64)) \
  X(device_pointer, hipHostGetDevicePointer, cuMemHostGetDevicePointer_v2, int(u64*, u64, u32)) \
  X(address_range, hipMemGetAddressRange, cuMemGetAddressRange_v2, int(u64*, u64*, u64)) \
  X(ipc_export, hipIpcGetMemHandle, cuIpcGetMemHandle, int(IpcHandle*, u64)) \
  X(ipc_open, hipIpcOpenMemHandle, cuIpcOpenMemHandle_v2, int(u64*, IpcHandle, u32)) \
  X(ipc_close, hipIpcCloseMemHandle, cuIpcCloseMemHandle, int(u64)) \
  X(priority_range, hipDeviceGetStreamPriorityRange, cuCtxGetStreamPriorityRange, int(int*, int*)) \
  X(stream_create, hipStreamCreateWithPriority, cuStreamCreateWithPriority, int(u64*, u32, int)) \
  X(stream_destroy, hipStreamDestroy, cuStreamDestroy_v2, int(u64)) \
  X(stream_query, hipStreamQuery, cuStreamQuery, int(u64)) \
  X(stream_synchronize, hipStreamSynchronize, cuStreamSynchronize, int(u64)) \
  X(stream_wait, hipStreamWaitEvent, cuStreamWaitEvent, int(u64, u64, u32)) \
  X(stream_is_capturing, hipStreamIsCapturing, cuStreamIsCapturing, int(u64, int*)) \
  X(exchange_capture_mode, hipThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode, \
    int(int*)) \
  X(event_create, hipEventCreateWithFlags, cuEventCreate, int(u64*, u32)) \
  X(event_destroy, hipEventDestroy, cuEventDestroy_v2, int(u64)) \
  X(event_record, hipEventRecord, cuEventRecord, int(u64, u64)) \
  X(event_query, hipEventQuery, cuEventQuery, int(u64)) \
  X(event_synchronize, hipEventSynchronize, cuEventSynchronize, int(u64)) \
  X(module_load, hipModuleLoadData, cuModuleLoadData, int(u64*, const void*)) \
  X(module_function, hipModuleGetFunction, cuModuleGetFunction, int(u64*, u64, const char*)) \
  X(launch_kernel, hipModuleLaunchKernel, cuLaunchKernel, \
    int(u64, u32, u32, u32, u32, u32, u32, u32, u64, u64*, u64*))

// X(symbol, type)
#define SDMACOLL_HIP_CALLS(X) \
  X(hipGetErrorName, const char*(int)) \
  X(hipGetLastError, int()) \
  X(hipGetDevice, int(int*)) \
  X(hipSetDevice, int(int)) \
  X(hipGetDevicePropertiesR0600, int(HipProperties*, int)) \
  X(hipDeviceEnablePeerAccess, int(int, u32)) \
  X(hipExtMallocWithFlags, int(u64*, u64, u32)) \
  X(hipMemcpyAsync, int(u64, u64, u64, int, u64)) \
  X(hipMemsetAsync, int(u64, int, u64, u64))

#define SDMACOLL_CUDA_CALLS(X) \
  X(cuGetErrorName, int(int, const char**)) \
  X(cuCtxGetCurrent, int(u64*)) \
  X(cuCtxSetCurrent, int(u64)) \
  X(cuCtxGetDevice, int(int*)) \
  X(cuDevicePrimaryCtxRetain, int(u64*, int)) \
  X(cuDeviceGetAttribute, int(int*, int, int)) \
  X(cuCtxEnablePeerAccess, int(u64, u32)) \
  X(cuMemcpyAsync, int(u64, u64, u64, u64)) \
  X(cuMemsetD8Async, int(u64, u8, u64, u64))

// clang-format on

}  // namespace sdmacoll
