"""Carries out collective calls on one machine: the opening, the choice of route and the body."""

cimport cython
from libc.string cimport memcpy

from .._base.native cimport Condition, Link, kRecv, kSend, kSignals, kStage, kWhole, load_system
from .._memory.arenas cimport Arenas
from .._transport.contract cimport BLOCKED, FINISHED, Progress, Transport
from . cimport lane as lanes
from .arguments cimport Arguments
from .board cimport Header, Places, board_bytes, header_of, inline_block, post
from .buffers cimport FORTRAN_ORDER, layouts_conflict
from .executor cimport GIL_FREE_BYTES, advance_plan, rewind
from .gpu.program cimport Program, offer_of
from .lane cimport release
from .planner cimport (
    BCAST, EAGER, INLINE, ON_HOST, PULL, PUSH, RECV_MAPPED, SEND_MAPPED, SPLIT, Call, block_bytes,
    block_offset, choose_route, make_offer, most_steps, plan_body, plan_opening, staging_bytes)
from .team cimport FAILED, Presence, Team, part_bytes
from .turns cimport (
    BODY, DISAGREED, DONE, FAULT, IDLE, LONG_COPY, ON_THE_GPU, OPENING, TAKEN_BACK, UNMAPPABLE,
    WAITING)
from .wait cimport wait

from .._base.errors import MismatchError
from . import explain as words


