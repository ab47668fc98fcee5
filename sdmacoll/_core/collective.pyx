"""Carries out a collective call on one machine: the opening, the choice of route, and the body."""

cimport cython

from .._base.native cimport (
    Condition, Link, Step, kPost, kRecv, kSend, kStage, load_system)
from .._memory.arenas cimport own_arenas
from .._transport.contract cimport Transport
from .board cimport Header, board_bytes, inline_block
from .buffers cimport FORTRAN_ORDER, layouts_conflict
from .planner cimport (
    BCAST, EAGER, INLINE, PULL, PUSH, RECV_MAPPED, SEND_MAPPED, SPLIT, block_bytes, choose_route,
    make_offer, most_steps, plan_body, plan_opening, staging_bytes)
from .team cimport FAILED, Presence, Team
from .wait cimport wait

from .._base.errors import MismatchError
from . import explain


cdef enum:
    SIGNALS = 2  # kData and kCredit

# Buffers that were granted to peers in a call that failed. A peer may yet write to them, so they
# must never be reused.
cdef list quarantine = []


@cython.final
cdef class CollectiveExecutor(Executor):
    def __init__(self, boot, list processes, Transport transport, timeout, bint crowded):
        self.can = transport.abilities
        cdef u64 board = board_bytes(self.can.inline_bytes)
        payload = board + staging_bytes(&self.can, boot.size)
        self.team = Team("communicator", boot, processes, transport, SIGNALS,
                         [payload] * boot.size, timeout, crowded)
        self.board = Board(self.team)
        self.heap = own_arenas()
        self.heaps = [process.heap for process in processes]
        self.reserve(most_steps(boot.size))
        for peer in range(boot.size):
            self.team.links[peer].base[kStage] = self.team.payload_of(peer) + board

    cdef int run(self, const Call* call, Buffer send, Buffer recv) except -1:
        """Returns the route taken. The caller has entered the team."""
        cdef Link* own = &self.team.links[call.rank]
        cdef Places places = Places(0, 0)
        cdef Route route
        own.base[kSend], own.base[kRecv] = send.address, recv.address
        if call.largest >= self.can.direct_bytes:
            places.send = self.heap.offset_of(send.address, send.nbytes)
            places.recv = self.heap.offset_of(recv.address, recv.nbytes)
        cdef u32 offer = make_offer(call, &self.can, places.send != 0, places.recv != 0)
        if not offer & SEND_MAPPED:
            places.send = send.address
        if not offer & RECV_MAPPED:
            places.recv = recv.address
        try:
            route = choose_route(call, &self.can, self.open(call, offer, recv.layout, places))
            plan_body(&self.plan, call, &self.can, route)
            if route == EAGER:
                self.execute()
                return route
            self.bind(call, route)
            if self.can.queued:
                self.team.transport.register(send.address, send.nbytes)
                self.team.transport.register(recv.address, recv.nbytes)
            self.check_grants()
            self.execute()
            self.check_grants()
            self.team.transport.unregister()
            return route
        except BaseException as error:
            if not offer & INLINE:
                quarantine.append((send.owner, recv.owner))
            self.team.fail(error, self.board.sequence)
            raise

    cdef int open(self, const Call* call, u32 offer, u32 layout, Places places) except -1:
        """Run the opening. Returns what all the headers that it saw have in common."""
        cdef const Step* step
        cdef Header* header
        cdef u32 common = offer
        self.unchecked = plan_opening(&self.plan, call, offer, self.unchecked)
        self.opening = True
        self.began = 0  # one deadline for all peers
        for step in self.plan.steps[:self.plan.count]:
            if step.kind == kPost:
                self.board.post(call, offer, layout, places,
                                <char*>self.team.links[call.rank].base[kSend], step.bytes)
                continue
            header = self.board.header_of(step.peer)
            wait(Condition(&header.sequence, self.board.sequence),
                 &self.team.presences[step.peer].bell, self, self.team.timeout, self.team.spins)
            if header.digest != self.board.digest or (
                    layouts_conflict(layout, header.layout) and call.operation == BCAST
                    and call.root in (call.rank, step.peer)):
                self.refuse_header(call, step.peer)
            common &= header.offer
            if header.offer & INLINE:
                self.team.links[step.peer].base[kSend] = <u64>inline_block(
                    header, block_bytes(call, step.peer))
                self.team.links[step.peer].unmapped = 0
        self.opening = False
        return common

    cdef int refuse_header(self, const Call* call, int peer) except -1:
        cdef Header* header = self.board.header_of(peer)
        ours, theirs = self.board.first_difference(peer)
        if header.digest != self.board.digest:
            raise MismatchError(explain.mismatch(call.rank, ours, peer, theirs))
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
            header = self.board.header_of(peer)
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
        if not self.opening:
            return Executor.lacking(self)
        ranks = []
        for step in self.plan.steps[:self.plan.count]:
            if load_system(&self.board.header_of(step.peer).sequence) < self.board.sequence:
                ranks.append(step.peer)
        return sorted(ranks)

    cdef str whereabouts(self, int peer):
        return explain.whereabouts(self.board.last_fingerprint_of(peer))
