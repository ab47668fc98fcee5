// The GPUs' page tables and SDMA engines. Like the product's software engine, these land copies
// late and in any order, move rptr before they land, and poison what they have fetched.
#include <sys/mman.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <random>
#include <utility>
#include <vector>

#include "decoder.h"
#include "device.h"

namespace simgpu {
namespace {

using sdmacoll::Command;
using sdmacoll::reject;

constexpr u32 kPoison = 0xDEADDEADu;
constexpr u64 kFirstDoorbell = 0x800, kDoorbellsOfEngine = 0x50;

struct Range : Mapping {
  int fd;  // importers open it through /proc
};

struct Queue : QueueSpec {
  int slot_lock;
  u64 doorbell;
  bool deaf;
  u64 fetched = 0, rung = 0;
  std::vector<Command> copies{};
};

std::mutex mutex;  // guards all below
std::condition_variable wake;
std::map<u64, Range> ranges;
std::map<u64, Queue> queues;
u64 doorbells[kGpus];
int running_kernels;
std::minstd_rand random_order;

const Range& range_of(const Queue& queue, u64 address, u64 bytes) {
  if (auto after = ranges.upper_bound(address); after != ranges.begin()) {
    const Range& range = std::prev(after)->second;
    const bool reachable = range.gpu == kAnyGpu || range.gpu == queue.gpu ||
                           (shared->peers[queue.gpu] >> range.gpu & 1);
    if (reachable && bytes <= range.bytes && address - range.address <= range.bytes - bytes) {
      return range;
    }
  }
  reject("%lu bytes at %lX are not mapped on this GPU", bytes, address);
}

void note_write(const Queue& queue, const Command& command) {
  if (range_of(queue, command.target, command.bytes).peers_cached) {
    shared->counters[kPeerBytesIntoCached] += command.bytes;
  }
}

void land_copies(Queue& queue) {
  std::shuffle(queue.copies.begin(), queue.copies.end(), random_order);
  for (const Command& copy : queue.copies) {
    range_of(queue, copy.source, copy.bytes);
    note_write(queue, copy);
    static const bool deaf = enabled("DEAF_TO_PEERS");
    if (deaf && range_of(queue, copy.target, copy.bytes).is_imported) continue;
    memcpy(at(copy.target), at(copy.source), copy.bytes);
  }
  queue.copies.clear();
}

// Returns false if the queue must stall on this packet.
bool execute(Queue& queue, const Command& command) {
  if (command.op == sdmacoll::kOpNop) return true;
  if (command.op == sdmacoll::kOpPoll) {
    range_of(queue, command.target, command.bytes);
    const u32 value = __atomic_load_n(at<u32>(command.target), __ATOMIC_ACQUIRE);
    if ((value & command.mask) < command.value) return false;
  }
  ++shared->counters[kPackets];
  if (command.op == sdmacoll::kOpPoll) return true;
  if (command.op == sdmacoll::kOpCopy) {
    queue.copies.push_back(command);
    return true;
  }
  note_write(queue, command);
  if (command.op == sdmacoll::kOpAtomic) {
    land_copies(queue);
    __atomic_fetch_add(at<u64>(command.target), command.value, __ATOMIC_ACQ_REL);
  } else if (command.op == sdmacoll::kOpFence) {
    land_copies(queue);
    __atomic_store_n(at<u32>(command.target), u32(command.value), __ATOMIC_RELEASE);
  } else if (command.op == sdmacoll::kOpFill) {
    std::fill_n(at<u32>(command.target), command.bytes / 4, u32(command.value));
  } else {
    *at<u64>(command.target) = std::chrono::steady_clock::now().time_since_epoch().count();
  }
  return true;
}

u64 load(u64 address) { return __atomic_load_n(at<u64>(address), __ATOMIC_ACQUIRE); }

void fetch(Queue& queue) {
  if (queue.deaf || !doorbells[queue.gpu]) return;
  const u64 rung = load(doorbells[queue.gpu] + queue.doorbell);
  if (rung < queue.rung) reject("the doorbell went backwards to %lu", rung);
  if (rung == queue.fetched) return land_copies(queue);
  if (rung % 4) reject("the doorbell, %lu, is not a multiple of 4", rung);
  if (rung > load(queue.wptr)) reject("the doorbell, %lu, is past wptr", rung);
  if (rung - queue.fetched >= queue.bytes) reject("the doorbell, %lu, overran rptr", rung);
  queue.rung = rung;
  while (queue.fetched < rung) {
    const u64 position = queue.fetched % queue.bytes;
    u32* words = at<u32>(queue.ring + position);
    const Command command =
        sdmacoll::decode(words, (rung - queue.fetched) / 4, (queue.bytes - position) / 4);
    if (!execute(queue, command)) break;
    std::fill_n(words, command.words, kPoison);
    queue.fetched += 4 * command.words;
  }
  __atomic_store_n(at<u64>(queue.rptr), queue.fetched, __ATOMIC_RELEASE);
}

// So each start is a round trip that the kernels could not do without.
bool wait_for_more_doorbells() {
  using Clock = std::chrono::steady_clock;
  static const std::chrono::milliseconds patience(std::stoi(option("PATIENT_ENGINES", "0")));
  static Clock::time_point rung_at;
  static u64 seen;
  u64 total = 0, busy = 0;
  for (auto& [id, queue] : queues) {
    const u64 rung =
        queue.deaf || !doorbells[queue.gpu] ? 0 : load(doorbells[queue.gpu] + queue.doorbell);
    total += rung;
    busy += rung != queue.fetched;
  }
  if (!patience.count() || !busy) return false;
  if (std::exchange(seen, total) != total) rung_at = Clock::now();
  if (Clock::now() < rung_at + patience) return true;
  ++shared->counters[kRoundTrips];
  shared->counters[kBusyEngines] += busy;
  return false;
}

// Returns whether work is left.
bool serve_queues() try {
  bool busy = false;
  if (wait_for_more_doorbells()) return true;
  for (auto& [id, queue] : queues) {
    fetch(queue);
    busy |= queue.fetched != queue.rung || !queue.copies.empty();
  }
  return busy;
} catch (const sdmacoll::Rejected& error) {
  fault("SDMA engine fault", error.what());
}

bool misses_shader_stores(u64 doorbell, int engine) {
  const std::string mode = option("DOORBELLS", "erratum");
  const bool misrouted = doorbell % kPage / 32 * 32 < kFirstDoorbell + kDoorbellsOfEngine * engine;
  if (std::stoul(option("DEAD_ENGINES", "0")) >> engine & 1) return true;
  return mode == "dead" || (mode == "erratum" && misrouted);
}

// All processes of a node share the slots. A socket's abstract name is a lock that dies with us.
int lock_slot(int gpu, int engine, int slot) {
  sockaddr_un name{AF_UNIX, {}};
  snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "simgpu-%s-%d-%d-%d",
           option("NODE").c_str(), gpu, engine, slot);
  const int fd = socket(AF_UNIX, SOCK_STREAM, 0);
  if (bind(fd, reinterpret_cast<sockaddr*>(&name), sizeof name) == 0) return fd;
  close(fd);
  return -1;
}

}  // namespace

