// Initialisation, errors and the list of devices.
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <sstream>
#include <utility>
#include <vector>

#include "runtime.h"

namespace simgpu {
namespace {

// These two agree with topology.py.
constexpr int kBuses[kGpus] = {0x05, 0x26, 0x46, 0x65, 0x85, 0xA6, 0xC6, 0xE5};
constexpr u32 kFirstKfdId = 20000, kKfdIdStep = 1111;
constexpr int kHipOrder[kGpus] = {2, 3, 1, 0, 6, 7, 5, 4};
constexpr int kVersion = 70051831;

// hipDeviceProp_tR0600. The fields that are not named here read as zero.
struct alignas(8) Properties {
  char name[256], between[904], arch[256], rest[56];
};

std::vector<int>& visible = immortal<std::vector<int>>();
std::atomic<pid_t> owner;
thread_local int ordinal, last_error;

void list_devices() {
  if (enabled("NO_DEVICE")) return;
  const char* chosen = getenv("HIP_VISIBLE_DEVICES");
  std::istringstream list(chosen ? chosen : "0,1,2,3,4,5,6,7");
  for (int index; list >> index && index >= 0 && index < kGpus; list.ignore()) {
    const int gpu = kHipOrder[index];
    if (!std::count(visible.begin(), visible.end(), gpu)) visible.push_back(gpu);
  }
}

int gpu_at(int index) {
  require(index >= 0 && index < int(visible.size()), kInvalidDevice);
  return visible[index];
}

}  // namespace

std::mutex& big_lock = immortal<std::mutex>();

static bool is_locked;
static auto& unlocked = immortal<std::condition_variable_any>();

void synchronize_with_runtime_locked(int gpu) {
  is_locked = true;
  synchronize(gpu);
  is_locked = false;
  unlocked.notify_all();
}

int api(const std::function<void()>& body) try {
  const auto start = std::chrono::steady_clock::now();
  require(!is_forked_child(), kNotInitialized);
  std::unique_lock lock(big_lock);
  while (is_locked) unlocked.wait(big_lock);
  if (!owner) {
    list_devices();
    require(!visible.empty(), kNoDevice);
    start_device();
    owner = getpid();
  }
  body();
  lock.unlock();
  thread_local const bool is_main = gettid() == owner;
  if (is_main) {
    shared().counters[kRuntimeNanoseconds] += (std::chrono::steady_clock::now() - start).count();
  }
  return 0;
} catch (Error error) {
  if (error != kNotReady) last_error = error;
  return error;
}

int current_gpu() { return visible[ordinal]; }
int ordinal_of(int gpu) { return std::find(visible.begin(), visible.end(), gpu) - visible.begin(); }
bool is_initialised() { return owner; }
bool is_forked_child() { return owner && owner != getpid(); }

int gpu_of_kfd_id(u32 id) {
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    if (id == kFirstKfdId + kKfdIdStep * gpu) return gpu;
  }
  return -1;
}

API int hipInit(unsigned flags) {
  return api([&] { require(flags == 0); });
}

API int hipRuntimeGetVersion(int* version) {
  if (!version) return kInvalidValue;
  *version = kVersion;
  return 0;
}

API int hipDriverGetVersion(int* version) { return hipRuntimeGetVersion(version); }

API int hipGetDeviceCount(int* count) {
  if (!count) return kInvalidValue;
  *count = 0;
  return api([&] { *count = visible.size(); });
}

API int hipGetDevice(int* index) {
  return api([&] {
    require(index);
    *index = ordinal;
  });
}

API int hipSetDevice(int index) {
  return api([&] {
    gpu_at(index);
    ordinal = index;
  });
}

API int hipDeviceGetPCIBusId(char* text, int length, int index) {
  return api([&] {
    require(text && length > 0);
    require(snprintf(text, length, "0000:%02x:00.0", kBuses[gpu_at(index)]) < length);
  });
}

API int hipDeviceGetByPCIBusId(int* index, const char* text) {
  return api([&] {
    int domain, bus, device;
    require(index && text && sscanf(text, "%x:%x:%x", &domain, &bus, &device) == 3);
    const auto found =
        std::find_if(visible.begin(), visible.end(), [&](int gpu) { return kBuses[gpu] == bus; });
    require(found != visible.end() && domain == 0 && device == 0);
    *index = found - visible.begin();
  });
}

API int hipGetDevicePropertiesR0600(Properties* properties, int index) {
  return api([&] {
    require(properties);
    gpu_at(index);
    *properties = {"Simulated AMD Instinct MI300X", {}, {}, {}};
    snprintf(properties->arch, sizeof properties->arch, "%s:sramecc+:xnack-",
             option("ARCH", "gfx942").c_str());
  });
}

API int hipDeviceCanAccessPeer(int* can, int index, int peer) {
  return api([&] {
    require(can);
    *can = gpu_at(index) != gpu_at(peer);
  });
}

API int hipDeviceEnablePeerAccess(int peer, unsigned flags) {
  return api([&] {
    require(flags == 0);
    require(peer != ordinal, kInvalidDevice);
    const u32 bit = 1u << gpu_at(peer);
    require(!(shared().peers[current_gpu()].fetch_or(bit) & bit), kPeerAccessAlreadyEnabled);
  });
}

API int hipGetLastError() { return std::exchange(last_error, 0); }

API const char* hipGetErrorName(int error) {
#define X(name, code) \
  if (error == code) return "hipError" #name;
  SIMGPU_ERRORS(X)
#undef X
  return error ? "hipErrorUnknown" : "hipSuccess";
}

API const char* hipGetErrorString(int error) {
  if (error == kNoDevice) return "no ROCm-capable device is detected";
  if (error == kOutOfMemory) return "out of memory";
  if (error == kInvalidValue) return "invalid argument";
  return error ? hipGetErrorName(error) : "no error";
}

}  // namespace simgpu
