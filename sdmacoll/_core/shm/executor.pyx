"""Carries out collective calls on one machine: after a handshake, the route and the body."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from ..._base.native cimport (
    Condition, Link, holds, kRecv, kSend, kSignals, kStage, kWhole, load_system, ring_bell,
    store_system)
from ..._memory.arenas cimport Arenas
from ..._memory.pool cimport share_again
from ..._transport.contract cimport BLOCKED, FINISHED, Progress, Transport
from ..._transport.shm.copy cimport copy_bytes
from ..._transport.shm.typemap cimport is_typed
from ..call.operation cimport (
    EAGER, ON_HOST, PULL, PUSH, REDUCE_SCATTER, SCATTER, SPLIT, STAGED, Call, block_bytes,
    block_offset, goes_to_all, has_own_counts, has_root, is_reduction, received_bytes,
    received_offset, result_bytes, sent_bytes, sent_offset)
from ..collective.call_log cimport SharedLog
from ..collective.fifo cimport (
    BODY, DISAGREED, DONE, FAULT, HANDSHAKE, IDLE, LONG_COPY, ON_THE_GPU, TAKEN_BACK, UNMAPPABLE,
    WAITING)
from ..runtime cimport progress_queue as queues
from ..runtime.executor cimport GIL_FREE_BYTES, advance_plan, rewind
from ..runtime.fences cimport full_fence
from ..runtime.progress_queue cimport release
from ..runtime.team cimport Presence, Team, part_bytes
from ..runtime.timer cimport restart
from ..runtime.wait cimport wait
from .autotuning cimport DIRECT_STORES, STAGE_IT, STAGING_STORES
from .combining_tree cimport tree_bytes
from .control_block cimport control_bytes, extents_after, header_of, inline_block
from .disagreements cimport disagreement
from .flat_handshake cimport (
    await_headers, blocks_fit, counts_agree, open_gathering, open_personalized, open_reduction)
from .on_tree cimport advance_on_tree, begin_on_tree, meet_on_tree, open_on_tree
from .personalized_plans cimport (
    equal_blocks_out, implied_extents, personalized_route, plan_personalized, route_from, route_to)
from .planner cimport (
    INLINE, RECV_MAPPED, SEND_MAPPED, TYPED, choose_route, longest_inline_bcast, most_steps,
    plan_body, staging_bytes)
from .reduction_plans cimport plan_reduction, reduction_route
from .tree_plans cimport takes_tree

from . import groups


cdef u64 inline_room(Abilities can, int size) except? 0:
    """In a header's slot, which is laid out before the ranks' places are known."""
    can.has_tree = can.pull and size >= groups.FEWEST_RANKS
    return longest_inline_bcast(&can)


@cython.final
cdef class ShmExecutor(CollectiveQueue):
    @staticmethod
    def part_bytes(Transport transport, int size):
        cdef Abilities* can = &transport.abilities
        cdef u64 payload = control_bytes(inline_room(can[0], size), size) + tree_bytes(size)
        payload += staging_bytes(can, size)
        return part_bytes(size, kSignals, payload, sizeof(SharedLog))

    def __init__(self, machine, Transport transport, segment):
        self.can = transport.abilities
        # A second wait costs them more than a second copy.
        if machine.oversubscribed and self.can.inline_bytes:
            self.can.direct_bytes = self.can.inline_bytes + 1
        self.team = Team("communicator", machine, transport, segment, kSignals,
                         notice_bytes=sizeof(SharedLog))
        cdef u64 room = inline_room(self.can, self.team.size)
        self.log = self.control = ControlBlock(self.team, room)
        self.autotuner = Autotuner()
        self.reserve(most_steps(self.team.size))
        self.handshake_steps.resize(self.team.size)
        self.offers.resize(self.team.size)
        self.handshake.steps = self.handshake_steps.data()
        starts = [self.team.payload_of(peer) + control_bytes(room, self.team.size)
                  for peer in range(self.team.size)]
        for peer, start in enumerate(starts):
            self.team.links[peer].base[kStage] = start + tree_bytes(self.team.size)
        places = [process.place for process in machine.processes]
        if self.can.pull and (paths := groups.paths_to_root(places)):
            self.tree = CombiningTree(
                machine.rank, starts, paths[machine.rank], groups.positions(places))
            self.can.has_tree, self.can.is_oversubscribed = True, machine.oversubscribed
            self.can.most_read_flat = groups.MOST_READ_FLAT

    def barriers_on_tree(self):
        return 0 if self.tree is None else self.tree.number

    cdef int run(self, Arguments arguments) except -1:
        self.open(arguments)
        restart(&self.timer)  # one deadline for all peers' headers
        cdef Outcome outcome = self.step(GIL_FREE_BYTES)
        while outcome != DONE:
            if outcome == WAITING:
                if self.phase == BODY:
                    restart(&self.timer)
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
        own.base[kSend], own.base[kRecv] = arguments.send.address, arguments.recv.address
        self.call, self.arguments = call, <void*>arguments
        self.typed = TYPED if is_typed(own.base[kSend] | own.base[kRecv]) else 0
        self.can.any_memory = self.team.transport.abilities.any_memory and not self.typed
        self.autotuner.route = self.autotuner.stores = NULL
        self.writes_to_peers = False
        self.is_on_tree = takes_tree(call, &self.can)
        if self.is_on_tree:
            open_on_tree(self, arguments)
        elif goes_to_all(call.operation) or call.memory_type != ON_HOST:
            open_gathering(self, arguments)
        elif is_reduction(call.operation):
            open_reduction(self, arguments)
        else:
            open_personalized(self, arguments)
        self.phase, self.awaited, self.common = HANDSHAKE, 1, self.offer

    cdef inline Places places_of(self, Arguments arguments, bint wanted) noexcept nogil:
        """Where the buffers are in our heap, or 0."""
        cdef void* heap = self.team.heaps[self.call.rank]
        if not wanted:
            return Places(0, 0)
        # Not where the shortcut may have posted a header, nor for a buffer with gaps.
        if self.call.largest > self.can.inline_bytes:
            share_again(arguments.send.address, min(arguments.send.nbytes, self.call.total))
            share_again(arguments.recv.address, min(arguments.recv.nbytes, self.call.total))
        return Places((<Arenas>heap).offset_of(arguments.send.address, arguments.send.nbytes),
                      (<Arenas>heap).offset_of(arguments.recv.address, arguments.recv.nbytes))

    cdef inline Places granted(self, Arguments arguments, Places places) noexcept nogil:
        return Places(places.send if self.offer & SEND_MAPPED else arguments.send.address,
                      places.recv if self.offer & RECV_MAPPED else arguments.recv.address)

    cdef inline void try_stores(self) noexcept nogil:
        if not self.team.spins:  # the times of a rank that shares its CPU say little
            return
        if self.route != STAGED and self.writes_to_peers:
            self.autotuner.choose_stores(DIRECT_STORES, self.call.operation, &self.plan)
        elif self.route == STAGED and has_root(self.call.operation):  # so bytes go one way
            self.autotuner.choose_stores(STAGING_STORES, self.call.operation, &self.plan)

    cdef Outcome step(self, u64 most) noexcept nogil:
        cdef Outcome outcome
        if self.phase == HANDSHAKE and self.is_on_tree:
            if meet_on_tree(self) == WAITING:
                return WAITING
            if self.is_on_tree:
                if (outcome := begin_on_tree(self)) != DONE or self.phase == IDLE:
                    return outcome
                self.is_starting = self.route != EAGER and self.route != STAGED
                self.autotuner.start()
        if self.phase == HANDSHAKE:
            outcome = await_headers(self)
            if outcome != DONE:
                return outcome
            if has_own_counts(self.call.operation) and not counts_agree(self):
                return DISAGREED
            if self.call.operation == SCATTER and not blocks_fit(self):
                return DISAGREED
            if self.call.memory_type != ON_HOST:
                return self.begin_program(most)
            if self.handshake.count > 1:  # or else it has not awaited the root
                self.can.any_memory &= not header_of(self.control, self.call.root).offer & STAGE_IT
            if goes_to_all(self.call.operation):
                self.can.any_memory &= not self.typed
                self.route = choose_route(self.call, &self.can, self.common)
                if self.route == EAGER:
                    self.copy_inline_blocks()
                    return self.complete()
                outcome = self.begin_body()
            elif is_reduction(self.call.operation):
                outcome = self.begin_reduction()
            else:
                outcome = self.begin_personalized()
            if outcome != DONE or self.phase == IDLE:
                return outcome
            self.is_starting = True
        elif self.phase == ON_THE_GPU:
            return self.run_program(most)
        if self.is_starting:
            if self.meets_handler():
                return WAITING
            self.is_starting = False
            if self.check_grants() != DONE:
                return TAKEN_BACK
            self.try_stores()
            self.autotuner.start()
        if self.plan.footprint >= most:
            return LONG_COPY
        return self.run_body()

    cdef int run_handlers(self) except -1:
        """Our header grants our buffers to whoever has seen all the headers. So handlers run only
        while one is missing, and a peer that comes meanwhile waits for them."""
        cdef Presence* presence = self.team.presences[self.team.rank]
        if self.phase != HANDSHAKE:
            return 0
        store_system(&presence.handlers_begun, presence.handlers_begun + 1)
        full_fence()  # either we see the last header, or its readers see this
        try:
            if self.lacks_header():
                PyErr_CheckSignals()
        except BaseException as error:
            self.team.fail(error)  # before those peers go on
            raise
        finally:
            store_system(&presence.handlers_ended, presence.handlers_begun)
            ring_bell(&presence.bell)
        return 0

    cdef bint lacks_header(self) noexcept nogil:
        cdef const Step* step
        for step in self.handshake.steps[:self.handshake.count]:
            if load_system(&header_of(self.control, step.peer).sequence) < self.control.sequence:
                return True
        return False

    cdef inline bint meets_handler(self) noexcept nogil:
        """Whether a peer may be in a signal handler, which must not see its buffers change."""
        cdef Presence* presence
        cdef const Step* step
        full_fence()  # the other half of run_handlers'
        for step in self.handshake.steps[1:self.handshake.count]:
            presence = self.team.presences[step.peer]
            self.need = Condition(&presence.handlers_ended, load_system(&presence.handlers_begun))
            if not holds(self.need):
                self.bell, self.culprit = &presence.bell, step.peer
                return True
        return False

    cdef inline void copy_inline_blocks(self) noexcept nogil:
        """An eager plan is only short copies from send regions, which need no transport."""
        cdef char* recv = <char*>self.team.links[self.call.rank].base[kRecv]
        cdef const Step* step
        for step in self.plan.steps[:self.plan.count]:
            copy_bytes(
                recv + step.target_offset,
                <char*>self.team.links[step.peer].base[kSend] + step.source_offset, step.bytes)

    cdef Outcome begin_body(self) noexcept nogil:
        """Point the links at the buffers that the route needs, which peers' headers granted."""
        cdef const Call* call = self.call
        cdef int peer
        cdef bint reads = self.route == PULL or self.route == SPLIT
        cdef bint writes = self.route == PUSH or self.route == SPLIT
        self.phase = BODY
        plan_body(&self.plan, call, &self.can, self.route)
        rewind(self)
        for peer in range(call.size):
            if peer == call.rank:
                continue
            if reads and block_bytes(call, peer) and not header_of(self.control,
                                                                   peer).offer & INLINE:
                if not self.bind_region(peer, kSend):
                    return UNMAPPABLE
            if writes and block_bytes(call, call.rank):
                if not self.bind_region(peer, kRecv):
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
        return DONE

    cdef Outcome begin_reduction(self) noexcept nogil:
        cdef const Call* call = self.call
        cdef Link* own = &self.team.links[call.rank]
        self.route = reduction_route(self.common)
        rewind(self)
        if self.route == EAGER:
            if self.plan.count:  # it has no step that can wait or fail
                self.team.transport.advance(&self.plan, &self.cursor)
            return self.complete()
        self.phase = BODY
        plan_reduction(&self.plan, call, &self.can, self.route)
        if self.route != STAGED and not self.bind_operands():
            return UNMAPPABLE
        if self.can.queued:
            self.team.transport.register(own.base[kSend], call.total)
            self.team.transport.register(own.base[kRecv], result_bytes(call, call.rank))
        return DONE

    cdef bint bind_operands(self) noexcept nogil:
        """To the peers' buffers of a reduction."""
        cdef const Call* call = self.call
        cdef int peer
        for peer in range(call.size):
            if peer != call.rank and not (self.bind_region(peer, kSend) and (
                    call.operation == REDUCE_SCATTER or not result_bytes(call, peer)
                    or self.bind_region(peer, kRecv))):
                return False
        return True

    cdef Outcome begin_personalized(self) noexcept nogil:
        cdef const Call* call = self.call
        cdef bint has_extents = has_own_counts(call.operation)
        cdef const Step* step
        cdef Header* header
        cdef Extents extents
        cdef char* blocks
        for step in self.handshake.steps[1:self.handshake.count]:
            header = header_of(self.control, step.peer)
            self.offers[step.peer] = header.offer
            if header.offer & INLINE:
                extents = self.extents_of(step.peer, header)
                blocks = (<char*>(extents_after(header) + call.size) if has_extents
                          else inline_block(header, equal_blocks_out(call)))
                self.team.links[step.peer].base[kSend] = <u64>blocks + extents.sent_offset
        self.route = personalized_route(call, &self.can, self.offers.data())
        if self.route == EAGER:
            self.copy_inline_blocks()
            return self.complete()
        self.phase = BODY
        plan_personalized(&self.plan, call, &self.can, self.offers.data())
        rewind(self)
        return self.bind_blocks()

    cdef inline Extents extents_of(self, int peer, Header* header) noexcept nogil:
        if has_own_counts(self.call.operation):
            return extents_after(header)[self.call.rank]
        return implied_extents(self.call, peer, header.offer)

    cdef Outcome bind_blocks(self) noexcept nogil:
        """Point each link at the very blocks that we read or write in that peer's buffers."""
        cdef const Call* call = self.call
        cdef const u32* offers = self.offers.data()
        cdef Link* own = &self.team.links[call.rank]
        cdef int peer
        for peer in range(call.size):
            if self.can.queued:
                self.team.transport.register(
                    own.base[kSend] + sent_offset(call, peer), sent_bytes(call, peer))
                self.team.transport.register(
                    own.base[kRecv] + received_offset(call, peer), received_bytes(call, peer))
            if peer == call.rank:
                continue
            if route_from(call, &self.can, offers, peer) == PULL and not self.bind_region(
                    peer, kSend, self.extents_of(peer, header_of(self.control, peer)).sent_offset):
                return UNMAPPABLE
            if route_to(call, &self.can, offers, peer) == PUSH:
                if not self.bind_region(
                        peer, kRecv,
                        self.extents_of(peer, header_of(self.control, peer)).received_offset):
                    return UNMAPPABLE
                if self.can.queued:
                    self.team.transport.register(
                        self.team.links[peer].base[kRecv], sent_bytes(call, peer))
        return DONE

    cdef Outcome run_body(self) noexcept nogil:
        cdef Progress progress = advance_on_tree(self) if self.is_on_tree else advance_plan(self)
        if progress != FINISHED:
            return WAITING if progress == BLOCKED else FAULT
        if not (self.is_on_tree and self.route == EAGER) and self.check_grants() != DONE:
            return TAKEN_BACK
        if self.can.queued:
            self.team.transport.unregister()
        self.autotuner.stop(
            &self.plan, self.route == (SPLIT if is_reduction(self.call.operation) else STAGED))
        return self.complete()

    cdef bint bind_region(self, int peer, int region, u64 offset=0) noexcept nogil:
        """To the buffer that the peer's header grants."""
        cdef Header* header = header_of(self.control, peer)
        cdef Link* link = &self.team.links[peer]
        cdef u64 place = (
            header.attachment.places.send if region == kSend else header.attachment.places.recv)
        if header.offer & (SEND_MAPPED if region == kSend else RECV_MAPPED):
            place = self.team.reach(peer, place)
            link.unmapped &= ~(1u << region)
            self.writes_to_peers |= region == kRecv
        else:
            link.unmapped |= 1u << region
        link.base[region], self.culprit = place + offset, peer
        return place != 0

    cdef bint has_granted_buffers(self) noexcept:
        return not self.offer & INLINE

    cdef object mismatch_error(self, int peer):
        return disagreement(
            self.control, self.team.processes, <Arguments>self.arguments, &self.handshake, peer)

    cdef object trouble(self):
        """A rank in another call may never come to the tree."""
        cdef Header* header
        cdef int peer, culprit = -1
        queues.hold(self)
        for peer in range(self.team.size if self.is_on_tree and self.phase == HANDSHAKE else 0):
            header = header_of(self.control, peer)
            if (load_system(&header.sequence) == self.control.sequence
                    and header.digest != self.control.digest):
                culprit = peer
                break
        release(self)
        if culprit >= 0 and self.team.refusal is None:
            return self.mismatch_error(culprit)
        return CollectiveQueue.trouble(self)

    cdef list lacking(self):
        cdef vector[int] ranks
        cdef const Step* step
        queues.hold(self)
        if self.is_starting:
            ranks.push_back(self.culprit)
        elif self.is_on_tree and self.phase != IDLE:
            self.tree.find_lacking(ranks)
        elif self.phase == BODY:
            self.find_lacking(ranks)
        elif self.phase == HANDSHAKE:
            for step in self.handshake.steps[:self.handshake.count]:
                if (load_system(&header_of(self.control, step.peer).sequence)
                        < self.control.sequence):
                    ranks.push_back(step.peer)
        release(self)
        return sorted(set(<list>ranks))