Reply map_memory(const Mapping& mapping, int fd) {
  std::lock_guard lock(mutex);
  if (mmap(at(mapping.address), whole_pages(mapping.bytes), PROT_READ | PROT_WRITE,
           MAP_SHARED | MAP_FIXED_NOREPLACE, fd, mapping.offset) != at(mapping.address)) {
    fault("cannot map memory", strerror(errno));
  }
  ranges[mapping.address] = {mapping, fd};
  if (mapping.doorbells) doorbells[mapping.gpu] = mapping.address;
  return {0, u64(fd), 0, {}};
}

void unmap_memory(u64 address) {
  std::lock_guard lock(mutex);
  const Range range = ranges.extract(address).mapped();
  if (range.doorbells) doorbells[range.gpu] = 0;
  munmap(at(address), whole_pages(range.bytes));
  close(range.fd);
}

Reply create_queue(const QueueSpec& spec) {
  std::lock_guard lock(mutex);
  const int slots = std::min(kQueuesPerEngine, std::stoi(option("FREE_QUEUES", "8")));
  for (int slot = 0; slot < slots; ++slot) {
    const int slot_lock = lock_slot(spec.gpu, spec.engine, slot);
    if (slot_lock < 0) continue;
    const u64 doorbell =
        slot % 2 * kPage + kFirstDoorbell + kDoorbellsOfEngine * spec.engine + slot / 2 * 8;
    if (doorbells[spec.gpu]) *at<u64>(doorbells[spec.gpu] + doorbell) = 0;
    u64 id = 0;
    while (queues.count(id)) ++id;
    queues[id] = {spec, slot_lock, doorbell, misses_shader_stores(doorbell, spec.engine)};
    return {0, id, doorbell, {}};
  }
  return {ENOMEM, 0, 0, {}};
}

void destroy_queue(u64 id) {
  std::lock_guard lock(mutex);
  close(queues.extract(id).mapped().slot_lock);
}

void serve_engines() {
  std::unique_lock lock(mutex);
  for (;;) {
    if (serve_queues() || (running_kernels && !queues.empty())) {
      wake.wait_for(lock, std::chrono::microseconds(500));
    } else {
      wake.wait(lock);
    }
  }
}

void count_running_kernels(int change) {
  std::unique_lock lock(mutex);
  running_kernels += change;
  const bool has_queues = !queues.empty();
  lock.unlock();
  if (has_queues) wake.notify_one();
}

void nudge_engines() {
  if (std::unique_lock lock{mutex, std::try_to_lock}) serve_queues();
}

}  // namespace simgpu
