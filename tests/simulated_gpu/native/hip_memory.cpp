// Allocations and IPC. Device addresses come from an aperture that the rank itself cannot touch.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>

#include "runtime.h"

namespace simgpu {
namespace {

constexpr u64 kTotalBytes = u64{48} << 30, kGarbageBytes = 4 << 20;
constexpr u64 kHandleMagic = 0x5349'4D00'4950'4300;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;

struct IpcHandle {
  u64 magic, rank, device, fd, inode, bytes, cached, unused;
};

using Allocations = std::map<u64, std::shared_ptr<Allocation>>;
Allocations& allocations = immortal<Allocations>();
Allocations& registered = immortal<Allocations>();  // by host address

// It differs between ranks, so that a peer's address is of no use without IPC.
u64 aperture() {
  static const u64 start = [] {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    for (u64 zone : {3, 4, 1}) {  // a library may have chosen an address there too
      char* wanted = at((zone << 44) + getpid() % 251 * kApertureBytes);
      if (mmap(wanted, kApertureBytes, PROT_NONE, flags, -1, 0) == wanted) return u64(wanted);
    }
    fault("no aperture");
  }();
  return start;
}

u64 free_address(u64 bytes) {
  u64 address = aperture();
  for (const auto& [start, allocation] : allocations) {
    if (address + bytes + kPage <= start) break;
    address = start + whole_pages(allocation->bytes) + kPage;
  }
  require(address + bytes <= aperture() + kApertureBytes, kOutOfMemory);
  return address;
}

u64 free_bytes() {
  u64 left = kTotalBytes;
  for (const auto& [start, each] : allocations) {
    if (each->kind == Allocation::kDevice && each->gpu == current_gpu()) left -= each->bytes;
  }
  return left;
}

u64 inode_of(int fd) {
  struct stat status;
  return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

Counter counter_of(Allocation::Kind kind) {
  return kind == Allocation::kImported ? kIpcMappings : kLiveAllocations;
}

std::shared_ptr<Allocation> add(Allocation::Kind kind, u64 bytes, bool cached, int fd,
                                u64 offset = 0) {
  const int gpu = kind == Allocation::kDevice ? current_gpu() : kAnyGpu;
  std::shared_ptr<Allocation> made(new Allocation{kind, free_address(bytes), bytes, gpu, cached});
  made->alias = static_cast<char*>(mmap(nullptr, bytes, kReadWrite, MAP_SHARED, fd, offset));
  require(made->alias != MAP_FAILED, kOutOfMemory);
  made->inode = inode_of(fd);
  Request request{Verb::kMap, {}, {}};
  request.mapping = {
      made->address,          bytes, offset, gpu, cached && kind == made->kImported, false,
      kind == made->kImported};
  made->device_fd = ask(request, fd).handle;
  ++shared().counters[counter_of(kind)];
  return allocations[made->address] = made;
}

std::shared_ptr<Allocation> find(const Allocations& table, const void* pointer) {
  auto after = table.upper_bound(u64(pointer));
  if (after == table.begin()) return nullptr;
  const auto& [start, allocation] = *--after;
  return u64(pointer) - start < allocation->bytes ? allocation : nullptr;
}

void release(const void* pointer, Allocation::Kind kind, Error otherwise = kInvalidValue) {
  refuse_during_capture();
  synchronize(kAnyGpu);
  Allocations& table = kind == Allocation::kRegistered ? registered : allocations;
  const auto entry = table.find(u64(pointer));
  require(entry != table.end() && entry->second->kind == kind, otherwise);
  const auto allocation = entry->second;
  allocation->freed = true;
  ask(Verb::kUnmap, allocation->address);
  if (kind == Allocation::kPinned) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    mmap(at(allocation->address), allocation->bytes, PROT_NONE, flags, -1, 0);
  }
  registered.erase(allocation->host);
  allocations.erase(allocation->address);
  --shared().counters[counter_of(kind)];
}

int allocate(void** pointer, u64 bytes, Allocation::Kind kind, bool cached) {
  return api([&] {
    require(pointer);
    refuse_during_capture();
    *pointer = nullptr;
    if (bytes == 0) return;
    require(bytes <= free_bytes(), kOutOfMemory);
    const File file(new_memory_file(whole_pages(bytes)));
    const auto made = add(kind, bytes, cached, file.fd);
    fill_with_garbage(made->alias, bytes);
    if (kind == Allocation::kPinned) made->host = made->address;
    if (kind == Allocation::kPinned) {
      mmap(at(made->address), bytes, kReadWrite, MAP_SHARED | MAP_FIXED, file.fd, 0);
    }
    *pointer = at(made->address);
  });
}

}  // namespace

Allocation::~Allocation() { munmap(alias, bytes); }

// Only both ends of a large allocation, since fresh shared pages are slow.
void fill_with_garbage(char* memory, u64 bytes) {
  const u64 part = std::min(bytes, kGarbageBytes);
  memset(memory, 0xCD, part);
  memset(memory + bytes - part, 0xCD, part);
}

char* Span::reach() const {
  if (allocation && allocation->freed) fault("Memory access fault by GPU: a copy of freed memory");
  return start;
}

Span resolve(const void* pointer, u64 bytes) {
  u64 offset;
  auto allocation = find(allocations, pointer);
  if (allocation) {
    offset = u64(pointer) - allocation->address;
  } else if ((allocation = find(registered, pointer))) {
    offset = u64(pointer) - allocation->host;
  } else {
    require(pointer && u64(pointer) - aperture() >= kApertureBytes && !is_kfd_buffer(u64(pointer)));
    return {nullptr, at(u64(pointer))};
  }
  require(bytes <= allocation->bytes - offset);
  return {allocation, allocation->alias + offset};
}

API int hipMalloc(void** pointer, size_t bytes) {
  return allocate(pointer, bytes, Allocation::kDevice, true);
}

API int hipExtMallocWithFlags(void** pointer, size_t bytes, unsigned flags) {
  if (flags > 4 || (flags == 2 && bytes != 8)) return api([] { throw kInvalidValue; });
  return allocate(pointer, bytes, Allocation::kDevice, flags == 0 || flags == 4);
}

API int hipHostMalloc(void** pointer, size_t bytes, unsigned flags) {
  if (flags >> 30 == 3) return api([] { throw kInvalidValue; });  // coherent, and also not
  return allocate(pointer, bytes, Allocation::kPinned, false);
}

API int hipFree(void* pointer) {
  return api([&] {
    if (pointer) release(pointer, Allocation::kDevice);
  });
}

API int hipHostFree(void* pointer) {
  return api([&] {
    if (pointer) release(pointer, Allocation::kPinned);
  });
}

API int hipMemGetInfo(size_t* free, size_t* total) {
  return api([&] {
    if (free) *free = free_bytes();
    if (total) *total = kTotalBytes;
  });
}

API int hipHostRegister(void* pointer, size_t bytes, unsigned flags) {
  return api([&] {
    refuse_during_capture();
    require(pointer && bytes && flags < 16 && !find(allocations, pointer));
    const auto next = registered.lower_bound(u64(pointer));
    const bool covers_next = next != registered.end() && next->first - u64(pointer) < bytes;
    require(!find(registered, pointer) && !covers_next, kHostMemoryAlreadyRegistered);
    const auto file_behind =
        reinterpret_cast<int (*)(void*, u64, u64*)>(dlsym(RTLD_DEFAULT, "simgpu_file_behind"));
    u64 offset;
    const int fd = file_behind ? file_behind(pointer, bytes, &offset) : -1;
    require(fd >= 0 && u64(pointer) % kPage == 0, kNotSupported);
    const auto made = add(Allocation::kRegistered, bytes, false, fd, offset);
    made->host = u64(pointer);
    registered[made->host] = made;
  });
}

API int hipHostUnregister(void* pointer) {
  return api([&] { release(pointer, Allocation::kRegistered, kHostMemoryNotRegistered); });
}

API int hipHostGetDevicePointer(void** device, void* host, unsigned flags) {
  return api([&] {
    const Span span = resolve(host, 1);
    require(device && flags == 0 && span.allocation && span.allocation->host);
    *device = at(span.allocation->address + (span.start - span.allocation->alias));
  });
}

API int hipMemGetAddressRange(void** base, size_t* bytes, void* pointer) {
  return api([&] {
    const auto allocation = find(allocations, pointer);
    require(bool(allocation), kNotFound);
    if (base) *base = at(allocation->address);
    if (bytes) *bytes = allocation->bytes;
  });
}

struct PointerAttributes {
  int type, device;
  const void *on_device, *on_host;
  int is_managed;
  unsigned flags;
};

API int hipPointerGetAttributes(PointerAttributes* attributes, const void* pointer) {
  return api([&] {
    const auto found = resolve(pointer, 0).allocation;
    const int type = !found ? 0 : found->host ? 1 : 2;  // unregistered, host or device
    const int device = found && found->gpu != kAnyGpu ? found->gpu : current_gpu();
    *attributes = {
        type, ordinal_of(device), type ? pointer : nullptr, type == 2 ? nullptr : pointer, 0, 0};
  });
}

API int hipIpcGetMemHandle(IpcHandle* handle, void* pointer) {
  return api([&] {
    const auto found = find(allocations, pointer);
    require(handle && found && found->kind == Allocation::kDevice && !enabled("NO_IPC"));
    *handle = {kHandleMagic, u64(getpid()), u64(device_pid()), u64(found->device_fd),
               found->inode, found->bytes,  found->cached,     0};
  });
}

API int hipIpcOpenMemHandle(void** pointer, IpcHandle handle, unsigned flags) {
  return api([&] {
    refuse_during_capture();
    require(pointer && flags == 1 && handle.magic == kHandleMagic);
    require(handle.rank != u64(getpid()), kInvalidContext);
    const auto path = "/proc/" + std::to_string(handle.device) + "/fd/" + std::to_string(handle.fd);
    const File file(open(path.c_str(), O_RDWR | O_CLOEXEC));
    require(file.fd >= 0 && inode_of(file.fd) == handle.inode, kInvalidDevicePointer);
    *pointer = at(add(Allocation::kImported, handle.bytes, handle.cached, file.fd)->address);
  });
}

API int hipIpcCloseMemHandle(void* pointer) {
  return api([&] { release(pointer, Allocation::kImported); });
}

}  // namespace simgpu
