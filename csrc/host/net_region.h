// The memory of one team that ranks on other machines reach, and the operations on theirs.
//
// A short put-signal is one active message, which the target's progress applies. As an RMA put it
// would need a flush before its signal, and so three trips instead of one. Longer transfers are RMA
// puts and gets, and an active message that follows them waits until they have landed. On
// InfiniBand and RoCE a flush shows only that the target's network card has them, and an active
// message takes another queue pair. So after the flush we read the last byte back, which the card
// answers behind the earlier writes. Over a network without RMA, those and atomics are active
// messages too.
#pragma once

#include <deque>

#include "net_worker.h"

namespace sdmacoll {

// A place is an offset in the target's mailboxes, or with this bit in its window.
constexpr u64 kInWindow = 1ull << 62;
constexpr u64 kNoCounter = ~0ull;

struct Span {
  u64 address, bytes;
};

struct Iov {
  u64 source, place, bytes;
};

enum Standing { kAnswering, kExited, kBroken, kSilent };

struct Layout {
  Span mailboxes;  // a box for each rank, which starts with the mirror of its status
  u64 box_bytes;
  u64 mirror_offset;
  Span status;  // ours. Its words are read forwards and mirrored backwards.
  Span window;
  Bell* bell;  // rung whenever anything arrives or completes
};

class NetRegion {
 public:
  // These take the net worker's lock.
  NetRegion(NetWorker* worker, u64 id, int rank, const std::vector<Peer*>& peers,
            const Layout& layout);
  void learn_window(int rank, u64 address, const std::string& key);

  // Copies the pieces now. They land together, and then the counter moves.
  void put_signal(int rank, const Iov* pieces, int count, u64 counter);
  // With the rank's window. `local` is in use until a quiet.
  void transfer(int rank, bool is_put, u64 local, u64 place, u64 bytes);
  // Each of these returns what holds once the operation is complete. It never does if that failed.
  Condition quiet(int rank);
  Condition atomic(int rank, int operation, u64 place, u64 width, u64 operand, u64 reply);
  u64 atomic_reply(int rank);

  Bulk* open_bulk(int rank, bool is_send, u64 tag, size_t scratch_bytes);
  // A bulk send cannot be cancelled. Before its buffer may change, its receiver gets our status.
  void withdraw_bulks();

  // Asks for a fresh mirror of the rank's status, now and then, and says what is known so far.
  Standing inquire(int rank, double longest_silence);
  bool has_answered(int rank);  // or has hardly had the time to
  int failure(int rank);

  // RMA checks no bounds, so the memory must outlive all ranks' use. They count their departures
  // up a tree, and its root sends the release down.
  void leave() { worker_.note_leaving(this); }  // these two take no lock
  bool is_released() const { return is_retired_; }

  // These need it held.
  void receive(const ActiveMessage& am, const char* body);
  bool work(bool& moved);  // returns whether any is left
  void begin_leaving();
  void retire_if_released();

 private:
  enum Kind : u32 {
    kWrite,
    kConfirm,
    kConfirmed,
    kAsk,
    kStatus,
    kBusy,
    kLeft,
    kRelease,
    kRead,
    kReadReply,
    kUpdate,
    kUpdateReply,  // where there is no RMA
  };

  struct Update {
    u64 operation, width, operand, reply;
  };

  struct Operation {
    enum { kPut, kGet, kAtomic, kSend, kFinish } kind;
    u64 local, remote, bytes;  // a kAtomic's `local` is its operation, and a kFinish's its ticket
    void* key;                 // which a kFinish destroys
    Bytes am;

    bool advance(u64 moved) {  // returns whether any bytes are left
      local += moved;
      remote += moved;
      return bytes -= moved;
    }
  };

  enum Landing { kLanded, kUnflushed, kUnread };  // of the puts so far

  struct Stream {
    std::deque<Operation> queue;
    std::vector<void*> outcomes;
    size_t replies;  // that are yet to come
    Landing landing;
    u64 last_put;  // the address of its last byte
    void* last_key;
    char read_back;
    u64 issued, completed;
    bool is_idle() const { return queue.empty() && outcomes.empty() && !replies; }
    bool is_settled() const { return is_idle() && landing == kLanded; }
  };

  struct Contact {
    Peer* peer;
    u64 window;
    std::string packed_key;
    void* key;
    Stream ordered;
    Stream atomics;  // apart, so that no active message waits for them
    u64 last_am, last_quiet;
    u64 operand, reply;
    double asked_at, inquired_at, silence;
    bool is_asking, has_exited, is_listed;
  };

  Contact& contact(int rank);
  void* window_key(Contact& to);
  Bytes pack(Kind kind, u64 word = 0) const;
  Bytes pack_status() const;
  void enqueue(Contact& to, Stream& stream, Operation operation);
  bool pump(Contact& to, Stream& stream);
  bool start(Contact& to, Stream& stream, Operation& operation);
  bool start_am(Contact& to, Stream& stream, Operation& operation);
  void serve(const ActiveMessage& am, const char* body);
  void complete(Contact& to, Stream& stream, u64 ticket);
  char* locate(u64 place, u64 bytes) const;
  void write(const ActiveMessage& am, const char* body);
  void answer(const ActiveMessage& am);
  void mirror(const ActiveMessage& am, const char* body);
  std::vector<int> children() const;

  NetWorker& worker_;
  const u64 id_;
  const int rank_;
  const std::vector<Peer*> peers_;
  const Layout layout_;
  std::unordered_map<int, Contact> contacts_;
  std::vector<Contact*> working_;
  std::vector<ActiveMessage>
      questions_;  // answered outside UCX's callback, as that may need an endpoint
  size_t children_gone_ = 0;
  bool is_leaving_ = false, is_released_ = false;
  std::atomic<bool> is_retired_{false};  // the net worker no longer knows it
};

}  // namespace sdmacoll
