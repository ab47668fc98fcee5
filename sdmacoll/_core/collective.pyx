"""Carries out a collective call on one machine: the opening, the choice of route, and the body."""

cimport cython
from libc.string cimport memcpy

from .._base.native cimport Condition, Link, kRecv, kSend, kSignals, kStage, load_system
from .._memory.arenas cimport own_arenas
from .._transport.contract cimport Transport
from .board cimport Header, Places, board_bytes, header_of, inline_block, post
from .buffers cimport FORTRAN_ORDER, layouts_conflict
from .planner cimport (
    BCAST, EAGER, INLINE, PULL, PUSH, RECV_MAPPED, SEND_MAPPED, SPLIT, block_bytes, choose_route,
    make_offer, most_steps, plan_body, plan_opening, staging_bytes)
from .team cimport FAILED, Presence, Team
from .wait cimport wait

from .._base.errors import MismatchError
from . import explain

# Buffers that were granted to peers in a call that failed. A peer may yet write to them, so they
# must never be reused.
cdef list quarantine = []


@cython.final
cdef class CollectiveExecutor(Executor):
    def __init__(self, boot, list processes, Transport transport, timeout, bint crowded):
        self.can = transport.abilities
        cdef u64 board = board_bytes(self.can.inline_bytes)
        payload = board + staging_bytes(&self.can, boot.size)
        self.team = Team("communicator", boot, processes, transport, kSignals,
                         [payload] * boot.size, timeout, crowded)
        self.board = Board(self.team)
        self.heap = own_arenas()
        self.heaps = [process.heap for process in processes]
        self.reserve(most_steps(boot.size))
        self.opening_steps.resize(boot.size)
        self.opening.steps = self.opening_steps.data()
        for peer in range(boot.size):
            self.team.links[peer].base[kStage] = self.team.payload_of(peer) + board

    cdef int run(self, const Call* call, Buffer send, Buffer recv) except -1:
        """Returns the route taken. The caller has entered the team, and reports any failure."""
        cdef Link* own = &self.team.links[call.rank]
        cdef Places places = Places(0, 0)
        own.base[kSend], own.base[kRecv] = send.address, recv.address
        if call.largest >= self.can.direct_bytes:
            places.send = self.heap.offset_of(send.address, send.nbytes)
            places.recv = self.heap.offset_of(recv.address, recv.nbytes)
        self.offer = make_offer(call, &self.can, places.send != 0, places.recv != 0)
        if not self.offer & SEND_MAPPED:
            places.send = send.address
        if not self.offer & RECV_MAPPED:
            places.recv = recv.address

        self.unchecked = plan_opening(&self.opening, call, self.offer, self.unchecked)
        self.phase = OPENING
        post(self.board, call, self.offer, recv.layout, places, <char*>send.address,
             self.opening.steps[0].bytes)
        if self.offer & INLINE:  # while the headers are on their way
            plan_body(&self.plan, call, &self.can, EAGER)
        cdef u32 common = self.await_headers(call, recv.layout)
        cdef Route route = choose_route(call, &self.can, common)
        if route == EAGER:
            self.copy_inline_blocks(<char*>recv.address)
        else:
            self.run_body(call, route, send, recv)
        self.phase = IDLE
        return route

    cdef int abandon(self, error, Buffer send, Buffer recv) except -1:
        """A call raised. That is fatal to the communicator once the call's header is out."""
        if self.phase != IDLE:
            if not self.offer & INLINE:
                quarantine.append((send.owner, recv.owner))
            self.team.fail(error, self.board.sequence)
        return 0

    cdef inline int await_headers(self, const Call* call, u32 layout) except -1:
        """The rest of the opening. Returns what all the headers that it saw offer."""
        cdef Header* header
        cdef u32 common = self.offer, index
        cdef int peer
        self.began = 0  # one deadline for all peers
        for index in range(1, self.opening.count):
            peer = self.opening.steps[index].peer
            header = header_of(self.board, peer)
            wait(Condition(&header.sequence, self.board.sequence), &self.team.presences[peer].bell,
                 self, self.team.timeout, self.team.spins)
            if header.digest != self.board.digest or (
                    layouts_conflict(layout, header.layout) and call.operation == BCAST
                    and call.root in (call.rank, peer)):
                self.refuse_header(call, peer)
            common &= header.offer
            if header.offer & INLINE:
                self.team.links[peer].base[kSend] = <u64>inline_block(
                    header, block_bytes(call, peer))
                self.team.links[peer].unmapped = 0
        return common

    cdef inline void copy_inline_blocks(self, char* recv) noexcept:
        """An eager plan is only short copies from send regions, which need no transport."""
        cdef const Step* step
        for step in self.plan.steps[:self.plan.count]:
            memcpy(recv + step.target_offset, <char*>self.team.links[step.peer].base[kSend],
                   step.bytes)

    cdef int run_body(self, const Call* call, Route route, Buffer send, Buffer recv) except -1:
        self.phase = BODY
        plan_body(&self.plan, call, &self.can, route)
        self.bind(call, route)
        if self.can.queued:
            self.team.transport.register(send.address, send.nbytes)
            self.team.transport.register(recv.address, recv.nbytes)
        self.check_grants()
        self.execute()
        self.check_grants()
        self.team.transport.unregister()
        return 0

    cdef int refuse_header(self, const Call* call, int peer) except -1:
        cdef Header* header = header_of(self.board, peer)
        ours, theirs = self.board.first_difference(peer)
        if header.digest != self.board.digest:
            counts = [block_bytes(call, rank) for rank in range(call.size)]
            raise MismatchError(explain.mismatch(call.rank, ours, peer, theirs, counts))
        if header.layout & FORTRAN_ORDER:
            raise MismatchError(explain.layout_mismatch(ours, peer, call.rank))
        raise MismatchError(explain.layout_mismatch(ours, call.rank, peer))

    cdef int bind(self, const Call* call, Route route) except -1:
        """Point the links at the buffers that the route needs, which peers' headers granted."""
        cdef Header* header
        cdef int peer
        cdef bint reads = route == PULL or route == SPLIT, writes = route == PUSH or route == SPLIT
        for peer in range(call.size):
            if peer == call.rank:
                continue
            header = header_of(self.board, peer)
            if reads and block_bytes(call, peer) and not header.offer & INLINE:
                self.bind_region(
                    peer, kSend, header.attachment.places.send, header.offer & SEND_MAPPED)
            if writes and block_bytes(call, call.rank):
                self.bind_region(
                    peer, kRecv, header.attachment.places.recv, header.offer & RECV_MAPPED)
                if self.can.queued:
                    self.team.transport.register(self.team.links[peer].base[kRecv], call.total)
        return 0

    cdef int bind_region(self, int peer, int region, u64 place, bint mapped) except -1:
        cdef Link* link = &self.team.links[peer]
        if mapped:
            link.base[region] = (<Arenas>self.heaps[peer]).address_of(place)
            link.unmapped &= ~(1u << region)
        else:
            link.base[region] = place
            link.unmapped |= 1u << region
        return 0

    cdef int check_grants(self) except -1:
        """A rank that gives up on a call takes its buffers back, and may be changing them."""
        cdef Presence* presence
        cdef int peer
        for peer in range(self.team.size):
            presence = self.team.presences[peer]
            if load_system(&presence.state) >= FAILED and presence.failed_in <= self.board.sequence:
                raise self.team.loss_of(peer, self.doing())
        return 0

    cdef str doing(self):
        call = self.board.fingerprint_of(self.team.rank, self.board.sequence)
        return f"{explain.describe_numbered(call)} on rank {self.team.rank}"

    cdef list lacking(self):
        cdef const Step* step
        if self.phase == BODY:
            return Executor.lacking(self)
        ranks = []
        for step in self.opening.steps[:self.opening.count]:
            if load_system(&header_of(self.board, step.peer).sequence) < self.board.sequence:
                ranks.append(step.peer)
        return sorted(ranks)

    cdef str whereabouts(self, int peer):
        return explain.whereabouts(self.board.last_fingerprint_of(peer))
