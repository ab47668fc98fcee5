// Preloaded into each rank. It redirects /dev/kfd and its part of sysfs, and remembers which
// memfd lies behind each shared mapping, so that hipHostRegister can pass it to the device.
//
// It runs inside allocators and before constructors, so it allocates nothing.
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <linux/fcntl.h>
#include <linux/mman.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#include <atomic>

// Declared here because libc's headers also declare, and sometimes rename, what is replaced below.
extern "C" long syscall(long, ...);
extern "C" int snprintf(char*, size_t, const char*, ...);

#define NEXT(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

namespace {

bool enabled(const char* name) {
  const char* value = getenv(name);
  return value && *value && strcmp(value, "0") != 0;
}

const char* after(const char* text, const char* prefix) {
  return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : nullptr;
}

bool is_kfd(const char* path) { return path && strcmp(path, "/dev/kfd") == 0; }

struct Redirected {
  char buffer[PATH_MAX];
  const char* path;

  explicit Redirected(const char* original) : path(original) {
    const char* home = getenv("SIMGPU_HOME");
    if (!path || !home) return;
    const char* arch = getenv("SIMGPU_ARCH");
    const char* variant = enabled("SIMGPU_NO_DEVICE")        ? "absent"
                          : enabled("SIMGPU_NO_ENGINE_MASK") ? "no-masks"
                                                             : "masks";
    const char *folder = "kfd", *rest;
    if (is_kfd(path)) {
      folder = "dev", rest = "/kfd";
    } else if ((rest = after(path, "/sys/bus/pci/devices"))) {
      if (!strstr(rest, "/xgmi_physical_id")) return;
      folder = "pci";
    } else if (!(rest = after(path, "/sys/devices/virtual/kfd")) &&
               !(rest = after(path, "/sys/class/kfd"))) {
      return;
    }
    snprintf(buffer, sizeof buffer, "%s/machines/%s-%s/%s%s", home, arch ? arch : "gfx942", variant,
             folder, rest);
    path = buffer;
  }
};

bool is_denied(const char* path) {
  if (!is_kfd(path) || !enabled("SIMGPU_KFD_DENIED")) return false;
  errno = EACCES;
  return true;
}

bool is_named(int fd, const char* prefix) {
  char link[32], name[64]{};
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  return syscall(SYS_readlink, link, name, sizeof name - 1) > 0 && after(name, prefix);
}

int open_file(int folder, const char* path, int flags, va_list rest) {
  if (is_denied(path)) return -1;
  if (is_kfd(path) && !enabled("SIMGPU_NO_DEVICE")) {
    return syscall(SYS_memfd_create, "simgpu-kfd", flags & O_CLOEXEC ? 1 : 0);
  }
  const int mode = flags & (O_CREAT | __O_TMPFILE) ? va_arg(rest, int) : 0;
  return syscall(SYS_openat, folder, Redirected(path).path, flags, mode);
}

struct SharedMapping {
  uint64_t start, bytes, offset;
  int fd;
};

constexpr int kMostMappings = 4096;
SharedMapping mappings[kMostMappings];
int mapping_count;
std::atomic_flag mappings_busy = ATOMIC_FLAG_INIT;

struct MappingsLock {
  MappingsLock() {
    while (mappings_busy.test_and_set()) syscall(SYS_sched_yield);
  }
  ~MappingsLock() { mappings_busy.clear(); }
};

void forget(uint64_t start, uint64_t bytes) {
  if (!__atomic_load_n(&mapping_count, __ATOMIC_RELAXED)) return;
  MappingsLock lock;
  for (int i = mapping_count - 1; i >= 0; --i) {
    if (mappings[i].start < start || mappings[i].start + mappings[i].bytes > start + bytes)
      continue;
    syscall(SYS_close, mappings[i].fd);
    mappings[i] = mappings[--mapping_count];
  }
}

uint64_t whole_pages(uint64_t bytes) { return (bytes + 4095) / 4096 * 4096; }

}  // namespace

