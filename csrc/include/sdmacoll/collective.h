// The collective kernel: an interpreter of ops.
//
// Block 0 runs the control ops, with a wave for each peer, and alone waits for other GPUs. It hands
// runs of work to all blocks as tasks. The other blocks end with the last of those.
#pragma once

#include "launch.h"
#include "local_reduce.h"

namespace sdmacoll {

constexpr u32 kReportsBeforeYield = 16;  // a few milliseconds

// In a block's shared memory.
struct BlockState {
  Op ops[kMostOps];
  u64 operands[kMostOperands];
  u64 word;  // from one thread to the others
  bool is_halted;
};

struct Collective {
  static constexpr u64 kLastTask = 1 << 16, kSerialUnit = 1 << 17;

  const LaunchHeader& launch;
  BlockState& block;
  const u32 thread = thread_index();
  u64 task = 0;  // a serial number, and under that kLastTask and 8 bits for each end of its ops
  // Block 0's.
  u32 next_op = 0;
  u64 resume = 0;  // the index in the call below which this wave has done its control ops
  bool has_halted = false;

  SDMACOLL_FN void run() {
    if (thread == 0) {
      block.word = load_agent(&launch.grid->cursor);
      block.is_halted = is_stopped(launch.status);  // and then the memory may be someone else's
    }
    if (!is_halted()) run_ops();
    if (launch.mark && block_index() == 0 && thread == 0) store_system(launch.mark, 0);
  }

 private:
  // `work` is large. With one caller it is inlined, and the kernel needs no scratch memory.
  SDMACOLL_FN void run_ops() {
    const bool leads = block_index() == 0;
    const bool is_next = leads && block.word >= launch.first;  // or an earlier launch has yielded
    next_op = is_next ? static_cast<u32>(block.word - launch.first) : launch.count;
    if (is_next) resume = load_agent(launch.grid->resume + thread / kWaveThreads);
    while (leads ? lead_to_task() : await_task()) {
      work(task >> 8 & 255, task & 255);
      leads ? await_followers() : report_task();
    }
    if (is_next && thread % kWaveThreads == 0) save_position();
  }

  SDMACOLL_FN bool lead_to_task() {
    while (next_op < launch.count && !has_halted) {
      const u32 first = next_op, end = end_of_run(first);
      if (block.ops[first].kind >= Op::kCopy) {
        next_op = end;
        return announce((end >= launch.work_end) * kLastTask | first << 8 | end);
      }
      if (thread % kWaveThreads == 0) resume = run_controls(first, end);
      if (!(has_halted = is_halted())) next_op = end;
    }
    return !(task & kLastTask) && announce(kLastTask);
  }

  SDMACOLL_FN bool has_follower() const { return thread && thread < launch.blocks; }

  SDMACOLL_FN bool announce(u64 next) {
    task = next;
    if (has_follower()) {
      task |= (load_agent(launch.grid->tasks + thread) / kSerialUnit + 1) * kSerialUnit;
      release_system();  // the channels' counters before the task
      store_system(launch.grid->tasks + thread, task);
    }
    return true;
  }

  SDMACOLL_FN void await_followers() {
    if (has_follower() && !wait_silently({launch.grid->done + thread, task}, launch.status)) {
      block.is_halted = true;
    }
    has_halted = is_halted();
  }

  SDMACOLL_FN void save_position() const {
    GridState& grid = *launch.grid;
    store_agent(grid.resume + thread / kWaveThreads, has_halted ? resume : 0);
    if (thread) return;
    const u64 position = launch.first + next_op;
    store_agent(&grid.cursor, !has_halted && launch.ends_call ? 0 : position);
    if (!has_halted) return;
    is_stopped(launch.status) ? revoke_grants()
                              : store_system(&launch.status->yielded, position + 1);
  }

