"""Turns the rounds of a Schedule into the ops of the collective kernel.

Both ends cut a message alike into pieces of a slot each. A round's first pieces leave before its
local work, and each later one before the piece ahead of it is awaited, so links stay busy while
kernels reduce and copy out. An operand is reduced in its slot. A long message for a receive buffer
that peers can map skips the slots, by its receiver's choice alone.
"""

cimport cython
from libcpp.algorithm cimport rotate, stable_sort

from ..._base.reduction cimport element_bytes, partial_bytes
from ..._gpu.native cimport (
    kAwait, kAwaitLanded, kBySdma, kByStores, kChannelKinds, kClaim, kCopy, kCredit, kFromPartials,
    kFromPeer, kJoins, kMostOps, kNoLanding, kOperand, kPost, kPublish, kPut, kReduce, kSlots,
    kTake, kToPartials, kToPeer)
from ..call.buffers cimport overlap
from ..call.operation cimport Call, has_own_counts, received_bytes, sent_bytes
from ..schedule.schedule cimport COPY, LOCAL_REDUCE, OPERAND, PAIRWISE_EXCHANGE, RECEIVE, SEND


cdef enum:
    MOST_IN_FLIGHT = 512  # SDMA sources that are tracked


cdef bint comes_before(const Piece& one, const Piece& other) noexcept nogil:
    return one.step < other.step


cdef inline size_t end_of_step(const vector[Piece]& pieces, size_t at, u32 step) noexcept nogil:
    while at < pieces.size() and pieces[at].step == step:
        at += 1
    return at


cdef inline u64 bytes_written(const Call* call, const Move* move) noexcept nogil:
    if move.act == COPY:
        return move.nbytes
    return move.nbytes * (
        partial_bytes(call.reduction) if move.to_partials else element_bytes(call.reduction))


