// The boundary between a compiled kernel and the device process. It includes nothing.
#pragma once

namespace simgpu {

constexpr unsigned kMostArguments = 64;

struct Dim3 {
  unsigned x, y, z;
};

struct Place {
  Dim3 thread, block, block_size, grid_size;
};

struct Layout {
  unsigned count, bytes;
  unsigned short offsets[kMostArguments], sizes[kMostArguments];
};

struct Entry {
  Layout layout;
  void (*run)(const char* arguments);
};

}  // namespace simgpu

extern "C" const simgpu::Place* simgpu_place();
extern "C" void simgpu_barrier();
