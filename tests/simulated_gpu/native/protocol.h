// What a rank and its device process share: requests over sockets, and one page of counters.
#pragma once

#include <sys/socket.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>

#include "kernel_abi.h"

namespace simgpu {

using u32 = uint32_t;
using u64 = uint64_t;

constexpr int kGpus = 8, kEngines = 16, kQueuesPerEngine = 8, kAnyGpu = -1;
constexpr u64 kPage = 4096, kDoorbellBytes = 8192, kArgumentBytes = 4096;
constexpr u64 kApertureBytes = u64{64} << 30;
constexpr int kControlFd = 3;  // in the device process

// In the order of COUNTERS in __init__.py.
enum Counter {
  kKernelLaunches,
  kPackets,
  kRuntimeCopies,
  kLiveQueues,
  kIpcMappings,
  kLiveAllocations,
  kPeerBytesIntoCached,
  kRoundTrips,
  kBusyEngines,
  kRuntimeNanoseconds,
  kCounters
};

struct Shared {
  std::atomic<int64_t> counters[kCounters];
  std::atomic<u32> peers[kGpus];  // the rank writes: a bit for each GPU that this one may reach
};

enum class Verb { kStart, kChannel, kMap, kUnmap, kLoad, kFind, kLaunch, kCreate, kDestroy };

struct Mapping {
  u64 address, bytes, offset;
  int gpu;
  bool peers_cached, doorbells, is_imported;
};

struct QueueSpec {
  u64 ring, bytes, wptr, rptr;
  int gpu, engine;
};

struct Launch {
  u64 entry;
  Dim3 grid, block;
};

struct Request {
  Verb verb;
  union {
    u64 handle;
    Mapping mapping;
    QueueSpec queue;
    Launch launch;
  };
  alignas(64) char data[kArgumentBytes];  // a kernel's name or its arguments
};

struct Reply {
  int error;  // an errno
  u64 handle, doorbell;
  Layout layout;
};

inline std::string option(const char* name, const char* otherwise = "") {
  const char* value = getenv((std::string("SIMGPU_") + name).c_str());
  return value && *value ? value : otherwise;
}

inline bool enabled(const char* name) { return option(name, "0") != "0"; }

inline u64 whole_pages(u64 bytes) { return (bytes + kPage - 1) / kPage * kPage; }

template <class T = char>
T* at(u64 address) {
  return reinterpret_cast<T*>(address);
}

inline bool send_request(int socket, const Request& request, int fd) {
  iovec part{const_cast<Request*>(&request), sizeof request};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof fd)]{};
  msghdr message{nullptr, 0, &part, 1, control, fd < 0 ? 0 : sizeof control, 0};
  if (cmsghdr* header = CMSG_FIRSTHDR(&message)) {
    *header = {CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &fd, sizeof fd);
  }
  return sendmsg(socket, &message, MSG_NOSIGNAL) > 0;
}

inline bool receive_request(int socket, Request& request, int& fd) {
  iovec part{&request, sizeof request};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof fd)];
  msghdr message{nullptr, 0, &part, 1, control, sizeof control, 0};
  if (recvmsg(socket, &message, 0) <= 0) return false;
  fd = -1;
  if (cmsghdr* header = CMSG_FIRSTHDR(&message)) memcpy(&fd, CMSG_DATA(header), sizeof fd);
  return true;
}

}  // namespace simgpu
