#include "zone.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace sdmacoll {

using namespace ucx;
using Guard = std::lock_guard<std::mutex>;

namespace {

// Few slices are in flight, so that parcels to the same process get a turn.
constexpr u64 kSlice = 8 << 20;
constexpr size_t kMostInFlight = 4;
constexpr double kAskEvery = 20e-3, kAskGap = 1e-3, kPatience = 0.25;

template <class T>
T* at(u64 address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace

Zone::Zone(Wire* wire, u64 id, int rank, const std::vector<Peer*>& peers, const Layout& layout)
    : wire_(*wire), id_(id), rank_(rank), peers_(peers), layout_(layout) {
  const Guard guard(wire_.lock);
  wire_.add(this, id);
  wire_.rma_users += layout.window.bytes != 0;
}

Zone::~Zone() {
  const Guard guard(wire_.lock);
  wire_.remove(id_);
  wire_.rma_users -= layout_.window.bytes != 0;
  for (auto& [rank, to] : contacts_) {
    if (to.key) wire_.ucp->ucp_rkey_destroy(to.key);
  }
}

Zone::Contact& Zone::contact(int rank) {
  Contact& found = contacts_[rank];
  found.peer = peers_[rank];
  return found;
}

void Zone::learn_window(int rank, u64 address, const std::string& key) {
  const Guard guard(wire_.lock);
  contact(rank).window = address;
  contact(rank).packed_key = key;
}

void* Zone::unpack(Contact& to, const void* packed_key) {
  void* key = nullptr;
  if (void* const endpoint = wire_.endpoint(*to.peer, kRma)) {
    to.peer->failure = wire_.ucp->ucp_ep_rkey_unpack(endpoint, packed_key, &key);
  }
  return key;
}

void* Zone::window_key(Contact& to) {
  if (!to.key) to.key = unpack(to, to.packed_key.data());
  return to.key;
}

Bytes Zone::pack(Kind kind, u64 word) const { return wire_.pack({0, 0, id_, kind, rank_, word}); }

void Zone::put_signal(int rank, const Cargo* pieces, int count, u64 counter) {
  Parcel parcel{0, 0, id_, kWrite, rank_, counter};
  const void* sources[2] = {};
  for (int i = 0; i < count; ++i) {
    sources[i] = at<void>(pieces[i].source);
    parcel.places[i] = pieces[i].place;
    parcel.bytes[i] = static_cast<u32>(pieces[i].bytes);
  }
  const Guard guard(wire_.lock);
  Contact& to = contact(rank);
  to.last_parcel = ++to.ordered.issued;
  Bytes bytes = wire_.pack(parcel, sources[0], sources[1]);
  if (to.ordered.is_settled()) return wire_.send(*to.peer, std::move(bytes));
  enqueue(to, to.ordered, {Operation::kSend, 0, 0, 0, nullptr, std::move(bytes)});
}

void Zone::transfer(int rank, bool is_put, u64 local, u64 place, u64 bytes) {
  const Guard guard(wire_.lock);
  Contact& to = contact(rank);
  ++to.ordered.issued;
  enqueue(to, to.ordered,
          {is_put ? Operation::kPut : Operation::kGet, local, to.window + (place & ~kInWindow),
           bytes, window_key(to)});
}

Condition Zone::quiet(int rank) {
  const Guard guard(wire_.lock);
  Contact& to = contact(rank);
  Stream& stream = to.ordered;
  if (to.last_quiet != stream.issued) {
    to.last_quiet = stream.issued;
    // Only the target knows that it has applied a parcel.
    enqueue(to, stream,
            to.last_parcel > stream.completed
                ? Operation{Operation::kSend, 0, 0, 0, nullptr, pack(kConfirm, stream.issued)}
                : Operation{Operation::kFinish, stream.issued});
  }
  return {&stream.completed, stream.issued};
}

Condition Zone::atomic(int rank, int operation, u64 place, u64 width, u64 operand, u64 reply) {
  const Guard guard(wire_.lock);
  Contact& to = contact(rank);
  to.operand = operand;
  to.reply = reply;
  enqueue(to, to.pushes,
          {Operation::kAtomic, static_cast<u64>(operation), to.window + (place & ~kInWindow), width,
           window_key(to)});
  enqueue(to, to.pushes, {Operation::kFinish, ++to.pushes.issued});
  return {&to.pushes.completed, to.pushes.issued};
}

u64 Zone::atomic_reply(int rank) {
  const Guard guard(wire_.lock);
  return contact(rank).reply;
}

Condition Zone::push(int rank, u64 source, u64 address, u64 bytes, const void* packed) {
  const Guard guard(wire_.lock);
  Contact& to = contact(rank);
  void* const key = unpack(to, packed);
  enqueue(to, to.pushes, {Operation::kPut, source, address, bytes, key});
  enqueue(to, to.pushes, {Operation::kFinish, ++to.pushes.issued, 0, 0, key});
  return {&to.pushes.completed, to.pushes.issued};
}

bool Zone::lend(u64 address, u64 bytes, Loan* loan) {
  const MemoryParams params{UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                            at<void>(address), bytes, 0};
  *loan = {};
  if (wire_.ucp->ucp_mem_map(wire_.context, &params, &loan->memory) != UCS_OK) {
    loan->memory = nullptr;
    return false;
  }
  ++wire_.rma_users;
  if (wire_.ucp->ucp_rkey_pack(wire_.context, loan->memory, &loan->key, &loan->key_bytes)) {
    loan->key = nullptr;
    take_back(loan);
  }
  return loan->memory;
}

void Zone::take_back(Loan* loan) {
  if (loan->key) wire_.ucp->ucp_rkey_buffer_release(loan->key);
  wire_.ucp->ucp_mem_unmap(wire_.context, loan->memory);
  --wire_.rma_users;
  *loan = {};
}

void Zone::enqueue(Contact& to, Stream& stream, Operation operation) {
  stream.queue.push_back(std::move(operation));
  pump(to, stream);
  if (stream.is_idle()) return;
  if (!to.is_listed) working_.push_back(&to);
  to.is_listed = true;
  wire_.note_work(this);
}

// Returns whether anything moved.
bool Zone::pump(Contact& to, Stream& stream) {
  bool moved = false;
  while (true) {
    auto& outcomes = stream.outcomes;
    const auto end = std::remove_if(outcomes.begin(), outcomes.end(), [&](void*& outcome) {
      return wire_.settle(*to.peer, outcome);
    });
    moved |= end != outcomes.end();
    outcomes.erase(end, outcomes.end());
    if (stream.queue.empty() || !start(to, stream, stream.queue.front())) return moved;
    moved = true;
  }
}

// Takes the first operation a step further, if it can.
bool Zone::start(Contact& to, Stream& stream, Operation& operation) {
  Calls& ucp = *wire_.ucp;
  const bool is_barrier =
      operation.kind == Operation::kSend || operation.kind == Operation::kFinish;
  void* const endpoint =
      is_barrier && stream.landing == kLanded ? nullptr : wire_.endpoint(*to.peer, kRma);
  if (endpoint && !wire_.may_use_rma(*to.peer)) return false;
  if (is_barrier && stream.landing == kUnflushed) {
    stream.landing = kUnread;
    if (endpoint) stream.outcomes.push_back(ucp.ucp_ep_flush_nbx(endpoint, &kPlain));
    return true;
  }
  if (stream.outcomes.size() >= (is_barrier ? 1 : kMostInFlight)) return false;
  if (is_barrier && stream.landing == kUnread) {
    stream.landing = kLanded;
    if (endpoint) {
      stream.outcomes.push_back(ucp.ucp_get_nbx(endpoint, &stream.read_back, 1, stream.last_put,
                                                stream.last_key, &kPlain));
    }
    return true;
  }

  if (operation.kind == Operation::kSend) {
    wire_.send(*to.peer, std::move(operation.parcel));
  } else if (operation.kind == Operation::kFinish) {
    if (operation.key) ucp.ucp_rkey_destroy(operation.key);
    complete(to, stream, operation.local);
  } else if (endpoint && operation.kind == Operation::kAtomic) {
    // It always fetches, since the reply is the cheapest proof that it is done.
    RequestParams params = kPlain;
    params.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    params.datatype = operation.bytes << UCP_DATATYPE_SHIFT;
    params.reply_buffer = &to.reply;
    stream.outcomes.push_back(ucp.ucp_atomic_op_nbx(endpoint, static_cast<int>(operation.local),
                                                    &to.operand, 1, operation.remote, operation.key,
                                                    &params));
  } else if (endpoint) {
    const u64 bytes = std::min(operation.bytes, kSlice);
    void* const local = at<void>(operation.local);
    if (operation.kind == Operation::kPut && bytes) {
      stream.landing = kUnflushed;
      stream.last_put = operation.remote + bytes - 1;
      stream.last_key = operation.key;
    }
    stream.outcomes.push_back(
        operation.kind == Operation::kPut
            ? ucp.ucp_put_nbx(endpoint, local, bytes, operation.remote, operation.key, &kPlain)
            : ucp.ucp_get_nbx(endpoint, local, bytes, operation.remote, operation.key, &kPlain));
    operation.local += bytes;
    operation.remote += bytes;
    operation.bytes -= bytes;
    if (operation.bytes) return true;
  }
  stream.queue.pop_front();
  return true;
}

void Zone::complete(Contact& to, Stream& stream, u64 ticket) {
  if (to.peer->failure == UCS_OK) store_system(&stream.completed, ticket);
  ring_bell(layout_.bell);
}

char* Zone::locate(u64 place, u64 bytes) const {
  const Span& span = place & kInWindow ? layout_.window : layout_.mailboxes;
  const u64 offset = place & ~kInWindow;
  return offset <= span.bytes && bytes <= span.bytes - offset ? at<char>(span.address + offset)
                                                              : nullptr;
}

void Zone::receive(const Parcel& parcel, const char* body) {
  if (static_cast<size_t>(parcel.rank) >= peers_.size()) return;
  if (parcel.kind == kWrite) {
    write(parcel, body);
  } else if (parcel.kind == kConfirmed) {
    complete(contact(parcel.rank), contact(parcel.rank).ordered, parcel.word);
  } else if (parcel.kind == kStatus || parcel.kind == kBusy) {
    mirror(parcel, body);
  } else {
    questions_.push_back(parcel);
    wire_.note_work(this);
  }
}

void Zone::write(const Parcel& parcel, const char* body) {
  for (int i = 0; i < 2; body += parcel.bytes[i++]) {
    char* const target = locate(parcel.places[i], parcel.bytes[i]);
    if (!target) return;
    std::memcpy(target, body, parcel.bytes[i]);
  }
  if (auto* counter = reinterpret_cast<u64*>(locate(parcel.word, sizeof(u64)))) {
    store_system(counter, load_system(counter) + 1);  // the release publishes the pieces
    ring_bell(layout_.bell);
  }
}

void Zone::answer(const Parcel& parcel) {
  Contact& to = contact(parcel.rank);
  if (parcel.kind == kLeft) {
    ++children_gone_;
  } else if (parcel.kind == kRelease) {
    for (const int child : children()) wire_.send(*peers_[child], pack(kRelease));
    is_released_ = true;
    if (wire_.on_release) wire_.on_release();
  } else if (parcel.kind == kConfirm) {
    wire_.send(*to.peer, pack(kConfirmed, parcel.word));
  } else if (!to.ordered.is_idle()) {  // news of our leaving must not overtake our last signals
    wire_.send(*to.peer, pack(kBusy));
  } else {
    const auto size = static_cast<u32>(layout_.status.bytes);
    Bytes bytes = wire_.pack({0, 0, id_, kStatus, rank_, wire_.exiting, {}, {size}});
    u64* const words = reinterpret_cast<u64*>(&bytes.parcel() + 1);
    for (u32 i = 0; i < size / sizeof(u64); ++i) {
      words[i] = load_system(at<u64>(layout_.status.address) + i);  // a stamp, then what it guards
    }
    wire_.send(*to.peer, std::move(bytes));
  }
}

void Zone::mirror(const Parcel& parcel, const char* body) {
  Contact& from = contact(parcel.rank);
  from.is_asking = false;
  if (parcel.bytes[0] != layout_.status.bytes) return;
  u64* const words =
      at<u64>(layout_.mailboxes.address + parcel.rank * layout_.box_bytes + layout_.mirror_offset);
  for (size_t i = parcel.bytes[0] / sizeof(u64); i--;) {
    u64 word;
    std::memcpy(&word, body + i * sizeof word, sizeof word);
    store_system(words + i, word);  // backwards, so that each stamp follows what it guards
  }
  from.has_exited = parcel.word;
}

Standing Zone::inquire(int rank, double longest_silence) {
  const Guard guard(wire_.lock);
  Contact& to = contact(rank);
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
    wire_.send(*to.peer, pack(kAsk));
  }
  if (to.peer->failure != UCS_OK) return kBroken;
  if (to.is_asking && to.silence > longest_silence) return kSilent;
  return to.has_exited ? kExited : kAnswering;
}

bool Zone::has_answered(int rank) {
  const Guard guard(wire_.lock);
  const Contact& to = contact(rank);
  return !to.is_asking || seconds_now() < to.asked_at + kPatience;
}

Status Zone::failure(int rank) {
  const Guard guard(wire_.lock);
  return peers_[rank]->failure;
}

// Of the binomial tree, in which a rank's parent is itself without its lowest bit.
std::vector<int> Zone::children() const {
  std::vector<int> ranks;
  for (size_t bit = 1; !(rank_ & bit) && rank_ + bit < peers_.size(); bit *= 2) {
    ranks.push_back(static_cast<int>(rank_ + bit));
  }
  return ranks;
}

void Zone::leave() {
  const Guard guard(wire_.lock);
  is_leaving_ = true;
  for (auto& [rank, to] : contacts_) {
    if (!to.ordered.is_settled()) {  // a queued put needs the flush too
      enqueue(to, to.ordered, {Operation::kFinish, to.ordered.completed});
    }
  }
  wire_.note_work(this);
}

bool Zone::is_released() {
  const Guard guard(wire_.lock);
  return is_released_;
}

bool Zone::work(bool& moved) {
  for (const Parcel& question : std::exchange(questions_, {})) answer(question);
  for (size_t i = working_.size(); i--;) {
    Contact& to = *working_[i];
    if (pump(to, to.ordered) | pump(to, to.pushes)) moved = true;
    to.is_listed = !(to.ordered.is_idle() && to.pushes.is_idle());
    if (!to.is_listed) working_.erase(working_.begin() + i);
  }
  if (is_leaving_ && working_.empty() && children_gone_ == children().size()) {
    is_leaving_ = false;
    if (rank_) {
      wire_.send(*peers_[rank_ & (rank_ - 1)], pack(kLeft));
    } else {
      answer({0, 0, id_, kRelease, rank_});
    }
  }
  return !working_.empty() || !questions_.empty();
}

}  // namespace sdmacoll
