// Runs a kernel's threads. They run one after another until one waits: only then does the next
// thread get a fiber of its own, and the next block a host thread of its own.
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "device.h"

namespace simgpu {
namespace {

constexpr size_t kStackBytes = 256 << 10, kResidentBlocks = 64;
constexpr u64 kEagerPolls = 2000;

u64 volume(Dim3 size) { return u64{size.x} * size.y * size.z; }

Dim3 position(u64 index, Dim3 size) {
  return {u32(index % size.x), u32(index / size.x % size.y), u32(index / size.x / size.y)};
}

struct Grid {
  const Launch& launch;
  const char* arguments;
  std::atomic<u64> next_block{0};
  std::mutex mutex{};
  std::list<std::thread> helpers{};
};

struct Fiber {
  ucontext_t context;
  Place place;
  bool at_barrier, finished;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

struct Block {
  Grid& grid;
  u64 index, next_thread = 0, polls = 0;
  Fiber* running = nullptr;
  ucontext_t scheduler{};
};

thread_local Block* block;
thread_local std::list<Fiber> spare_fibers;

void run_threads() {
  Fiber& fiber = *block->running;
  const Launch& launch = block->grid.launch;
  while (block->next_thread < volume(launch.block)) {
    fiber.place = {position(block->next_thread++, launch.block),
                   position(block->index, launch.grid), launch.block, launch.grid};
    at<Entry>(launch.entry)->run(block->grid.arguments);
  }
  fiber.finished = true;
}

void add_fiber(std::list<Fiber>& fibers) {
  if (spare_fibers.empty()) spare_fibers.emplace_back();
  fibers.splice(fibers.end(), spare_fibers, spare_fibers.begin());
  Fiber& fiber = fibers.back();
  fiber.at_barrier = fiber.finished = false;
  getcontext(&fiber.context);
  fiber.context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  fiber.context.uc_link = &block->scheduler;
  makecontext(&fiber.context, run_threads, 0);
}

void resume(Fiber& fiber) {
  block->running = &fiber;
  swapcontext(&block->scheduler, &fiber.context);
}

void run_blocks(Grid& grid);

void let_others_run(Grid& grid) {
  if (grid.next_block < volume(grid.launch.grid)) {
    std::lock_guard lock(grid.mutex);
    if (grid.helpers.size() < kResidentBlocks) grid.helpers.emplace_back([&] { run_blocks(grid); });
  }
  nudge_engines();
  if (++block->polls < kEagerPolls) {
    syscall(SYS_sched_yield);
  } else {
    usleep(50);
  }
}

void run_block() {
  std::list<Fiber> fibers;
  while (block->next_thread < volume(block->grid.launch.block)) {
    add_fiber(fibers);
    resume(fibers.back());
  }
  for (;;) {
    bool polling = false, alive = false;
    for (Fiber& fiber : fibers) {
      alive |= !fiber.finished;
      polling |= !fiber.finished && !fiber.at_barrier;
    }
    if (!alive) break;
    if (polling) let_others_run(block->grid);
    for (Fiber& fiber : fibers) {
      if (!polling) fiber.at_barrier = false;
      if (!fiber.finished && !fiber.at_barrier) resume(fiber);
    }
  }
  spare_fibers.splice(spare_fibers.end(), fibers);
}

void run_blocks(Grid& grid) {
  for (u64 index; (index = grid.next_block++) < volume(grid.launch.grid);) {
    Block current{grid, index};
    block = &current;
    run_block();
    block = nullptr;
  }
}

}  // namespace

void run_grid(const Launch& launch, const char* arguments) {
  Grid grid{launch, arguments};
  run_blocks(grid);
  std::unique_lock lock(grid.mutex);
  for (std::thread& helper : grid.helpers) {
    lock.unlock();
    helper.join();
    lock.lock();
  }
}

}  // namespace simgpu

using simgpu::block;

extern "C" const simgpu::Place* simgpu_place() { return &block->running->place; }

// What back_off() calls in a kernel that was built for the host.
extern "C" int sched_yield() noexcept {
  return block ? swapcontext(&block->running->context, &block->scheduler) : 0;
}

extern "C" void simgpu_barrier() {
  block->running->at_barrier = true;
  sched_yield();
}
