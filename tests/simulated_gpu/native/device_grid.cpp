// Runs a kernel's threads. They run one after another until one waits: only then does the next
// thread get a fiber of its own, and the next block a host thread of its own.
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "device.h"

namespace simgpu {
namespace {

constexpr size_t kStackBytes = 64 << 10, kResidentBlocks = 64;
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

// It is started by setcontext, and then switched by jumps, which make no system call.
using Jump = void* [5];

struct Fiber {
  Jump resumption;
  Place place;
  bool is_started = false, at_barrier, finished;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

[[noreturn]] __attribute__((noinline)) void jump(Jump to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void switch_to(Jump from, Jump to) {
  if (!__builtin_setjmp(from)) jump(to);
}

struct Block {
  Grid& grid;
  u64 index, next_thread = 0, polls = 0;
  Fiber* running = nullptr;
  Jump scheduler{};
};

thread_local Block* block;
std::mutex spares_mutex;
std::list<std::list<Fiber>> spares;  // those that earlier blocks had

// It is a call of its own, as a fiber may go on in another thread, which has another `block`.
__attribute__((noinline)) void run_threads() {
  Fiber& fiber = *block->running;
  const Launch& launch = block->grid.launch;
  while (block->next_thread < volume(launch.block)) {
    fiber.place = {position(block->next_thread++, launch.block),
                   position(block->index, launch.grid), launch.block, launch.grid};
    at<Entry>(launch.entry)->run(block->grid.arguments);
  }
  fiber.finished = true;
  switch_to(fiber.resumption, block->scheduler);
}

void run_fiber() {
  for (;;) run_threads();
}

__attribute__((noinline)) void resume(Fiber& fiber) {
  block->running = &fiber;
  if (std::exchange(fiber.is_started, true)) return switch_to(block->scheduler, fiber.resumption);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, run_fiber, 0);
  if (!__builtin_setjmp(block->scheduler)) setcontext(&context);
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
  std::list<Fiber> fibers, idle;
  if (std::lock_guard lock(spares_mutex); !spares.empty()) {
    idle = std::move(spares.back());
    spares.pop_back();
  }
  while (block->next_thread < volume(block->grid.launch.block)) {
    if (idle.empty()) idle.emplace_back();
    fibers.splice(fibers.end(), idle, idle.begin());
    fibers.back().at_barrier = fibers.back().finished = false;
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
  fibers.splice(fibers.end(), idle);
  std::lock_guard lock(spares_mutex);
  spares.push_back(std::move(fibers));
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
  if (block) simgpu::switch_to(block->running->resumption, block->scheduler);
  return 0;
}

extern "C" void simgpu_barrier() {
  block->running->at_barrier = true;
  sched_yield();
}