#define OPEN(name, folder, ...)                                       \
  extern "C" int name(__VA_ARGS__ const char* path, int flags, ...) { \
    va_list rest;                                                     \
    va_start(rest, flags);                                            \
    const int fd = open_file(folder, path, flags, rest);              \
    va_end(rest);                                                     \
    return fd;                                                        \
  }

OPEN(open, AT_FDCWD, )
OPEN(open64, AT_FDCWD, )
OPEN(openat, folder, int folder, )
OPEN(openat64, folder, int folder, )

#define REDIRECT(result, name, parameters, ...) \
  extern "C" result name parameters {           \
    static const auto next = NEXT(name);        \
    return next(__VA_ARGS__);                   \
  }

REDIRECT(void*, opendir, (const char* path), Redirected(path).path)
REDIRECT(void*, fopen, (const char* path, const char* mode), Redirected(path).path, mode)
REDIRECT(void*, fopen64, (const char* path, const char* mode), Redirected(path).path, mode)
REDIRECT(int, stat, (const char* path, void* out), Redirected(path).path, out)
REDIRECT(int, stat64, (const char* path, void* out), Redirected(path).path, out)
REDIRECT(int, lstat, (const char* path, void* out), Redirected(path).path, out)
REDIRECT(int, lstat64, (const char* path, void* out), Redirected(path).path, out)
// What programs built against a glibc older than 2.33 call.
REDIRECT(int, __xstat64, (int abi, const char* path, void* out), abi, Redirected(path).path, out)
REDIRECT(int, __lxstat64, (int abi, const char* path, void* out), abi, Redirected(path).path, out)

extern "C" int access(const char* path, int mode) {
  if (mode != 0 && is_denied(path)) return -1;
  return syscall(SYS_access, Redirected(path).path, mode);
}

extern "C" int ioctl(int fd, unsigned long request, void* argument) {
  if ((request >> 8 & 0xFF) != 'K' || !is_named(fd, "/memfd:simgpu-kfd")) {
    return syscall(SYS_ioctl, fd, request, argument);
  }
  static const auto serve = [] {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/lib/libamdhip64.so", getenv("SIMGPU_HOME"));
    void* function = dlsym(dlopen(path, RTLD_NOW), "simgpu_kfd_request");
    return reinterpret_cast<int (*)(uint32_t, void*)>(function);
  }();
  const int error = serve(request, argument);
  if (error) errno = error;
  return error ? -1 : 0;
}

extern "C" void* mmap(void* wanted, size_t bytes, int protection, int flags, int fd, long offset) {
  const bool shared = fd >= 0 && flags & MAP_SHARED;
  if (shared && is_named(fd, "/memfd:simgpu-kfd")) {
    errno = ENODEV;
    return reinterpret_cast<void*>(-1);
  }
  const long start = syscall(SYS_mmap, wanted, bytes, protection, flags, fd, offset);
  if (start != -1) forget(start, whole_pages(bytes));
  if (start != -1 && shared && is_named(fd, "/memfd:") && !is_named(fd, "/memfd:simgpu")) {
    MappingsLock lock;
    if (mapping_count < kMostMappings) {
      const int kept = syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, 3);
      mappings[mapping_count++] = {uint64_t(start), whole_pages(bytes), uint64_t(offset), kept};
    }
  }
  return reinterpret_cast<void*>(start);
}

extern "C" void* mmap64(void*, size_t, int, int, int, long) __attribute__((alias("mmap")));

extern "C" int munmap(void* start, size_t bytes) {
  forget(uint64_t(start), whole_pages(bytes));
  return syscall(SYS_munmap, start, bytes);
}

extern "C" int simgpu_file_behind(uint64_t start, uint64_t bytes, uint64_t* offset) {
  MappingsLock lock;
  for (int i = mapping_count - 1; i >= 0; --i) {
    if (start < mappings[i].start || start + bytes > mappings[i].start + mappings[i].bytes)
      continue;
    *offset = mappings[i].offset + start - mappings[i].start;
    return mappings[i].fd;
  }
  return -1;
}