@cython.final
cdef class Lowering:
    cdef void lower(self) noexcept nogil:
        """The call that the schedule has begun. The handshakes come first, in the order of `peers`,
        and lack their grants."""
        cdef int peer, index
        cdef size_t body
        cdef u64 round
        self.contacts.resize(self.schedule.call.size)
        self.tallies.resize(self.schedule.call.size * kChannelKinds)
        for peer in self.peers:
            self.contacts[peer] = Contact(False, False, False, 0)
            self.tallies[peer * kChannelKinds + kBySdma].sent = 0
            self.tallies[peer * kChannelKinds + kBySdma].landed = 0
        self.ops.clear()
        self.peers.clear()
        self.has_long = self.has_heard_machine = False
        for index in range(self.schedule.starts[self.schedule.machine],
                           self.schedule.starts[self.schedule.machine + 1]):
            self.meet(self.schedule.members[index])
        for round in range(self.schedule.rounds):
            self.schedule.plan_round(round)
            self.lower_round()
        for peer in self.peers:
            self.take_handshake(peer * kChannelKinds)
        self.await_sources(0, ~0ULL)
        body = self.ops.size()
        for peer in self.peers:
            self.add_handshake(kPost, peer)
        rotate(self.ops.begin(), self.ops.begin() + body, self.ops.end())

    cdef Op* emit(self, u8 kind, u32 channel, u64 source, u64 target, u64 nbytes) noexcept nogil:
        self.ops.push_back(Op(kind, self.next_flags, channel, source, target, nbytes))
        self.next_flags = 0
        return &self.ops.back()

    cdef void meet(self, int peer) noexcept nogil:
        if peer != self.schedule.call.rank and not self.contacts[peer].is_posted:
            self.contacts[peer].is_posted = True
            self.peers.push_back(peer)

    cdef void add_handshake(self, u8 kind, int peer) noexcept nogil:
        cdef const Call* call = self.schedule.call
        cdef Op* op = self.emit(kind, peer * kChannelKinds, 0, 0, 0)
        if has_own_counts(call.operation):
            op.source, op.target = sent_bytes(call, peer), received_bytes(call, peer)

    cdef void take_handshake(self, u32 channel) noexcept nogil:
        """As late as can be, so that short pieces leave without it."""
        cdef int peer = channel // kChannelKinds
        if not self.contacts[peer].is_taken:
            self.contacts[peer].is_taken = True
            self.add_handshake(kTake, peer)

    cdef void hear_machine(self) noexcept nogil:
        """Before a write to a grant. If any rank disagrees or stays away, receivers give up, and
        may reuse their buffers."""
        cdef int index
        for index in range(self.schedule.starts[self.schedule.machine],
                           self.schedule.starts[self.schedule.machine + 1]):
            if self.schedule.members[index] != self.schedule.call.rank:
                self.take_handshake(self.schedule.members[index] * kChannelKinds)
        self.has_heard_machine, self.next_flags = True, kJoins

    cdef void lower_round(self) noexcept nogil:
        cdef const Move* move
        cdef size_t index, sent, received = 0, end
        cdef u32 step = 0
        cdef int landings
        self.sends.clear()
        self.receives.clear()
        # Landings come last, since their credits come only at the round's end.
        for landings in range(2):
            for index in range(self.schedule.moves.size()):
                move = &self.schedule.moves[index]
                if move.act in (SEND, RECEIVE) and (move.landing != kNoLanding) == landings:
                    self.cut(move)
        stable_sort(self.sends.begin(), self.sends.end(), comes_before)
        stable_sort(self.receives.begin(), self.receives.end(), comes_before)
        sent = end_of_step(self.sends, 0, 0)
        self.send(0, sent, True)
        self.compute()
        self.send(0, sent, False)
        while sent < self.sends.size() or received < self.receives.size():
            end = end_of_step(self.sends, sent, step + 1)
            self.send(sent, end, False)
            sent, end = end, end_of_step(self.receives, received, step)
            self.receive(received, end)
            received, step = end, step + 1
        self.await_landings()
        for index in range(self.sends.size()):
            self.tallies[self.sends[index].channel].pieces[0] = 0
        for index in range(self.receives.size()):
            self.tallies[self.receives[index].channel].pieces[1] = 0

    cdef void cut(self, const Move* move) noexcept nogil:
        cdef bint is_on_node = self.schedule.machine_of[move.peer] == self.schedule.machine
        cdef bint is_long = move.nbytes > self.sizes.longest_short, receives = move.act == RECEIVE
        cdef u64 slot = self.sizes.long_slot if is_on_node else self.sizes.off_node_slot, done = 0
        cdef Piece piece
        self.meet(move.peer)
        if not move.nbytes and self.schedule.algorithm == PAIRWISE_EXCHANGE:
            return  # the handshake compares the counts
        self.has_long |= is_long
        piece.channel = move.peer * kChannelKinds + (
            kBySdma if is_long and is_on_node and self.has_sdma else kByStores)
        piece.is_operand, piece.is_done = move.is_operand and move.nbytes <= slot, False
        while done == 0 or done < move.nbytes:
            piece.step = self.tallies[piece.channel].pieces[receives]
            self.tallies[piece.channel].pieces[receives] += 1
            piece.address = self.areas[<int>move.spot.area] + move.spot.offset + done
            piece.nbytes, piece.landing = min(slot, move.nbytes - done), kNoLanding
            if is_long and is_on_node and move.landing != kNoLanding:
                piece.landing = move.landing + done
            if receives:
                self.receives.push_back(piece)
            else:
                self.sends.push_back(piece)
            done += slot

    cdef bint is_written_here(self, const Piece* piece) noexcept nogil:
        """By the round's local work."""
        cdef const Move* move
        cdef size_t index
        for index in range(self.schedule.moves.size()):
            move = &self.schedule.moves[index]
            if move.act in (COPY, LOCAL_REDUCE) and overlap(
                    piece.address, piece.nbytes, self.areas[<int>move.spot.area] + move.spot.offset,
                    bytes_written(self.schedule.call, move)):
                return True
        return False

    cdef void send(self, size_t first, size_t end, bint is_early) noexcept nogil:
        """Pieces of one step, and so of different channels."""
        cdef vector[Piece*] by_stores
        cdef Piece* piece
        cdef size_t index
        for index in range(first, end):
            piece = &self.sends[index]
            if piece.is_done or (is_early and self.is_written_here(piece)):
                continue
            piece.is_done = True
            if piece.landing != kNoLanding and not self.has_heard_machine:
                self.hear_machine()
            if piece.channel % kChannelKinds == kByStores:
                self.emit(kClaim, piece.channel, 0, piece.landing, 0)
                by_stores.push_back(piece)
                continue
            self.emit(kPut, piece.channel, piece.address, piece.landing, piece.nbytes).flags |= (
                kToPeer)
            self.tallies[piece.channel].sent += 1
            self.in_flight.push_back(
                Span(piece.address, piece.nbytes, piece.channel, self.tallies[piece.channel].sent))
        for piece in by_stores:
            self.add_copy(kToPeer, piece.channel, piece.address, piece.landing, piece.nbytes)
        for piece in by_stores:
            self.emit(kPublish, piece.channel, 0, 0, piece.nbytes)
        if self.in_flight.size() > MOST_IN_FLIGHT:
            self.await_sources(0, ~0ULL)

    cdef void compute(self) noexcept nogil:
        cdef const Move* move
        cdef size_t index, first = 0
        cdef u64 address
        cdef Span operand
        for index in range(self.schedule.moves.size()):
            move = &self.schedule.moves[index]
            address = self.areas[<int>move.spot.area] + move.spot.offset
            if move.act == COPY:
                self.add_copy(0, 0, self.areas[<int>move[-1].spot.area] + move[-1].spot.offset,
                              address, move.nbytes)
            elif move.act == LOCAL_REDUCE and move.nbytes:
                self.await_sources(address, bytes_written(self.schedule.call, move))
                for first in range(first, index):
                    self.add_operand(&self.schedule.moves[first])
                self.emit(kReduce, 0, 0, address, move.nbytes).flags |= (
                    kFromPartials * move.from_partials | kToPartials * move.to_partials)
            if move.act != OPERAND:
                first = index + 1
        for operand in self.operands:
            self.tallies[operand.channel].has_operand = False
            self.credit(operand.channel)
        self.operands.clear()

    cdef void add_operand(self, const Move* move) noexcept nogil:
        cdef u64 address = self.areas[<int>move.spot.area] + move.spot.offset
        cdef Span operand
        for operand in self.operands:
            if operand.address == address:  # it is still in its slot
                self.emit(kOperand, operand.channel, operand.number, 0, 0).flags |= kFromPeer
                return
        self.emit(kOperand, 0, address, 0, 0)

    cdef void receive(self, size_t first, size_t end) noexcept nogil:
        """Pieces of one step."""
        cdef Piece* piece
        cdef Tally* tally
        cdef size_t index
        for index in range(first, end):
            piece, tally = &self.receives[index], &self.tallies[self.receives[index].channel]
            self.take_handshake(piece.channel)
            tally.held += 1
            if piece.landing != kNoLanding and self.may_grant:
                piece.is_done = tally.has_landings = True
                self.contacts[piece.channel // kChannelKinds] = Contact(
                    True, True, True, piece.address - piece.landing)
                continue
            self.emit(kAwait, piece.channel, 0, 0, tally.held)
            if piece.is_operand and tally.pieces[1] < kSlots:  # the next round needs a slot
                piece.is_done = tally.has_operand = True
                self.operands.push_back(Span(piece.address, 0, piece.channel, tally.held - 1))
        for index in range(first, end):
            piece = &self.receives[index]
            if not piece.is_done:
                self.await_sources(piece.address, piece.nbytes)
        for index in range(first, end):
            piece = &self.receives[index]
            if not piece.is_done:
                self.add_copy(kFromPeer, piece.channel, self.tallies[piece.channel].held - 1,
                              piece.address, piece.nbytes)
        for index in range(first, end):
            if not self.receives[index].is_done:
                self.credit(self.receives[index].channel)

    cdef void await_landings(self) noexcept nogil:
        cdef Piece piece
        cdef bint has_any = False
        for piece in self.receives:
            if self.tallies[piece.channel].has_landings:
                self.tallies[piece.channel].has_landings, has_any = False, True
                self.emit(kAwait, piece.channel, 0, 0, self.tallies[piece.channel].held)
                self.credit(piece.channel)
        if has_any:  # another wave may pass them on
            self.next_flags = kJoins

    cdef void credit(self, u32 channel) noexcept nogil:
        if self.tallies[channel].held and not self.tallies[channel].has_operand:
            self.emit(kCredit, channel, 0, 0, self.tallies[channel].held)
            self.tallies[channel].held = 0

    cdef void add_copy(self, u8 flags, u32 channel, u64 source, u64 target,
                       u64 nbytes) noexcept nogil:
        cdef u64 read = 0 if flags & kFromPeer else nbytes
        cdef u64 written = 0 if flags & kToPeer else nbytes
        cdef size_t back
        cdef Op* op
        if nbytes == 0:
            return
        self.await_sources(target, written)
        for back in range(1, min(self.ops.size(), <size_t>kMostOps) + 1):
            op = &self.ops[self.ops.size() - back]
            if op.kind != kCopy:
                break
            if (not op.flags & kToPeer and (overlap(op.target, op.bytes, source, read)
                                            or overlap(op.target, op.bytes, target, written))
                    or not op.flags & kFromPeer and overlap(op.source, op.bytes, target, written)):
                self.next_flags = kJoins
            if op.flags & kJoins:
                break
        op = <Op*>NULL if self.ops.empty() or flags or self.next_flags else &self.ops.back()
        if (op != NULL and op.kind == kCopy and not op.flags & (kFromPeer | kToPeer)
                and op.source + op.bytes == source and op.target + op.bytes == target):
            op.bytes += nbytes
        else:
            self.emit(kCopy, channel, source, target, nbytes).flags |= flags

    cdef void await_sources(self, u64 address, u64 nbytes) noexcept nogil:
        """Those bytes are about to change, so no SDMA engine may still be reading them."""
        cdef size_t index, kept = 0
        cdef Span span
        cdef Tally* tally
        for index in range(self.in_flight.size() if nbytes else 0, 0, -1):  # the latest first
            span = self.in_flight[index - 1]
            tally = &self.tallies[span.channel]
            if span.number > tally.landed and overlap(span.address, span.nbytes, address, nbytes):
                tally.landed = span.number
                self.emit(kAwaitLanded, span.channel, 0, 0, tally.sent - span.number)
        for index in range(self.in_flight.size()):
            span = self.in_flight[index]
            if span.number > self.tallies[span.channel].landed:
                self.in_flight[kept], kept = span, kept + 1
        self.in_flight.resize(kept)
