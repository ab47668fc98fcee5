#include "software_engine.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "thread.h"

namespace sdmacoll {
namespace {

using Clock = std::chrono::steady_clock;

constexpr u32 kPoison = 0xDEADDEADu;  // not a legal header
constexpr u64 kCopyStride = 64 << 10;
constexpr auto kStayAwake = std::chrono::microseconds(200);
constexpr double kNapSeconds = 0.5;

template <class T>
T* at(u64 address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace

SoftwareEngine::~SoftwareEngine() {
  stopping_ = true;
  wake();
  if (thread_.joinable()) thread_.join();
}

void SoftwareEngine::start() {
  thread_ = std::thread([this] {
    become_background_thread("sdmacoll-engine");
    serve();
  });
}

const Queue* SoftwareEngine::create_queue(u64 ring_bytes, u64 position) {
  if (ring_bytes < 1024 || (ring_bytes & (ring_bytes - 1)) || position % sizeof(Packet)) {
    throw std::invalid_argument("a ring is a power of two from 1024 bytes, and starts on a slot");
  }
  std::lock_guard lock(mutex_);
  Ring& ring = rings_.emplace_back();
  ring.memory.assign(ring_bytes / sizeof(u64), u64{kPoison} << 32 | kPoison);
  ring.wptr = ring.doorbell = ring.rptr = ring.fetched = ring.last_doorbell = position;
  ring.producers = {position, position, position, 0};
  ring.quiets_done = 0;
  ring.queue = {ring.memory.data(), ring_bytes,        &ring.rptr,     &ring.wptr,
                &ring.doorbell,     &ring.quiets_done, &ring.producers};
  ranges_.push_back({this, address_of(&ring.quiets_done), sizeof(u64), &progress_bell_});
  return &ring.queue;
}

void SoftwareEngine::register_memory(const void* owner, u64 address, u64 bytes, Bell* bell) {
  std::lock_guard lock(mutex_);
  ranges_.push_back({owner, address, bytes, bell});
}

void SoftwareEngine::unregister_memory(const void* owner) {
  std::lock_guard lock(mutex_);
  const auto owned = [owner](const Range& range) { return range.owner == owner; };
  ranges_.erase(std::remove_if(ranges_.begin(), ranges_.end(), owned), ranges_.end());
}

void SoftwareEngine::wake() {
  __atomic_fetch_add(&wakes_, 1, __ATOMIC_RELEASE);  // whoever sees the count sees the doorbell
  __atomic_thread_fence(__ATOMIC_SEQ_CST);  // the engine's naps are long, so none may be missed
  ring_bell(&wake_bell_);
}

void SoftwareEngine::settle() { pass(true); }

const char* SoftwareEngine::fault() const { return faulted_ ? fault_.c_str() : nullptr; }

void SoftwareEngine::serve() {
  auto last_work = Clock::now();
  for (;;) {
    const u64 wakes = load_system(&wakes_);
    if (stopping_) return;
    const bool idle = Clock::now() - last_work > kStayAwake;
    if (pass(idle)) {
      last_work = Clock::now();
    } else if (idle) {
      nap(&wake_bell_, {&wakes_, wakes + 1}, kNapSeconds);
    } else {
      back_off();
    }
  }
}

// Serves every ring a little, or to its end if `finish`. Returns whether any has packets.
bool SoftwareEngine::pass(bool finish) {
  std::lock_guard lock(mutex_);
  if (faulted_) return false;
  bool busy = false;
  try {
    const size_t first = random_();
    for (size_t i = 0; i < rings_.size(); ++i) {
      Ring& ring = rings_[(first + i) % rings_.size()];
      const bool had_packets = fetch(ring, finish ? ~0u : 1 + random_() % 8);
      if (finish) land_copies(ring);
      if (finish || !had_packets || random_() % 4 == 0) publish_rptr(ring);
      busy |= had_packets;
    }
  } catch (const Rejected& error) {
    fault_ = error.what();
    faulted_ = true;
  }
  return busy;
}

bool SoftwareEngine::fetch(Ring& ring, u32 most) {
  const u64 size = ring.queue.bytes;
  const u64 doorbell = load_system(&ring.doorbell);
  if (doorbell < ring.last_doorbell) reject("the doorbell went backwards to %llu", doorbell);
  if (doorbell == ring.fetched) return false;
  if (doorbell % 4) reject("the doorbell, %llu, is not a multiple of 4", doorbell);
  if (doorbell > load_system(&ring.wptr)) reject("the doorbell, %llu, is past wptr", doorbell);
  if (doorbell - ring.rptr >= size) reject("the doorbell, %llu, overran rptr", doorbell);
  ring.last_doorbell = doorbell;

  for (; most > 0 && ring.fetched < doorbell; --most) {
    const u64 position = ring.fetched & (size - 1);
    u32* words = reinterpret_cast<u32*>(ring.queue.ring) + position / 4;
    const Command command = decode(words, (doorbell - ring.fetched) / 4, (size - position) / 4);
    if (!execute(ring, command)) break;
    std::fill_n(words, command.words, kPoison);
    ring.fetched += 4 * command.words;
  }
  return true;
}

// Returns false if the queue must stall on this packet.
bool SoftwareEngine::execute(Ring& ring, const Command& command) {
  if (command.op == kOpNop) return true;
  Bell* bell = range_of(command.target, command.bytes).bell;
  if (command.op == kOpPoll) {
    // It acquires, as any wait does.
    const u32 value = __atomic_load_n(at<u32>(command.target), __ATOMIC_ACQUIRE);
    if ((value & command.mask) < command.value) return false;
  }
  ++executed_[command.op];
  switch (command.op) {
    case kOpCopy:
      ring.copies.push_back(command);
      break;
    case kOpAtomic:
      land_copies(ring);
      // It releases the copies, and passes on what the word's other writers released.
      __atomic_fetch_add(at<u64>(command.target), command.value, __ATOMIC_ACQ_REL);
      if (bell) ring_bell(bell);
      break;
    case kOpFence:
      land_copies(ring);
      // The release publishes the copies.
      __atomic_store_n(at<u32>(command.target), low_word(command.value), __ATOMIC_RELEASE);
      break;
    case kOpFill:
      std::fill_n(at<u32>(command.target), command.bytes / 4, low_word(command.value));
      break;
    case kOpTimestamp:
      store_system(at<u64>(command.target), Clock::now().time_since_epoch().count());
      break;
    case kOpNop:
    case kOpPoll:
      break;
  }
  return true;
}

void SoftwareEngine::land_copies(Ring& ring) {
  std::shuffle(ring.copies.begin(), ring.copies.end(), random_);
  for (const Command& copy : ring.copies) {
    range_of(copy.source, copy.bytes);
    range_of(copy.target, copy.bytes);  // again, since it may have been unregistered meanwhile
    for (u64 end = copy.bytes; end > 0;) {
      const u64 start = (end - 1) / kCopyStride * kCopyStride;
      std::memcpy(at<char>(copy.target + start), at<char>(copy.source + start), end - start);
      end = start;
    }
  }
  ring.copies.clear();
}

void SoftwareEngine::publish_rptr(Ring& ring) {
  if (ring.rptr == ring.fetched) return;
  store_system(&ring.rptr, ring.fetched);  // after the poison, which producers will overwrite
  ring_bell(&progress_bell_);
}

const SoftwareEngine::Range& SoftwareEngine::range_of(u64 address, u64 bytes) const {
  for (const Range& range : ranges_) {
    if (address >= range.address && bytes <= range.bytes &&
        address - range.address <= range.bytes - bytes) {
      return range;
    }
  }
  reject("%llu bytes at %llX lie outside registered memory", bytes, address);
}

}  // namespace sdmacoll
