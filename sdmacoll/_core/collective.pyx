"""Carries out collective calls on one machine: the opening, the choice of route, and the body.

A call is a series of steps that never wait and need no GIL. A blocking call takes them itself.
Nonblocking ones queue up, and whoever drives the lane takes the steps of the first.
"""

cimport cython
from libc.string cimport memcpy

from .._base.native cimport (
    Condition, Link, holds, kRecv, kSend, kSignals, kStage, kWhole, load_system, lock_briefly,
    store_system, unlock)
from .._memory.arenas cimport Arenas
from .._transport.contract cimport BLOCKED, FINISHED, Progress, Transport
from . cimport lane as lanes
from .board cimport Header, Places, board_bytes, header_of, inline_block, post
from .buffers cimport FORTRAN_ORDER, layouts_conflict
from .chain cimport append, clear, first, remove
from .executor cimport GIL_FREE_BYTES, Executor, advance_plan, rewind
from .gpu.program cimport Program, agreed_program, offer_of
from .lane cimport finish, release
from .planner cimport (
    BCAST, EAGER, INLINE, ON_HOST, PULL, PUSH, RECV_MAPPED, SEND_MAPPED, SPLIT, block_bytes,
    block_offset, choose_route, make_offer, most_steps, plan_body, plan_opening, staging_bytes)
from .team cimport FAILED, Presence, Team, part_bytes
from .wait cimport wait

from .._base.errors import MismatchError
from . import explain as words


@cython.final
cdef class CollectiveExecutor(Lane):
    @staticmethod
    def part_bytes(Transport transport, int size):
        cdef Abilities* can = &transport.abilities
        return part_bytes(size, kSignals, board_bytes(can.inline_bytes) + staging_bytes(can, size))

    def __init__(self, machine, Transport transport, segment):
        self.can = transport.abilities
        self.team = Team("communicator", machine, transport, segment, kSignals)
        self.board = Board(self.team)
        self.has_deadline = True
        clear(&self.queue)
        self.reserve(most_steps(self.team.size))
        self.opening_steps.resize(self.team.size)
        self.opening.steps = self.opening_steps.data()
        for peer in range(self.team.size):
            self.team.links[peer].base[kStage] = (
                self.team.payload_of(peer) + board_bytes(self.can.inline_bytes))

    cdef int run(self, Arguments arguments) except -1:
        """Make a blocking call, and return its route. The caller has entered the team, has seen
        the queue empty, and reports any failure."""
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

    cdef bint is_in(self, Arguments arguments) noexcept:
        """Whether that call has posted its header, and has not finished."""
        return self.phase != IDLE and self.call == &arguments.call

    cdef int abandon(self, error, Arguments arguments) except -1:
        """A call ends with an error. That is fatal to the communicator."""
        if self.is_in(arguments) and not self.offer & INLINE:
            lanes.quarantine.append((arguments.send.owner, arguments.recv.owner))
        return self.team.fail(error)

    cdef void enqueue(self, Queued* queued) noexcept:
        lock_briefly(&self.queue_lock)
        append(&self.queue, &queued.job.node)
        unlock(&self.queue_lock)

    cdef Queued* first_queued(self) noexcept nogil:
        lock_briefly(&self.queue_lock)
        cdef Queued* queued = <Queued*>first(&self.queue)
        unlock(&self.queue_lock)
        return queued

    cdef bint advance(self, u64 most) noexcept nogil:
        cdef Queued* queued
        cdef Outcome outcome
        while not self.halted and not load_system(&self.team.stopped):
            queued = self.first_queued()
            if queued == NULL:
                return False
            if self.phase == IDLE:
                self.program = queued.program
                self.open(<Arguments>queued.arguments)
            elif self.need.word != NULL and not holds(self.need):
                return False
            store_system(&self.moves, self.moves + (self.phase != ON_THE_GPU))
            self.need.word = NULL
            outcome = self.step(most)
            self.polls = outcome == WAITING and self.phase == ON_THE_GPU
            if outcome == WAITING or outcome == LONG_COPY:
                if outcome == LONG_COPY:
                    self.need.word = NULL
                return outcome == LONG_COPY
            self.bell = NULL
            if outcome != DONE:
                self.failure = outcome
                store_system(&self.halted, True)
                return False
            queued.route = self.route
            lock_briefly(&self.queue_lock)
            remove(&queued.job.node)
            unlock(&self.queue_lock)
            finish(&queued.job)
            if most == kWhole:  # so that the caller sees to it before the next long copy
                return self.first_queued() != NULL
        return False

    cdef inline void open(self, Arguments arguments) noexcept nogil:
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

    cdef inline Outcome step(self, u64 most) noexcept nogil:
        cdef Outcome outcome
        if self.phase == OPENING:
            outcome = self.await_headers()
            if outcome != DONE:
                return outcome
            if self.call.residence != ON_HOST:
                self.phase, self.program = ON_THE_GPU, agreed_program(self.program, self.common)
                return self.run_program(most)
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

    cdef Outcome run_program(self, u64 most) noexcept nogil:
        cdef Progress progress
        cdef u64 before
        if self.program != NULL:
            if most != kWhole:  # the runtime's calls can block
                return LONG_COPY
            before = (<Program>self.program).moves
            progress = (<Program>self.program).advance()
            store_system(&self.moves, self.moves + ((<Program>self.program).moves != before))
            self.bell = &self.unlocked
            if progress != FINISHED:
                return WAITING if progress == BLOCKED else GPU_FAULT
            if self.check_grants() != DONE:
                return TAKEN_BACK
            return self.complete()
        self.phase = IDLE  # its kernel may not have run, so the call does not count as finished
        return DONE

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

    cdef inline Outcome complete(self) noexcept nogil:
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

    cdef object trouble(self):
        if self.watch is not None and self.phase == ON_THE_GPU and self.watch.error is not None:
            return self.watch.take_error()
        if self.team.refusal is None and load_system(&self.halted) and self.failure != DONE:
            return self.failure_error()
        return Executor.trouble(self)

    cdef object failure_error(self):
        if self.failure == DISAGREED:
            return self.mismatch_error(self.culprit)
        if self.failure == UNMAPPABLE:
            return self.team.mapping_error(self.culprit, self.doing())
        if self.failure == TAKEN_BACK:
            return self.team.loss_of(self.culprit, self.doing())
        if self.failure == GPU_FAULT:
            return self.watch.fault_error(self.doing())
        return self.fault_error()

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

    cdef str explain(self):
        if self.phase == ON_THE_GPU and not self.lacking():
            return f"{self.doing()} is waiting for {self.watch.awaited()}"
        return Executor.explain(self)

    cdef str whereabouts(self, int peer):
        return words.whereabouts(self.board.last_fingerprint_of(peer))