@cython.final
cdef class CollectiveExecutor(CollectiveLane):
    @staticmethod
    def part_bytes(Transport transport, int size):
        cdef Abilities* can = &transport.abilities
        return part_bytes(size, kSignals, board_bytes(can.inline_bytes) + staging_bytes(can, size))

    def __init__(self, machine, Transport transport, segment):
        self.can = transport.abilities
        self.team = Team("communicator", machine, transport, segment, kSignals)
        self.board = Board(self.team)
        self.reserve(most_steps(self.team.size))
        self.opening_steps.resize(self.team.size)
        self.opening.steps = self.opening_steps.data()
        for peer in range(self.team.size):
            self.team.links[peer].base[kStage] = (
                self.team.payload_of(peer) + board_bytes(self.can.inline_bytes))

    cdef int run(self, Arguments arguments) except -1:
        self.open(arguments)
        self.began = 0  # one deadline for all peers' headers
        cdef Outcome outcome = self.step(GIL_FREE_BYTES)
        while outcome != DONE:
            if outcome == WAITING:
                if self.phase == BODY:
                    self.began = 0
                wait(self, self.team.timeout, self.team.spins)
                outcome = self.step(GIL_FREE_BYTES)
            elif outcome == LONG_COPY:
                with nogil:
                    outcome = self.step(kWhole)
            else:
                self.failure = outcome
                raise self.failure_error()
        return self.route

    cdef void open(self, Arguments arguments) noexcept nogil:
        cdef const Call* call = &arguments.call
        cdef Link* own = &self.team.links[call.rank]
        cdef void* heap = self.team.heaps[call.rank]
        cdef u64 send = arguments.send.address, recv = arguments.recv.address
        cdef Places places = Places(0, 0)
        own.base[kSend], own.base[kRecv] = send, recv
        if call.largest >= self.can.direct_bytes:
            places.send = (<Arenas>heap).offset_of(send, arguments.send.nbytes)
            places.recv = (<Arenas>heap).offset_of(recv, arguments.recv.nbytes)
        self.offer = make_offer(call, &self.can, places.send != 0, places.recv != 0)
        if call.residence != ON_HOST:  # the header only says which call it is
            self.offer, send, recv = offer_of(self.program), 0, 0
        if not self.offer & SEND_MAPPED:
            places.send = send
        if not self.offer & RECV_MAPPED:
            places.recv = recv

        self.unchecked = plan_opening(&self.opening, call, self.offer, self.unchecked)
        post(self.board, call, self.offer, arguments.recv.layout, places, <char*>send,
             self.opening.steps[0].bytes)
        self.call, self.layout, self.common = call, arguments.recv.layout, self.offer
        self.phase, self.awaited = OPENING, 1
        if self.offer & INLINE:  # while the headers are on their way
            plan_body(&self.plan, call, &self.can, EAGER)

    cdef Outcome step(self, u64 most) noexcept nogil:
        cdef Outcome outcome
        if self.phase == OPENING:
            outcome = self.await_headers()
            if outcome != DONE:
                return outcome
            if self.call.residence != ON_HOST:
                return self.begin_program(most)
            self.route = choose_route(self.call, &self.can, self.common)
            if self.route == EAGER:
                self.copy_inline_blocks()
                return self.complete()
            outcome = self.begin_body()
            if outcome != DONE:
                return outcome
        elif self.phase == ON_THE_GPU:
            return self.run_program(most)
        if self.plan.footprint >= most:
            return LONG_COPY
        return self.run_body()

    cdef inline Outcome await_headers(self) noexcept nogil:
        """The rest of the opening. It leaves in `common` what all the headers offer."""
        cdef const Call* call = self.call
        cdef Header* header
        cdef int peer
        while self.awaited < self.opening.count:
            peer = self.opening.steps[self.awaited].peer
            header = header_of(self.board, peer)
            if load_system(&header.sequence) < self.board.sequence:
                self.need = Condition(&header.sequence, self.board.sequence)
                self.bell = &self.team.presences[peer].bell
                return WAITING
            if header.digest != self.board.digest or (
                    layouts_conflict(self.layout, header.layout) and call.operation == BCAST
                    and (call.root == call.rank or call.root == peer)):
                self.culprit = peer
                return DISAGREED
            self.common &= header.offer
            if header.offer & INLINE:
                self.team.links[peer].base[kSend] = <u64>inline_block(
                    header, block_bytes(call, peer))
                self.team.links[peer].unmapped = 0
            self.awaited += 1
        return DONE

    cdef inline void copy_inline_blocks(self) noexcept nogil:
        """An eager plan is only short copies from send regions, which need no transport."""
        cdef char* recv = <char*>self.team.links[self.call.rank].base[kRecv]
        cdef const Step* step
        for step in self.plan.steps[:self.plan.count]:
            memcpy(recv + step.target_offset, <char*>self.team.links[step.peer].base[kSend],
                   step.bytes)

    cdef Outcome begin_body(self) noexcept nogil:
        """Point the links at the buffers that the route needs, which peers' headers granted."""
        cdef const Call* call = self.call
        cdef Header* header
        cdef int peer
        cdef bint reads = self.route == PULL or self.route == SPLIT
        cdef bint writes = self.route == PUSH or self.route == SPLIT
        self.phase = BODY
        plan_body(&self.plan, call, &self.can, self.route)
        rewind(self)
        for peer in range(call.size):
            if peer == call.rank:
                continue
            header, self.culprit = header_of(self.board, peer), peer
            if reads and block_bytes(call, peer) and not header.offer & INLINE:
                if not self.bind_region(
                        peer, kSend, header.attachment.places.send, header.offer & SEND_MAPPED):
                    return UNMAPPABLE
            if writes and block_bytes(call, call.rank):
                if not self.bind_region(
                        peer, kRecv, header.attachment.places.recv, header.offer & RECV_MAPPED):
                    return UNMAPPABLE
                if self.can.queued:
                    self.team.transport.register(self.team.links[peer].base[kRecv], call.total)
        if self.can.queued:
            self.team.transport.register(
                self.team.links[call.rank].base[kSend], block_bytes(call, call.rank))
            for peer in range(call.size):
                self.team.transport.register(
                    self.team.links[call.rank].base[kRecv] + block_offset(call, peer),
                    block_bytes(call, peer))
        return self.check_grants()

    cdef Outcome run_body(self) noexcept nogil:
        cdef Progress progress = advance_plan(self)
        if progress != FINISHED:
            return WAITING if progress == BLOCKED else FAULT
        if self.check_grants() != DONE:
            return TAKEN_BACK
        if self.can.queued:
            self.team.transport.unregister()
        return self.complete()

    cdef Outcome complete(self) noexcept nogil:
        self.phase, self.team.finished = IDLE, self.board.sequence
        return DONE

    cdef bint bind_region(self, int peer, int region, u64 place, bint mapped) noexcept nogil:
        cdef Link* link = &self.team.links[peer]
        if mapped:
            link.base[region] = self.team.reach(peer, place)
            link.unmapped &= ~(1u << region)
            return link.base[region] != 0
        link.base[region] = place
        link.unmapped |= 1u << region
        return True

    cdef Outcome check_grants(self) noexcept nogil:
        """A rank that gives up on a call takes its buffers back, and may be changing them."""
        cdef Presence* presence
        cdef int peer
        for peer in range(self.team.size):
            presence = self.team.presences[peer]
            if load_system(&presence.state) >= FAILED and presence.finished < self.board.sequence:
                self.culprit = peer
                return TAKEN_BACK
        return DONE

    cdef object mismatch_error(self, int peer):
        cdef Header* header = header_of(self.board, peer)
        cdef int rank = self.team.rank
        ours, theirs = self.board.first_difference(peer)
        if header.digest != self.board.digest:
            counts = [block_bytes(self.call, other) for other in range(self.team.size)]
            return MismatchError(words.mismatch(rank, ours, peer, theirs, counts))
        if header.layout & FORTRAN_ORDER:
            return MismatchError(words.layout_mismatch(ours, peer, rank))
        return MismatchError(words.layout_mismatch(ours, rank, peer))

    cdef str doing(self):
        call = self.board.fingerprint_of(self.team.rank, self.board.sequence)
        return f"{words.describe_numbered(call) if call else 'a call'} on rank {self.team.rank}"

    cdef list lacking(self):
        cdef vector[int] ranks
        cdef const Step* step
        lanes.hold(self)
        if self.phase == BODY:
            self.find_lacking(ranks)
        elif self.phase == ON_THE_GPU and not self.team.stopped and self.program != NULL:
            (<Program>self.program).find_lacking(ranks)
        elif self.phase == OPENING:
            for step in self.opening.steps[:self.opening.count]:
                if load_system(&header_of(self.board, step.peer).sequence) < self.board.sequence:
                    ranks.push_back(step.peer)
        release(self)
        return sorted(set(<list>ranks))

    cdef str whereabouts(self, int peer):
        return words.whereabouts(self.board.last_fingerprint_of(peer))
