// The parts of the simulated libamdhip64.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "protocol.h"

#define API extern "C" __attribute__((visibility("default")))

namespace simgpu {

#define SIMGPU_ERRORS(X)              \
  X(InvalidValue, 1)                  \
  X(OutOfMemory, 2)                   \
  X(NotInitialized, 3)                \
  X(InvalidConfiguration, 9)          \
  X(InvalidDevicePointer, 17)         \
  X(InvalidMemcpyDirection, 21)       \
  X(NoDevice, 100)                    \
  X(InvalidDevice, 101)               \
  X(InvalidImage, 200)                \
  X(InvalidContext, 201)              \
  X(NoBinaryForGpu, 209)              \
  X(InvalidHandle, 400)               \
  X(IllegalState, 401)                \
  X(NotFound, 500)                    \
  X(NotReady, 600)                    \
  X(PeerAccessAlreadyEnabled, 704)    \
  X(HostMemoryAlreadyRegistered, 712) \
  X(HostMemoryNotRegistered, 713)     \
  X(NotSupported, 801)                \
  X(StreamCaptureUnsupported, 900)    \
  X(StreamCaptureInvalidated, 901)    \
  X(StreamCaptureUnmatched, 903)      \
  X(StreamCaptureUnjoined, 904)       \
  X(StreamCaptureIsolation, 905)      \
  X(StreamCaptureImplicit, 906)       \
  X(CapturedEvent, 907)               \
  X(StreamCaptureWrongThread, 908)

#define X(name, code) k##name = code,
enum Error { SIMGPU_ERRORS(X) };
#undef X

inline void require(bool condition, Error otherwise = kInvalidValue) {
  if (!condition) throw otherwise;
}

// Never destroyed, because the queues' threads outlive static destructors.
template <class T>
T& immortal() {
  return *new T;
}

// Runs the body of a HIP call under the runtime's one lock, which waits release.
int api(const std::function<void()>& body);
extern std::mutex& big_lock;

int current_gpu();  // in KFD's order
int ordinal_of(int gpu);
int gpu_of_kfd_id(u32 id);
bool is_initialised();
bool is_forked_child();
Shared& shared();

void start_device();
int device_pid();
Reply ask(const Request& request, int fd = -1);
Reply ask(Verb verb, u64 handle, int fd = -1);
void run_kernel(const Request& request);  // blocks, on the calling thread's own channel
[[noreturn]] void fault(const char* what);

struct File {
  int fd;
  explicit File(int fd) : fd(fd) {}
  File(const File&) = delete;
  ~File();
};
int new_memory_file(u64 bytes);
void fill_with_garbage(char* memory, u64 bytes);

struct Allocation {
  enum Kind { kDevice, kImported, kPinned, kRegistered } kind;
  u64 address, bytes;
  int gpu;
  bool cached;
  char* alias = nullptr;  // where the runtime's own copies reach it
  u64 host = 0;           // where the program does, if it can
  u64 inode = 0;
  int device_fd = -1;
  std::atomic<bool> freed{false};
  ~Allocation();
};

// One end of a copy. Pageable host memory has no allocation.
struct Span {
  std::shared_ptr<Allocation> allocation;
  char* start;
  char* reach() const;
  bool on_device() const { return allocation && !allocation->host; }
};
Span resolve(const void* pointer, u64 bytes);
bool is_kfd_buffer(u64 address);

struct Stream;
using Work = std::function<void()>;
void enqueue(Stream* handle, Work work, bool wait = false, bool is_copy = false);
int gpu_of(Stream* handle);
void refuse_during_capture();
void synchronize(int gpu);
void synchronize_with_runtime_locked(int gpu);  // other threads' calls wait meanwhile

}  // namespace simgpu