  SDMACOLL_FN bool await_task() {
    if (task & kLastTask) return false;
    if (thread == 0) {
      const Condition need{launch.grid->tasks + block_index(),
                           load_agent(launch.grid->done + block_index()) + 1};
      block.is_halted = !wait_silently(need, launch.status);
      block.word = load_system(need.word);
    }
    if (is_halted()) return false;
    task = block.word;
    return true;
  }

  SDMACOLL_FN void report_task() const {
    sync_block();
    if (thread == 0) store_system(launch.grid->done + block_index(), task);
  }

  SDMACOLL_FN bool is_halted() const {
    sync_block();
    const bool answer = block.is_halted;
    sync_block();
    return answer;
  }

  SDMACOLL_FN u32 end_of_run(u32 at) const {
    const u8 kind = block.ops[at].kind;
    if (kind == Op::kOperand) {
      while (block.ops[at].kind == Op::kOperand) ++at;
      return at + 1;
    }
    for (++at; at < launch.count && !(block.ops[at].flags & Op::kJoins); ++at) {
      if (kind == Op::kCopy ? block.ops[at].kind != kind : block.ops[at].kind >= Op::kCopy) break;
    }
    return at;
  }

  SDMACOLL_FN void work(u32 first, u32 end) const {
    if (first == end) return;
    block.ops[first].kind == Op::kCopy ? copy(first, end - first) : reduce(first, end - 1 - first);
    release_system();  // every wave's stores, before whatever announces them
  }

  // Waves are dealt to the copies, so that all links are busy at once.
  SDMACOLL_FN void copy(u32 first, u32 count) const {
    const u32 waves = launch.blocks * kWaves, wave = block_index() * kWaves + thread / kWaveThreads;
    for (u32 index = wave % count; index < count; index += waves) {
      const Op& op = block.ops[first + index];
      const u64 sharers = count < waves ? (waves - 1 - index) / count + 1 : 1;
      const Share share{wave / count * kWaveThreads + thread % kWaveThreads,
                        sharers * kWaveThreads};
      copy_share(target_of(op), source_of(op), op.bytes, share);
    }
  }

  SDMACOLL_FN void reduce(u32 first, u32 count) const {
    if (thread < count) block.operands[thread] = source_of(block.ops[first + thread]);
    sync_block();
    const Op& op = block.ops[first + count];
    const bool to_partials = op.flags & Op::kToPartials;
    const Share share{u64{block_index()} * kBlockThreads + thread,
                      u64{launch.blocks} * kBlockThreads};
    const GpuReduce job{
        block.operands, count,    divisor_of(launch.reduction, to_partials, launch.ranks),
        op.target,      op.bytes, share};
    dispatch(launch.reduction, op.flags & Op::kFromPartials, to_partials, job);
  }

  SDMACOLL_FN u64 source_of(const Op& op) const {
    return op.flags & Op::kFromPeer ? launch.channels[op.channel].next_incoming(op.source)
                                    : op.source;
  }

  SDMACOLL_FN u64 target_of(const Op& op) const {
    if (!(op.flags & Op::kToPeer)) return op.target;
    const u64 grant = grant_for(op);
    return grant ? grant + op.target : launch.channels[op.channel].next_outgoing();
  }

  SDMACOLL_FN u64 grant_for(const Op& op) const {
    if (op.target == kNoLanding) return 0;
    const Channel& channel = launch.channels[op.channel - op.channel % kChannelKinds];
    return load_system(&handshake_at(channel.next_incoming(kSlots - 1)).grant);
  }

  static SDMACOLL_FN Handshake& handshake_at(u64 address) {
    return *reinterpret_cast<Handshake*>(address);
  }

  // One lane's. Returns the new `resume`.
  SDMACOLL_FN u64 run_controls(u32 at, u32 end) const {
    for (; at < end; ++at) {
      const Op& op = block.ops[at];
      if (op.channel / kChannelKinds % kWaves != thread / kWaveThreads) continue;
      if (launch.first + at >= resume && !control(op)) {
        block.is_halted = true;
        break;
      }
    }
    drain();  // the channels' counters before the block's barrier
    return launch.first + at > resume ? launch.first + at : resume;
  }

