#include "net_region.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "atomics.h"

namespace sdmacoll {

namespace {

// Few slices are in flight, so that active messages to the same process get a turn.
constexpr u64 kSlice = 8 << 20, kAmSlice = 256 << 10;
constexpr size_t kMostInFlight = 4;
constexpr double kAskEvery = 20e-3, kAskGap = 1e-3, kPatience = 0.25;

template <class T>
T* at(u64 address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace

NetRegion::NetRegion(NetWorker* worker, u64 id, int rank, const std::vector<Peer*>& peers,
                     const Layout& layout)
    : worker_(*worker), id_(id), rank_(rank), peers_(peers), layout_(layout) {
  const Guard guard(worker_);
  worker_.add(this, id);
  worker_.rma_users += layout.window.bytes != 0;
}

NetRegion::Contact& NetRegion::contact(int rank) {
  Contact& found = contacts_[rank];
  found.peer = peers_[rank];
  if (!worker_.rma) found.window = kInWindow;
  return found;
}

void NetRegion::learn_window(int rank, u64 address, const std::string& key) {
  const Guard guard(worker_);
  contact(rank).window = address;
  contact(rank).packed_key = key;
}

void* NetRegion::window_key(Contact& to) {
  if (!to.key && worker_.rma) to.key = worker_.rma->unpack_key(*to.peer, to.packed_key.data());
  return to.key;
}

Bytes NetRegion::pack(Kind kind, u64 word) const {
  return worker_.pack({0, 0, id_, kind, rank_, word});
}

void NetRegion::put_signal(int rank, const Iov* pieces, int count, u64 counter) {
  ActiveMessage am{0, 0, id_, kWrite, rank_, counter};
  const void* sources[2] = {};
  for (int i = 0; i < count; ++i) {
    sources[i] = at<void>(pieces[i].source);
    am.places[i] = pieces[i].place;
    am.bytes[i] = static_cast<u32>(pieces[i].bytes);
  }
  const Guard guard(worker_);
  Contact& to = contact(rank);
  to.last_am = ++to.ordered.issued;
  Bytes bytes = worker_.pack(am, sources[0], sources[1]);
  if (to.ordered.is_settled()) return worker_.send(*to.peer, std::move(bytes));
  enqueue(to, to.ordered, {Operation::kSend, 0, 0, 0, nullptr, std::move(bytes)});
}

void NetRegion::transfer(int rank, bool is_put, u64 local, u64 place, u64 bytes) {
  const Guard guard(worker_);
  Contact& to = contact(rank);
  ++to.ordered.issued;
  if (is_put && !worker_.rma) to.last_am = to.ordered.issued;
  enqueue(to, to.ordered,
          {is_put ? Operation::kPut : Operation::kGet, local, to.window + (place & ~kInWindow),
           bytes, window_key(to)});
}

Condition NetRegion::quiet(int rank) {
  const Guard guard(worker_);
  Contact& to = contact(rank);
  Stream& stream = to.ordered;
  if (to.last_quiet != stream.issued) {
    to.last_quiet = stream.issued;
    // Only the target knows that it has applied an active message.
    enqueue(to, stream,
            to.last_am > stream.completed
                ? Operation{Operation::kSend, 0, 0, 0, nullptr, pack(kConfirm, stream.issued)}
                : Operation{Operation::kFinish, stream.issued});
  }
  return {&stream.completed, stream.issued};
}

Condition NetRegion::atomic(int rank, int operation, u64 place, u64 width, u64 operand, u64 reply) {
  const Guard guard(worker_);
  Contact& to = contact(rank);
  to.operand = operand;
  to.reply = reply;
  enqueue(to, to.atomics,
          {Operation::kAtomic, static_cast<u64>(operation), to.window + (place & ~kInWindow), width,
           window_key(to)});
  enqueue(to, to.atomics, {Operation::kFinish, ++to.atomics.issued});
  return {&to.atomics.completed, to.atomics.issued};
}

u64 NetRegion::atomic_reply(int rank) {
  const Guard guard(worker_);
  return contact(rank).reply;
}

Bulk* NetRegion::open_bulk(int rank, bool is_send, u64 tag, size_t scratch_bytes) {
  return worker_.open_bulk(*peers_[rank], layout_.bell, is_send, tag, scratch_bytes);
}

void NetRegion::enqueue(Contact& to, Stream& stream, Operation operation) {
  stream.queue.push_back(std::move(operation));
  pump(to, stream);
  if (stream.is_idle()) return;
  if (!to.is_listed) working_.push_back(&to);
  to.is_listed = true;
  worker_.note_work(this);
}

// Returns whether anything moved.
bool NetRegion::pump(Contact& to, Stream& stream) {
  bool moved = false;
  while (true) {
    auto& outcomes = stream.outcomes;
    const auto end = std::remove_if(outcomes.begin(), outcomes.end(), [&](void*& outcome) {
      return worker_.net.settle(*to.peer, outcome);
    });
    moved |= end != outcomes.end();
    outcomes.erase(end, outcomes.end());
    if (stream.queue.empty() || !start(to, stream, stream.queue.front())) return moved;
    moved = true;
  }
}

// Takes the first operation a step further, if it can.
bool NetRegion::start(Contact& to, Stream& stream, Operation& operation) {
  Peer& peer = *to.peer;
  const bool is_barrier =
      operation.kind == Operation::kSend || operation.kind == Operation::kFinish;
  Rma* const rma =
      worker_.rma && !(is_barrier && stream.landing == kLanded) && worker_.rma->connect(peer)
          ? worker_.rma
          : nullptr;
  if (rma && !worker_.may_use_rma(peer)) return false;
  if (is_barrier && stream.landing == kUnflushed) {
    stream.landing = kUnread;
    if (rma) stream.outcomes.push_back(rma->flush(peer));
    return true;
  }
  if (peer.failure) stream.replies = 0;
  if (stream.outcomes.size() + stream.replies >= (is_barrier ? 1 : kMostInFlight)) return false;
  if (is_barrier && stream.landing == kUnread) {
    stream.landing = kLanded;
    if (rma) {
      stream.outcomes.push_back(
          rma->get(peer, &stream.read_back, 1, stream.last_put, stream.last_key));
    }
    return true;
  }

  if (operation.kind == Operation::kSend) {
    worker_.send(peer, std::move(operation.am));
  } else if (operation.kind == Operation::kFinish) {
    if (operation.key) worker_.rma->destroy_key(operation.key);
    complete(to, stream, operation.local);
  } else if (!worker_.rma) {
    return start_am(to, stream, operation);
  } else if (rma && operation.kind == Operation::kAtomic) {
    stream.outcomes.push_back(rma->atomic(peer, static_cast<int>(operation.local), operation.bytes,
                                          &to.operand, &to.reply, operation.remote, operation.key));
  } else if (rma) {
    const u64 bytes = std::min(operation.bytes, kSlice);
    void* const local = at<void>(operation.local);
    if (operation.kind == Operation::kPut && bytes) {
      stream.landing = kUnflushed;
      stream.last_put = operation.remote + bytes - 1;
      stream.last_key = operation.key;
    }
    stream.outcomes.push_back(operation.kind == Operation::kPut
                                  ? rma->put(peer, local, bytes, operation.remote, operation.key)
                                  : rma->get(peer, local, bytes, operation.remote, operation.key));
    if (operation.advance(bytes)) return true;
  }
  stream.queue.pop_front();
  return true;
}

// Likewise for a put, get or atomic where there is no RMA.
bool NetRegion::start_am(Contact& to, Stream& stream, Operation& operation) {
  // Without a thread, MPI gets every slice now, so that any MPI call of the program moves them.
  if (worker_.has_thread() && to.peer->unsettled >= kMostInFlight) return false;
  const u32 bytes = std::min(operation.bytes, kAmSlice);
  const Update update{operation.local, operation.bytes, to.operand, to.reply};
  ActiveMessage am{0, 0, id_, kRead, rank_, operation.local, {operation.remote, bytes}};
  const void* body = nullptr;
  if (operation.kind == Operation::kPut) {
    am = {0, 0, id_, kWrite, rank_, kNoCounter, {operation.remote}, {bytes}};
    body = at<void>(operation.local);
  } else if (operation.kind == Operation::kAtomic) {
    am = {0, 0, id_, kUpdate, rank_, 0, {operation.remote}, {sizeof update}};
    body = &update;
  }
  stream.replies += operation.kind != Operation::kPut;
  worker_.send(*to.peer, worker_.pack(am, body));
  if (!operation.advance(bytes)) stream.queue.pop_front();
  return true;
}

// Both sides of those gets and atomics.
void NetRegion::serve(const ActiveMessage& am, const char* body) {
  Contact& from = contact(am.rank);
  if (am.kind == kReadReply) {
    std::memcpy(at<void>(am.word), body, am.bytes[0]);
    --from.ordered.replies;
  } else if (am.kind == kUpdateReply) {
    from.reply = am.word;
    --from.atomics.replies;
  } else if (am.kind == kRead) {
    const ActiveMessage reply{0, 0, id_, kReadReply, rank_, am.word, {}, {u32(am.places[1])}};
    const char* const source = locate(am.places[0], am.places[1]);
    if (source) worker_.send(*from.peer, worker_.pack(reply, source));
  } else {
    Update update;
    std::memcpy(&update, body, sizeof update);
    // A compare-and-swap has the expected value as its operand, and the new one in its reply.
    const bool swaps = update.operation == ucx::UCP_ATOMIC_OP_CSWAP;
    if (char* const word = locate(am.places[0], update.width)) {
      const u64 old = update_word(word, update.width, static_cast<int>(update.operation),
                                  swaps ? update.reply : update.operand, update.operand);
      worker_.send(*from.peer, pack(kUpdateReply, old));
    }
  }
}

void NetRegion::complete(Contact& to, Stream& stream, u64 ticket) {
  if (!to.peer->failure) store_system(&stream.completed, ticket);
  ring_bell(layout_.bell);
}

char* NetRegion::locate(u64 place, u64 bytes) const {
  const Span& span = place & kInWindow ? layout_.window : layout_.mailboxes;
  const u64 offset = place & ~kInWindow;
  return offset <= span.bytes && bytes <= span.bytes - offset ? at<char>(span.address + offset)
                                                              : nullptr;
}

void NetRegion::receive(const ActiveMessage& am, const char* body) {
  if (static_cast<size_t>(am.rank) >= peers_.size()) return;
  worker_.heard_liveness |= am.kind == kAsk || am.kind == kStatus || am.kind == kBusy;
  if (am.kind == kWrite) {
    write(am, body);
  } else if (am.kind == kConfirmed) {
    complete(contact(am.rank), contact(am.rank).ordered, am.word);
  } else if (am.kind == kStatus || am.kind == kBusy) {
    mirror(am, body);
  } else if (am.kind >= kRead) {
    if (!worker_.rma) serve(am, body);
  } else {
    questions_.push_back(am);
    worker_.note_work(this);
  }
}

void NetRegion::write(const ActiveMessage& am, const char* body) {
  for (int i = 0; i < 2; body += am.bytes[i++]) {
    char* const target = locate(am.places[i], am.bytes[i]);
    if (!target) return;
    std::memcpy(target, body, am.bytes[i]);
  }
  if (auto* counter = reinterpret_cast<u64*>(locate(am.word, sizeof(u64)))) {
    store_system(counter, load_system(counter) + 1);  // the release publishes the pieces
    ring_bell(layout_.bell);
  }
}

void NetRegion::answer(const ActiveMessage& am) {
  Contact& to = contact(am.rank);
  if (am.kind == kLeft) {
    ++children_gone_;
  } else if (am.kind == kRelease) {
    for (const int child : children()) worker_.send(*peers_[child], pack(kRelease));
    is_released_ = true;
  } else if (am.kind == kConfirm) {
    worker_.send(*to.peer, pack(kConfirmed, am.word));
  } else if (!to.ordered.is_idle()) {  // news of our leaving must not overtake our last signals
    worker_.send(*to.peer, pack(kBusy));
  } else {
    worker_.send(*to.peer, pack_status());
  }
}

Bytes NetRegion::pack_status() const {
  const auto size = static_cast<u32>(layout_.status.bytes);
  Bytes bytes = worker_.pack({0, 0, id_, kStatus, rank_, worker_.exiting, {}, {size}});
  u64* const words = reinterpret_cast<u64*>(&bytes.am() + 1);
  for (u32 i = 0; i < size / sizeof(u64); ++i) {
    words[i] = load_system(at<u64>(layout_.status.address) + i);  // a stamp, then what it guards
  }
  return bytes;
}

void NetRegion::withdraw_bulks() {
  std::vector<int> receivers;
  const WithoutGil released(worker_);
  std::unique_lock guard(worker_.acquire(), std::adopt_lock);
  for (auto& [rank, to] : contacts_) {
    if (!worker_.is_sending_bulk(*to.peer, layout_.bell)) continue;
    receivers.push_back(rank);
    to.last_am = ++to.ordered.issued;
    enqueue(to, to.ordered, {Operation::kSend, 0, 0, 0, nullptr, pack_status()});
  }
  guard.unlock();
  const double until = seconds_now() + kPatience;
  for (const int rank : receivers) {
    for (const Condition heard = quiet(rank); !holds(heard) && seconds_now() < until; back_off()) {
      worker_.progress_inline();
    }
  }
}

void NetRegion::mirror(const ActiveMessage& am, const char* body) {
  Contact& from = contact(am.rank);
  from.is_asking = false;
  if (am.bytes[0] != layout_.status.bytes) return;
  u64* const words =
      at<u64>(layout_.mailboxes.address + am.rank * layout_.box_bytes + layout_.mirror_offset);
  for (size_t i = am.bytes[0] / sizeof(u64); i--;) {
    u64 word;
    std::memcpy(&word, body + i * sizeof word, sizeof word);
    store_system(words + i, word);  // backwards, so that each stamp follows what it guards
  }
  from.has_exited = am.word;
}

Standing NetRegion::inquire(int rank, double longest_silence) {
  const Guard guard(worker_);
  Contact& to = contact(rank);
  if (is_retired_) return kExited;
  const double now = seconds_now();
  // A receive from any source asks every rank, so the interval grows with their number.
  const double interval = std::max(kAskEvery, kAskGap * contacts_.size());
  // A long gap means that we were stopped, as a suspended job is, and so probably was the rank.
  to.silence += std::min(now - to.inquired_at, kPatience);
  if (to.peer->heard_at > to.inquired_at) to.silence = 0;
  to.inquired_at = now;
  if (!to.is_asking && now >= to.asked_at + interval) {
    to.is_asking = true;
    to.asked_at = now;
    to.silence = 0;
    worker_.send(*to.peer, pack(kAsk));
  }
  if (to.peer->failure) return kBroken;
  if (to.is_asking && to.silence > longest_silence) return kSilent;
  return to.has_exited ? kExited : kAnswering;
}

bool NetRegion::has_answered(int rank) {
  const Guard guard(worker_);
  const Contact& to = contact(rank);
  return !to.is_asking || seconds_now() < to.asked_at + kPatience;
}

int NetRegion::failure(int rank) {
  const Guard guard(worker_);
  return peers_[rank]->failure;
}

// Of the binomial tree, in which a rank's parent is itself without its lowest bit.
std::vector<int> NetRegion::children() const {
  std::vector<int> ranks;
  for (size_t bit = 1; !(rank_ & bit) && rank_ + bit < peers_.size(); bit *= 2) {
    ranks.push_back(static_cast<int>(rank_ + bit));
  }
  return ranks;
}

void NetRegion::begin_leaving() {
  is_leaving_ = true;
  for (auto& [rank, to] : contacts_) {
    if (!to.ordered.is_settled()) {  // a queued put needs the flush too
      enqueue(to, to.ordered, {Operation::kFinish, to.ordered.completed});
    }
  }
  worker_.note_work(this);
}

void NetRegion::retire_if_released() {
  if (!is_released_) return;
  NetWorker& worker = worker_;
  worker.remove(id_, layout_.bell);
  worker.rma_users -= layout_.window.bytes != 0;
  for (auto& [rank, to] : contacts_) {
    if (to.key) worker.rma->destroy_key(std::exchange(to.key, nullptr));
  }
  is_retired_ = true;  // its owner may delete it from here on
  if (worker.on_release) worker.on_release();
}

bool NetRegion::work(bool& moved) {
  for (const ActiveMessage& question : std::exchange(questions_, {})) answer(question);
  for (size_t i = working_.size(); i--;) {
    Contact& to = *working_[i];
    if (pump(to, to.ordered) | pump(to, to.atomics)) moved = true;
    to.is_listed = !(to.ordered.is_idle() && to.atomics.is_idle());
    if (!to.is_listed) working_.erase(working_.begin() + i);
  }
  if (is_leaving_ && working_.empty() && children_gone_ == children().size()) {
    is_leaving_ = false;
    if (rank_) {
      worker_.send(*peers_[rank_ & (rank_ - 1)], pack(kLeft));
    } else {
      answer({0, 0, id_, kRelease, rank_});
    }
  }
  return !working_.empty() || !questions_.empty();
}

}  // namespace sdmacoll
