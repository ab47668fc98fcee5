// Code objects and kernel launches.
#include <unistd.h>

#include <list>
#include <set>

#include "runtime.h"

namespace simgpu {
namespace {

// As compiler.py writes it. A shared library for the host follows.
struct CodeHeader {
  char magic[8], arch[48];
  u64 bytes;
};

struct Module;

struct Function {
  Module* module;
  u64 entry;
  Layout layout;
  bool is_loaded = !enabled("LAZY_LOADING");
};

// Never freed, so that work still queued can see that its module has gone.
struct Module {
  u64 library;
  int gpu;
  std::list<Function> functions{};
  std::atomic<bool> unloaded{false};
};

auto& modules = immortal<std::set<Module*>>();
auto& functions = immortal<std::set<Function*>>();

void copy_arguments(char* into, const Layout& layout, void** parameters, void** extra) {
  require(!(parameters && extra) && layout.bytes <= kArgumentBytes);
  if (extra) {
    require(u64(extra[0]) == 1 && u64(extra[2]) == 2 && u64(extra[4]) == 3);
    require(*static_cast<size_t*>(extra[3]) >= layout.bytes);
    memcpy(into, extra[1], layout.bytes);
    return;
  }
  for (u32 i = 0; i < layout.count; ++i) {
    require(parameters && parameters[i]);
    memcpy(into + layout.offsets[i], parameters[i], layout.sizes[i]);
  }
}

}  // namespace

API int hipModuleLoadData(void** module, const char* image) {
  return api([&] {
    require(module && image);
    refuse_during_capture();
    require(strncmp(image, "SIMGPU1", 8) == 0, kInvalidImage);
    CodeHeader header;
    memcpy(&header, image, sizeof header);
    require(header.arch == option("ARCH", "gfx942"), kNoBinaryForGpu);
    synchronize(current_gpu());
    const File file(new_memory_file(0));
    require(write(file.fd, image + sizeof header, header.bytes) == ssize_t(header.bytes),
            kInvalidImage);
    const u64 library = ask(Verb::kLoad, 0, file.fd).handle;
    require(library, kInvalidImage);
    *module = *modules.insert(new Module{library, current_gpu()}).first;
  });
}

API int hipModuleUnload(void* handle) {
  return api([&] {
    Module* module = static_cast<Module*>(handle);
    refuse_during_capture();
    require(modules.erase(module), kInvalidHandle);
    for (Function& function : module->functions) functions.erase(&function);
    synchronize(module->gpu);
    module->unloaded = true;
  });
}

API int hipModuleGetFunction(void** function, void* handle, const char* name) {
  return api([&] {
    Module* module = static_cast<Module*>(handle);
    require(function && name);
    require(modules.count(module), kInvalidHandle);
    Request request{Verb::kFind, {module->library}, {}};
    snprintf(request.data, sizeof request.data, "simgpu_entry_%s", name);
    const Reply reply = ask(request);
    require(reply.handle, kNotFound);
    module->functions.push_back({module, reply.handle, reply.layout});
    *function = *functions.insert(&module->functions.back()).first;
  });
}

API int hipModuleLaunchKernel(void* handle, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x,
                              u32 block_y, u32 block_z, u32 shared_bytes, Stream* stream,
                              void** parameters, void** extra) {
  return api([&] {
    Function* function = static_cast<Function*>(handle);
    require(functions.count(function), kInvalidHandle);
    const Module* module = function->module;
    require(module->gpu == gpu_of(stream), kInvalidDevice);
    const u64 threads = u64{block_x} * block_y * block_z;
    require(grid_x && grid_y && grid_z && threads && shared_bytes <= 64 << 10);
    require(threads <= 1024, kInvalidConfiguration);
    if (!function->is_loaded) synchronize_with_runtime_locked(module->gpu);
    function->is_loaded = true;
    const auto request = std::make_shared<Request>();
    request->verb = Verb::kLaunch;
    request->launch = {function->entry, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}};
    copy_arguments(request->data, function->layout, parameters, extra);
    enqueue(stream, [=] {
      if (module->unloaded) fault("Memory access fault by GPU: a kernel of an unloaded module");
      ++shared().counters[kKernelLaunches];
      run_kernel(*request);
    });
  });
}

}  // namespace simgpu