  // An op that yields has done nothing yet.
  SDMACOLL_FN bool control(const Op& op) const {
    Channel& channel = launch.channels[op.channel];
    const int peer = op.channel / kChannelKinds;
    switch (op.kind) {
      case Op::kPost:
        write_handshake(op, handshake_at(channel.next_outgoing()));
        [[fallthrough]];
      case Op::kPublish:
        return channel.publish(op.kind == Op::kPost ? sizeof(Handshake) : op.bytes, launch.status);
      case Op::kTake:
        return await({channel.arrived, load_agent(&channel.consumed) + 1}, peer) &&
               take_handshake(op, channel, peer);
      case Op::kClaim:
      case Op::kPut:
        if (!grant_for(op) && !await(channel.has_room(), peer)) return false;
        return op.kind == Op::kClaim ||
               channel.put(target_of(op), op.source, op.bytes, launch.status);
      case Op::kAwait:
        return await({channel.arrived, load_agent(&channel.consumed) + op.bytes}, peer);
      case Op::kCredit:
        return channel.credit(op.bytes, launch.status);
      default:
        return await({channel.landed, load_agent(&channel.sent) - op.bytes}, kOwnEngine);
    }
  }

  SDMACOLL_FN bool await(const Condition& need, int peer) const {
    for (u32 reports = 0; !wait_briefly(need); ++reports) {
      if (reports == 0) report_call();
      if (!report_stall(need, peer, launch.status)) return false;
      if (launch.yields && reports == kReportsBeforeYield) return false;
    }
    return true;
  }

  SDMACOLL_FN void report_call() const {
    for (u32 i = 0; i < kCallWords; ++i) store_system(launch.status->call + i, launch.call[i]);
    store_system(&launch.status->call_number, launch.call_number);
    release_system();  // before the stall or failure that it explains
  }

  SDMACOLL_FN void write_handshake(const Op& op, Handshake& handshake) const {
    store_system(&handshake.grant, op.bytes);
    for (u32 i = 0; i < kCallWords; ++i) store_system(handshake.call + i, launch.call[i]);
    store_system(&handshake.sends, op.source);
    store_system(&handshake.expects, op.target);
    release_system();  // the contents before the counter
  }

  SDMACOLL_FN bool take_handshake(const Op& op, Channel& channel, int peer) const {
    const Handshake& theirs = handshake_at(channel.next_incoming(0));
    store_agent(&channel.consumed, load_agent(&channel.consumed) + 1);
    u64 call[kCallWords], difference = 0;
    for (u32 i = 0; i < kCallWords; ++i) call[i] = load_system(theirs.call + i);
    const u64 counts[kCallWords] = {op.source, op.target, load_system(&theirs.sends),
                                    load_system(&theirs.expects)};
    for (u32 i = 0; i + 1 < kCallWords; ++i) difference |= call[i] ^ launch.call[i];
    if (!difference && counts[0] == counts[3] && counts[1] == counts[2]) return true;
    if (!compare_swap_agent(&launch.grid->has_failed, 0, 1)) return false;  // one wave reports
    report_call();
    for (u32 i = 0; i < kCallWords; ++i) {
      store_system(launch.status->detail + i, difference ? call[i] : counts[i]);
    }
    return fail(launch.status, difference ? kDisagreement : kOtherCounts, peer);
  }

  // The receive buffer may be freed now, so a peer that comes late must write to its slots instead.
  SDMACOLL_FN void revoke_grants() const {
    for (u32 peer = 0; peer < launch.ranks; ++peer) {
      const Channel& channel = launch.channels[peer * kChannelKinds];
      if (!channel.outgoing || channel.off_node) continue;
      const u64 last = channel.outgoing + channel.slot(load_agent(&channel.sent) - 1);
      store_system(&handshake_at(last).grant, 0);
    }
  }
};

}  // namespace sdmacoll
