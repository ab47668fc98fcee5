// The parts of the device process.
#pragma once

#include "protocol.h"

namespace simgpu {

extern Shared* shared;

[[noreturn]] void fault(const char* what, const char* detail);

void run_grid(const Launch& launch, const char* arguments);

Reply map_memory(const Mapping& mapping, int fd);
void unmap_memory(u64 address);
Reply create_queue(const QueueSpec& spec);
void destroy_queue(u64 id);

// A store cannot wake a thread, so doorbells are polled, but only while a kernel may ring one.
void serve_engines();
void count_running_kernels(int change);
void nudge_engines();

}  // namespace simgpu
