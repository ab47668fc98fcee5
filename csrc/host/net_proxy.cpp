#include "net_proxy.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

namespace sdmacoll {
namespace {

constexpr size_t kLongestBacklog = 1024;
constexpr u64 kPiecesInBuffer = 4;  // so that the two copies and the put overlap
constexpr u64 kShortPut = 8 << 10;  // up to here, the bytes travel in their chunk's active message
constexpr u64 kShortestDirect = 256 << 10;  // worth the trips for a key

u64 region_of(u64 address) {
  return (address & ((1ull << kOffNodeRankShift) - 1)) >> kOffNodeRegionShift;
}

void copy_on_host(u64 target, u64 source, u64 bytes) {
  std::memcpy(reinterpret_cast<void*>(target), reinterpret_cast<const void*>(source), bytes);
}

}  // namespace

NetProxy::NetProxy(NetRegion* net_region, int rank, int size, const NetProxyLayout& layout)
    : net_region_(*net_region), rank_(rank), size_(size), layout_(layout), contacts_(size) {}

void NetProxy::add_ring(const u32* words, u64 bytes, RingControl* control, u64 quiets) {
  rings_.push_back({words, bytes, control, quiets, {}});
}

bool NetProxy::is_busy() const {
  const auto has_packets = [](const Ring& ring) {
    return load_system(&ring.control->rptr) != load_system(&ring.control->doorbell);
  };
  const auto is_awaited = [](const Contact& contact) { return contact.is_awaited.load(); };
  return std::any_of(rings_.begin(), rings_.end(), has_packets) ||
         std::any_of(contacts_.begin(), contacts_.end(), is_awaited);
}

ProxyOp::Outcome NetProxy::serve(Copier& copier) {
  const bool is_closed = load_system(layout_.closed);
  has_given_up_ = is_closed && !layout_.stays_mapped;
  try {
    if (work(copier)) return kWorked;
  } catch (const std::exception& error) {  // other teams go on
    fault_ = error.what();
    faulted_ = true;
    return kOver;
  }
  if (is_closed && !has_left_ && !is_busy()) {
    has_left_ = true;
    net_region_.leave();
  }
  // A rank leaves only with all its acks, so after the release no copy is under way.
  return has_left_ && net_region_.is_released() ? kOver : kIdle;
}

bool NetProxy::work(Copier& copier) {
  bool worked = false;
  for (Ring& ring : rings_) worked |= !has_left_ && fetch(ring);
  for (int rank = 0; rank < size_; ++rank) {
    Contact& contact = contacts_[rank];
    worked |= unload(copier, rank);
    worked |= acknowledge(copier, rank);
    if (!contact.is_awaited) continue;
    worked |= load(copier, rank);
    worked |= ship(copier, rank);
    contact.is_awaited =
        !contact.orders.empty() || !contact.outgoing.empty() || contact.answered != contact.asked;
  }
  for (Ring& ring : rings_) worked |= settle(ring);
  return worked;
}

bool NetProxy::fetch(Ring& ring) {
  const u64 start = ring.control->rptr, doorbell = read_doorbell(*ring.control, ring.bytes, start);
  u64 fetched = start;
  while (fetched < doorbell && backlog_ + ring.quiets.size() < kLongestBacklog) {
    take_packet(ring, next_command(ring.words, ring.bytes, doorbell, fetched));
  }
  if (fetched != start) store_system(&ring.control->rptr, fetched);
  return fetched != start;
}

void NetProxy::take_packet(Ring& ring, const Command& command) {
  if (command.op == kOpCopy && command.source & kOffNode) {
    const int rank = rank_of(command.source);
    const u64 target = off_node_address_of(command.target, command.bytes);
    ++contacts_[rank].asked;
    order(rank, {kAsk, command.source, target, command.bytes, 0});
  } else if (command.op == kOpCopy) {
    order(rank_of(command.target), {kPut, command.source, command.target, command.bytes, 0});
  } else if (command.op == kOpAtomic && command.target == ring.quiets_address) {
    std::vector<Debt>& debts = ring.quiets.emplace_back();
    for (int rank = 0; rank < size_; ++rank) {
      const Contact& contact = contacts_[rank];
      if (contact.is_awaited) debts.push_back({rank, contact.ordered, contact.asked});
    }
  } else if (command.op == kOpAtomic && command.value == 1) {
    const int rank = rank_of(command.target);
    std::deque<Chunk>& orders = contacts_[rank].orders;
    if (orders.empty() || orders.back().kind != kPut || orders.back().signal) order(rank, {});
    orders.back().signal = command.target;
  } else if (command.op != kOpNop) {
    reject("only copies and signals cross the network, not this packet of opcode %u", command.op);
  }
}

void NetProxy::order(int rank, const Chunk& whole) {
  Contact& to = contacts_[rank];
  to.orders.push_back(whole);
  to.is_awaited = true;
  ++to.ordered;
  ++backlog_;
}

bool NetProxy::settle(Ring& ring) {
  const auto is_paid = [this](const Debt& debt) {
    const Contact& contact = contacts_[debt.rank];
    return contact.delivered >= debt.ordered && contact.answered >= debt.asked;
  };
  const size_t before = ring.quiets.size();
  while (!ring.quiets.empty() &&
         std::all_of(ring.quiets.front().begin(), ring.quiets.front().end(), is_paid)) {
    ring.quiets.pop_front();
    store_system(&ring.control->quiets_done, ring.control->quiets_done + 1);
  }
  return ring.quiets.size() != before;
}

// Cuts orders into chunks, and starts their copies to the outbox.
bool NetProxy::load(Copier& copier, int rank) {
  Contact& to = contacts_[rank];
  const u64 buffer = layout_.buffer_bytes;
  const size_t before = to.outgoing.size();
  if (has_given_up_) {
    backlog_ -= to.orders.size();
    to.orders.clear();
  }
  while (!to.orders.empty() && to.outgoing.size() < kMostChunks) {
    Chunk& rest = to.orders.front();
    if (layout_.is_direct && rest.kind != kAsk && rest.bytes >= kShortestDirect &&
        !put_directly(rank, rest)) {
      break;
    }
    Leg leg{rest, 0, to.buffer_end, true};
    if (rest.kind != kAsk && rest.bytes) {
      const u64 spot = to.buffer_end % buffer, staged = layout_.outbox + rank * buffer + spot;
      const u64 bytes = std::min({rest.bytes, buffer / kPiecesInBuffer, buffer - spot});
      if (to.buffer_end + bytes > to.buffer_start + buffer) break;
      if (const u64 in_post = rest.source - layout_.post_for_kernels;
          in_post < layout_.post.bytes) {
        copy_on_host(staged, layout_.post.address + in_post, bytes);
      } else if (rest.source - layout_.post.address < layout_.post.bytes) {
        copy_on_host(staged, rest.source, bytes);
      } else {
        copier.copy(staged, rest.source, bytes);
        leg.event = copier.mark();
      }
      leg.ends_order = bytes == rest.bytes;
      leg.chunk = {leg.ends_order ? rest.kind : kPut, spot, rest.target, bytes,
                   leg.ends_order ? rest.signal : 0};
      leg.buffer_end = to.buffer_end += (bytes + 63) / 64 * 64;
      rest = {rest.kind, rest.source + bytes, rest.target + bytes, rest.bytes - bytes, rest.signal};
    }
    to.outgoing.push_back(leg);
    if (leg.ends_order) {
      to.orders.pop_front();
      --backlog_;
    }
  }
  return to.outgoing.size() != before;
}

// Returns whether the order can go on. Its bytes have then landed, unless the peer lends nothing.
bool NetProxy::put_directly(int rank, Chunk& order) {
  Contact& to = contacts_[rank];
  const Key& key = box(rank).key;
  if (to.direct == Contact::kReady) {
    to.outgoing.push_back({{kBorrow, 0, order.target, order.bytes, 0}, 0, to.buffer_end, false});
    to.direct = Contact::kBorrowing;
  }
  if (to.direct == Contact::kBorrowing && holds({&box(rank).keys, to.keys + 1})) {
    ++to.keys;
    to.direct = key.address ? Contact::kPutting : Contact::kRefused;
    if (key.address) {
      to.landing = net_region_.push(rank, order.source, key.address, order.bytes, key.packed);
    }
  }
  if (to.direct != Contact::kPutting || !holds(to.landing)) return to.direct == Contact::kRefused;
  to.direct = Contact::kReady;
  order.bytes = 0;
  return true;
}

void NetProxy::register_memory(int rank, const Chunk& chunk) {
  Registration& registration = contacts_[rank].registration;
  const u64 ours = rank_ * sizeof(Box);
  const u64 target = has_given_up_ ? 0 : locate(chunk.target, chunk.bytes);
  Key key{};
  if (target && net_region_.register_memory(target, chunk.bytes, &registration) &&
      registration.key_bytes <= sizeof key.packed) {
    key.address = target;
    std::memcpy(key.packed, registration.key, registration.key_bytes);
  }
  const Iov iov{address_of(&key), ours + offsetof(Box, key), sizeof key};
  net_region_.put_signal(rank, &iov, 1, ours + offsetof(Box, keys));
}

// Sends the chunks that are loaded, and forgets those that have acks.
bool NetProxy::ship(Copier& copier, int rank) {
  Contact& to = contacts_[rank];
  const u64 before = to.shipped + to.acks, ours = rank_ * sizeof(Box);
  for (; to.shipped - to.acks < to.outgoing.size(); ++to.shipped) {
    Leg& leg = to.outgoing[to.shipped - to.acks];
    // A call that has given up takes its buffers back, and they may have changed under the copy.
    if (!copier.has_passed(leg.event) || (!layout_.stays_mapped && load_system(layout_.closed)))
      break;
    const Chunk& chunk = leg.chunk;
    const u64 slot = offsetof(Box, chunks) + to.shipped % kMostChunks * sizeof(Chunk);
    const Iov pieces[] = {{address_of(&chunk), ours + slot, sizeof chunk},
                          {layout_.outbox + rank * layout_.buffer_bytes + chunk.source,
                           kInWindow | (rank_ * layout_.buffer_bytes + chunk.source),
                           chunk.kind == kAsk || chunk.kind == kBorrow ? 0 : chunk.bytes}};
    const Iov& load = pieces[1];
    if (load.bytes > kShortPut)
      net_region_.transfer(rank, true, load.source, load.place, load.bytes);
    net_region_.put_signal(rank, pieces, load.bytes && load.bytes <= kShortPut ? 2 : 1,
                           ours + offsetof(Box, shipped));
  }
  for (; to.acks < std::min(to.shipped, load_system(&box(rank).acks)); ++to.acks) {
    to.buffer_start = to.outgoing.front().buffer_end;
    to.delivered += to.outgoing.front().ends_order;
    to.outgoing.pop_front();
  }
  return to.shipped + to.acks != before;
}

// Starts the copies out of the inbox.
bool NetProxy::unload(Copier& copier, int rank) {
  Contact& from = contacts_[rank];
  const u64 before = from.taken, buffer = layout_.buffer_bytes;
  for (; holds({&box(rank).shipped, from.taken + 1}); ++from.taken) {
    const Chunk chunk = box(rank).chunks[from.taken % kMostChunks];
    const auto [kind, source, target, bytes, signal] = chunk;
    Leg& leg = from.incoming.emplace_back(Leg{has_given_up_ ? Chunk{} : chunk, 0, 0, false});
    if (from.registration.memory)
      net_region_.take_back(&from.registration);  // the next chunk follows the put
    if (kind == kBorrow) register_memory(rank, chunk);
    if (has_given_up_ || bytes == 0 || kind == kBorrow) continue;
    if (kind == kAsk) {
      order(rank, {kAnswer, locate(source, bytes), target, bytes, 0});
    } else if (source > buffer || bytes > buffer - source) {
      reject("rank %d sent %llu bytes at %llu, outside its buffer", rank, bytes, source);
    } else if (region_of(target) == 0) {
      copy_on_host(locate(target, bytes), layout_.inbox + rank * buffer + source, bytes);
    } else {
      copier.copy(locate(target, bytes), layout_.inbox + rank * buffer + source, bytes);
      leg.event = copier.mark();
    }
  }
  return from.taken != before;
}

bool NetProxy::acknowledge(Copier& copier, int rank) {
  Contact& from = contacts_[rank];
  const size_t before = from.incoming.size();
  for (; !from.incoming.empty() && copier.has_passed(from.incoming.front().event);
       from.incoming.pop_front()) {
    const Chunk& chunk = from.incoming.front().chunk;
    if (chunk.signal) {
      if (region_of(chunk.signal)) reject("rank %d sent a signal to GPU memory", rank);
      __atomic_fetch_add(reinterpret_cast<u64*>(locate(chunk.signal, sizeof(u64))), 1,
                         __ATOMIC_SEQ_CST);  // after the event that showed its bytes had landed
    }
    from.answered += chunk.kind == kAnswer;
    net_region_.put_signal(rank, nullptr, 0, rank_ * sizeof(Box) + offsetof(Box, acks));
  }
  return from.incoming.size() != before;
}

int NetProxy::rank_of(u64 address) const {
  const int rank = static_cast<int>((address & ~kOffNode) >> kOffNodeRankShift);
  if (!(address & kOffNode) || rank >= size_)
    reject("%llX is no address on another machine", address);
  return rank;
}

// The address here of an off-node address that names this rank.
u64 NetProxy::locate(u64 address, u64 bytes) const {
  const u64 region = region_of(address), offset = address & ((1ull << kOffNodeRegionShift) - 1);
  Span span = region ? Span{} : layout_.post;
  if (region && region <= layout_.arenas) {
    span = {layout_.arena_bases[region - 1], layout_.arena_sizes[region - 1]};
  }
  if (rank_of(address) != rank_ || offset > span.bytes || bytes > span.bytes - offset) {
    reject("the %llu bytes at %llX are not in this rank's shared memory", bytes, address);
  }
  return span.address + offset;
}

u64 NetProxy::off_node_address_of(u64 address, u64 bytes) const {
  for (u64 arena = 0; arena < layout_.arenas; ++arena) {
    const u64 offset = address - layout_.arena_bases[arena];
    if (offset < layout_.arena_sizes[arena]) return off_node_address(rank_, arena + 1, offset);
  }
  reject("the %llu bytes at %llX are not in the GPU heap", bytes, address);
}

}  // namespace sdmacoll
