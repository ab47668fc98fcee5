// The requests of /dev/kfd. They live with the runtime because the two share one address space.
#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "runtime.h"

namespace simgpu {
namespace {

constexpr u32 kVram = 1, kGtt = 2, kDoorbell = 8, kKinds = 0x1F, kWritable = 1u << 31;
constexpr u32 kSdma = 1, kSdmaXgmi = 3, kSdmaByEngine = 4, kGeneralEngines = 2;

struct Version {
  u32 major, minor;
};

struct CreateQueue {
  u64 ring, wptr, rptr, doorbell_offset;
  u32 ring_bytes, gpu_id, type, percentage, priority, queue_id;
  u64 compute_only[4];
  u32 engine, pad;
};

struct Alloc {
  u64 address, bytes, handle, mmap_offset;
  u32 gpu_id, flags;
};

struct Map {
  u64 handle;
  const u32* gpu_ids;
  u32 count, done;
};

struct Buffer {
  u64 address, bytes;
  int gpu;
  u32 flags;
  int fd;
  u32 mapped_on = 0;  // a bit for each GPU
};

auto& buffers = immortal<std::map<u64, Buffer>>();  // by handle
auto& queues = immortal<std::map<u32, QueueSpec>>();
u64 last_handle;

u32 minor_version() { return std::stoul(option("KFD_MINOR", "17")); }

const Buffer* mapped_buffer(u64 address, int gpu) {
  for (const auto& [handle, buffer] : buffers) {
    if (address - buffer.address < buffer.bytes && buffer.mapped_on >> gpu & 1) return &buffer;
  }
  return nullptr;
}

int allocate(Alloc& args) {
  const int gpu = gpu_of_kfd_id(args.gpu_id);
  const u32 kind = args.flags & kKinds;
  if (gpu < 0 || !args.bytes || !args.address || args.address % kPage) return EINVAL;
  if (kind != kVram && kind != kGtt && kind != kDoorbell) return EINVAL;
  if (kind == kDoorbell && args.bytes != kDoorbellBytes) return EINVAL;
  const u64 bytes = whole_pages(args.bytes);
  for (const auto& [handle, other] : buffers) {
    if (args.address < other.address + other.bytes && other.address < args.address + bytes) {
      return EADDRINUSE;
    }
  }
  const int fd = new_memory_file(bytes);
  if (kind != kDoorbell) {
    void* memory = mmap(nullptr, bytes, PROT_WRITE, MAP_SHARED, fd, 0);
    fill_with_garbage(static_cast<char*>(memory), bytes);
    munmap(memory, bytes);
  }
  args.handle = u64{args.gpu_id} << 32 | ++last_handle;
  args.mmap_offset = last_handle << 32;
  buffers[args.handle] = {args.address, bytes, gpu, args.flags, fd};
  return 0;
}

int free_buffer(u64 handle) {
  if (!buffers.count(handle)) return EINVAL;
  if (buffers[handle].mapped_on) return EBUSY;
  close(buffers.extract(handle).mapped().fd);
  return 0;
}

bool is_in_use(const Buffer& buffer) {
  for (const auto& [id, queue] : queues) {
    for (u64 address : {queue.ring, queue.wptr, queue.rptr}) {
      if (address - buffer.address < buffer.bytes) return true;
    }
  }
  return false;
}

int change_mapping(Map& args, bool map) {
  if (!buffers.count(args.handle) || !args.count || args.done > args.count) return EINVAL;
  if (!args.gpu_ids) return EFAULT;
  Buffer& buffer = buffers[args.handle];
  if (!map && is_in_use(buffer)) return EBUSY;
  for (; args.done < args.count; ++args.done) {
    const int gpu = gpu_of_kfd_id(args.gpu_ids[args.done]);
    if (gpu < 0) return EINVAL;
    const u32 before = buffer.mapped_on;
    buffer.mapped_on = map ? before | 1u << gpu : before & ~(1u << gpu);
    if (before && !buffer.mapped_on) ask(Verb::kUnmap, buffer.address);
    if (!before && buffer.mapped_on) {
      const bool doorbells = buffer.flags & kDoorbell;
      Request request{Verb::kMap, {}, {}};
      request.mapping = {buffer.address, buffer.bytes, 0, buffer.gpu, false, doorbells, false};
      ask(request, buffer.fd);
    }
  }
  return 0;
}

int create_queue(CreateQueue& args) {
  const int gpu = gpu_of_kfd_id(args.gpu_id);
  if (gpu < 0 || (args.percentage & 0xFF) > 100 || args.priority > 15) return EINVAL;
  if (args.ring_bytes < 1024 || args.ring_bytes & (args.ring_bytes - 1)) return EINVAL;
  u32 first = 0, end = kGeneralEngines;
  if (args.type == kSdmaByEngine && minor_version() >= 17) {
    if (args.engine >= kEngines) return EINVAL;
    first = args.engine, end = first + 1;
  } else if (args.type == kSdmaXgmi) {
    first = kGeneralEngines, end = kEngines;
  } else if (args.type != kSdma) {
    return 524;  // the kernel's ENOTSUPP
  }
  const Buffer* ring = mapped_buffer(args.ring, gpu);
  if (!ring || ring->address != args.ring || ring->bytes != args.ring_bytes) return EINVAL;
  for (u64 address : {args.wptr, args.rptr}) {
    const Buffer* page = mapped_buffer(address, gpu);
    if (!page || page->bytes != kPage || address % 8 || !(page->flags & kWritable)) return EINVAL;
  }
  for (u32 engine = first; engine < end; ++engine) {
    Request request{Verb::kCreate, {}, {}};
    request.queue = {args.ring, args.ring_bytes, args.wptr, args.rptr, gpu, int(engine)};
    const Reply reply = ask(request);
    if (reply.error) continue;
    args.queue_id = reply.handle;
    args.doorbell_offset = u64{3} << 62 | u64{args.gpu_id} << 46 | reply.doorbell;
    queues[args.queue_id] = request.queue;
    ++shared().counters[kLiveQueues];
    return 0;
  }
  return ENOMEM;
}

int destroy_queue(u32 id) {
  if (!queues.erase(id)) return EINVAL;
  ask(Verb::kDestroy, id);
  --shared().counters[kLiveQueues];
  return 0;
}

}  // namespace

bool is_kfd_buffer(u64 address) {
  for (const auto& [handle, buffer] : buffers) {
    if (address - buffer.address < buffer.bytes) return true;
  }
  return false;
}

// Returns an errno.
API int simgpu_kfd_request(u32 request, void* args) {
  if (is_forked_child()) return EBADF;
  if (!args) return EFAULT;
  if (request == 0x80084B01) {
    *static_cast<Version*>(args) = {1, minor_version()};
    return 0;
  }
  if (!is_initialised()) return ENODEV;  // nobody has acquired the GPU's address space
  std::lock_guard lock(big_lock);
  switch (request) {
    case 0xC0604B02:
      return create_queue(*static_cast<CreateQueue*>(args));
    case 0xC0084B03:
      return destroy_queue(*static_cast<u32*>(args));
    case 0x40084B15:
      return EBUSY;  // ACQUIRE_VM, which HIP has done
    case 0xC0284B16:
      return allocate(*static_cast<Alloc*>(args));
    case 0x40084B17:
      return free_buffer(*static_cast<u64*>(args));
    case 0xC0184B18:
      return change_mapping(*static_cast<Map*>(args), true);
    case 0xC0184B19:
      return change_mapping(*static_cast<Map*>(args), false);
    default:
      return EINVAL;
  }
}

}  // namespace simgpu
