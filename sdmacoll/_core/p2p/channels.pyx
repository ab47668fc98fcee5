"""An ordered stream of envelopes from each rank to each other, in memory of a fixed size.

Sending an envelope is a put-signal whose counter is the slot's own stamp, so that a short message
and its signal cross between cores as one cache line.
"""

cimport cython
from libc.string cimport memcpy

from ..._base.lines cimport CACHE_LINE
from ..._base.native cimport (
    Cursor, Link, kNoSignal, kPut, kQuiet, kRecv, kSend, kSignal, kWindow, ring_bell, store_system)
from ..._transport.contract cimport BLOCKED, FINISHED, Progress, Transport
from ..._transport.shm.copy cimport copy_bytes
from ..._transport.shm.typemap cimport is_typed
from ..runtime.steps cimport add, add_copy, begin
from ..runtime.team cimport is_off_node, part_bytes


cdef enum:
    CREDIT_WORDS = 16  # a row is the credits, then the slots
    SLOT_WORDS = 8
    SIGNALS = CREDIT_WORDS + SLOTS * SLOT_WORDS
    SMALLEST_RING = 16 << 10
    LARGEST_RING = 128 << 10
    ALL_RINGS = 1 << 20  # for each rank, while rings are above the smallest size
    # A rendezvous costs more across a network, and an off-node rank's ring takes no memory until it
    # is used.
    OFF_NODE_FACTOR = 8


cdef u64 ring_size(int size, int factor=1) noexcept:
    cdef u64 nbytes = LARGEST_RING * factor
    while nbytes > SMALLEST_RING and nbytes * size > ALL_RINGS * factor * factor:
        nbytes //= 2
    return nbytes


cdef u64 image_size(int size) noexcept:
    return SLOTS * sizeof(Envelope) + ring_size(size)


cdef inline u64 carried(const Envelope* envelope) noexcept nogil:
    """The bytes that go through the ring."""
    if envelope.kind == FRAGMENT or (envelope.kind == WHOLE and envelope.nbytes > SHORT_BYTES):
        return envelope.nbytes
    return 0


cdef inline u64 whole_lines(u64 nbytes) noexcept nogil:
    return (nbytes + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


cdef inline u64 ring_cost(const Channel* channel, u64 position, u64 nbytes) noexcept nogil:
    """A payload that would cross the end of the ring starts at its beginning instead."""
    cdef u64 left = channel.limit[<int>RING] - (position & (channel.limit[<int>RING] - 1))
    return whole_lines(nbytes) + (left if nbytes > left else 0)


cdef inline bint needs_images(Transport transport) noexcept:
    """UCX's transport is queued too, but it copies what it sends."""
    return transport.abilities.queued and not transport.abilities.pull


cdef u64 channels_bytes(Transport transport, int on_node_ranks, u64 notice_bytes) noexcept:
    cdef u64 images = image_size(on_node_ranks) if needs_images(transport) else 0
    return part_bytes(
        on_node_ranks, SIGNALS, on_node_ranks * (ring_size(on_node_ranks) + images), notice_bytes)


@cython.final
cdef class Channels:
    """A rank's payload has a ring for each on-node sender, and then any images for each receiver.
    An off-node sender's ring is in its mailbox."""

    @staticmethod
    def part_bytes(Transport transport, int on_node_ranks):
        return channels_bytes(transport, on_node_ranks, 0)

    def __init__(self, machine, Transport transport, segment,
                 str noun="p2p side of the communicator", u64 notice_bytes=0):
        cdef u64 off_node_ring = ring_size(transport.size, OFF_NODE_FACTOR)
        self.team = Team(noun, machine, transport, segment, SIGNALS, rings_receiver=True,
                         notice_bytes=notice_bytes, box_payload=off_node_ring)
        cdef int size = self.team.seated, peer
        cdef u64 ring, own = self.team.payload_of(self.team.rank)
        cdef Channel* channel
        cdef Link* link
        self.queued = needs_images(transport)
        self.largest_payload = ring_size(size) // 4
        self.plan.steps = self.steps
        self.ends.resize(self.team.size)
        for peer in range(self.team.size):
            channel, link = &self.ends[peer], &self.team.links[peer]
            channel.is_off_node = is_off_node(self.team, peer)
            ring = off_node_ring if channel.is_off_node else ring_size(size)
            # A payload, the space skipped before it and a quantum not yet signalled must all fit.
            channel.largest_payload = ring // 4
            channel.limit = [SLOTS, ring, 8 * ring]
            channel.quantum = [SLOTS // 8, ring // (2 if channel.is_off_node else 8), ring]
            channel.credits = link.inbox
            channel.incoming = <const Envelope*>(link.inbox + CREDIT_WORDS)
            if channel.is_off_node:
                channel.incoming_ring = <const char*>self.team.payload_of(peer)
                continue
            channel.incoming_ring = <const char*>(own + self.team.local_ranks[peer] * ring)
            if self.queued:
                channel.outgoing = <Envelope*>(own + size * ring + peer * image_size(size))
                channel.outgoing_ring = <char*>(channel.outgoing + SLOTS)
            else:
                channel.outgoing = <Envelope*>(link.outbox + CREDIT_WORDS)
                channel.outgoing_ring = <char*>(
                    self.team.payload_of(peer) + self.team.local_ranks[self.team.rank] * ring)

    cdef bint has_room(self, int peer, Resource resource, u64 amount) noexcept nogil:
        cdef const Channel* channel = &self.ends[peer]
        cdef int index = resource
        return channel.used[index] + amount <= (
            channel.limit[index] + load_system(channel.credits + index) * channel.quantum[index])

    cdef bint send(self, int peer, Envelope* envelope, const char* payload) noexcept nogil:
        """Returns False if there is no room. `payload` is for a WHOLE or a FRAGMENT."""
        cdef Channel* channel = &self.ends[peer]
        cdef u64 count = channel.used[<int>ENVELOPES], nbytes = carried(envelope)
        cdef u64 cost = ring_cost(channel, channel.used[<int>RING], nbytes), position = 0
        if not self.has_room(peer, ENVELOPES, 1) or (cost and not self.has_room(peer, RING, cost)):
            return False
        channel.used[<int>ENVELOPES] += 1
        if nbytes:
            channel.used[<int>RING] += cost
            position = (channel.used[<int>RING] - whole_lines(nbytes)) & (
                channel.limit[<int>RING] - 1)
        elif envelope.kind == WHOLE and envelope.nbytes:
            copy_bytes(envelope.content.bytes, payload, envelope.nbytes)
        if channel.is_off_node:
            self.put_off_node(peer, count % SLOTS, position, envelope, payload)
            return True
        if nbytes:
            copy_bytes(channel.outgoing_ring + position, payload, nbytes)
        # The peer may be polling the slot's line, so it is written last and all at once.
        cdef Envelope* slot = channel.outgoing + count % SLOTS
        memcpy(&slot.kind, &envelope.kind, sizeof(Envelope) - sizeof(u64))
        if self.queued:
            self.put_from_image(peer, count % SLOTS, position, nbytes)
        else:
            store_system(&slot.stamp, count // SLOTS + 1)  # the release publishes all of the above
            ring_bell(self.team.parts[peer].bell)
        return True

    cdef void put_from_image(self, int peer, u64 slot, u64 position, u64 nbytes) noexcept nogil:
        """An image is not rewritten before the peer's credit, so nothing waits for these puts."""
        cdef Channel* channel = &self.ends[peer]
        cdef Link* link = &self.team.links[peer]
        cdef u64 ring = self.team.payload_of(peer) + self.team.rank * channel.limit[<int>RING]
        cdef u64 body = slot * sizeof(Envelope) + sizeof(u64)
        self.team.links[self.team.rank].base[kSend] = <u64>channel.outgoing
        link.base[kWindow], link.base[kRecv] = <u64>(link.outbox + CREDIT_WORDS), ring
        begin(&self.plan, nbytes)
        if nbytes:
            add_copy(&self.plan, kPut, peer, kSend, SLOTS * sizeof(Envelope) + position, kRecv,
                     position, nbytes)
        add_copy(&self.plan, kPut, peer, kSend, body, kWindow, body,
                 sizeof(Envelope) - sizeof(u64)).signal = CREDIT_WORDS + slot * SLOT_WORDS
        self.run_plan()

    cdef void put_off_node(self, int peer, u64 slot, u64 position, const Envelope* envelope,
                           const char* payload) noexcept nogil:
        cdef Link* link = &self.team.links[peer]
        cdef Link* own = &self.team.links[self.team.rank]
        cdef u64 nbytes = carried(envelope)
        if nbytes and is_typed(<u64>payload):
            self.packed.resize(max(nbytes, <u64>self.packed.size()))
            copy_bytes(self.packed.data(), payload, nbytes)
            payload = self.packed.data()
        own.base[kSend], own.base[kRecv] = <u64>payload, <u64>&envelope.kind
        link.base[kWindow] = <u64>(link.outbox + CREDIT_WORDS)
        link.base[kRecv] = self.team.place_with(peer)
        begin(&self.plan, nbytes)
        if nbytes:
            add_copy(&self.plan, kPut, peer, kSend, 0, kRecv, position, nbytes)
        add_copy(&self.plan, kPut, peer, kRecv, 0, kWindow, slot * sizeof(Envelope) + sizeof(u64),
                 sizeof(Envelope) - sizeof(u64)).signal = CREDIT_WORDS + slot * SLOT_WORDS
        self.run_plan()

    cdef const char* payload_of(self, int peer, const Envelope* envelope) noexcept nogil:
        cdef const Channel* channel = &self.ends[peer]
        cdef u64 nbytes = carried(envelope), end = channel.freed[<int>RING]
        if nbytes == 0:
            return envelope.content.bytes
        end += ring_cost(channel, end, nbytes)
        return channel.incoming_ring + (
            (end - whole_lines(nbytes)) & (channel.limit[<int>RING] - 1))

    cdef void consume(self, int peer, const Envelope* envelope) noexcept nogil:
        """It and its payload may be overwritten now: a credit is a release, after our reads."""
        cdef u64 nbytes = carried(envelope)
        cdef const Channel* channel = &self.ends[peer]
        if nbytes:
            self.give_back(peer, RING, ring_cost(channel, channel.freed[<int>RING], nbytes))
        self.give_back(peer, ENVELOPES, 1)

    cdef void give_back(self, int peer, Resource resource, u64 amount) noexcept nogil:
        cdef u64* freed = &self.ends[peer].freed[<int>resource]
        cdef u64 quantum = self.ends[peer].quantum[<int>resource]  # a power of two
        amount += freed[0] & (quantum - 1)
        freed[0] = (freed[0] & ~(quantum - 1)) + amount
        while amount >= quantum:
            amount -= quantum
            begin(&self.plan, 0)
            add(&self.plan, kSignal, peer, resource)
            self.run_plan()

    cdef bint copy(self, u8 kind, int peer, u64 ours, u64 theirs, bint mapped, u64 nbytes,
                   u64 footprint) noexcept nogil:
        """Put or get between two users' buffers, and return whether that is complete."""
        cdef int ours_at = kSend if kind == kPut else kRecv
        cdef int theirs_at = kRecv if kind == kPut else kSend
        self.team.links[self.team.rank].base[ours_at] = ours
        self.team.links[peer].base[theirs_at] = theirs
        self.team.links[peer].unmapped = 0 if mapped else 1u << theirs_at
        begin(&self.plan, footprint)
        add_copy(&self.plan, kind, peer, kSend, 0, kRecv, 0, nbytes)
        if not self.queued:
            return self.run_plan()
        add(&self.plan, kQuiet, peer, kNoSignal)
        self.team.transport.register(ours, nbytes)
        self.team.transport.register(theirs, nbytes)
        cdef bint succeeded = self.run_plan()
        self.team.transport.unregister()
        return succeeded

    cdef bint run_plan(self) noexcept nogil:
        """These plans wait for no peer, so settling the transport always unblocks them."""
        cdef Cursor cursor
        cursor.round = cursor.index = cursor.partial = 0
        cdef Progress progress = self.team.transport.advance(&self.plan, &cursor)
        while progress == BLOCKED:
            self.team.transport.settle()
            progress = self.team.transport.advance(&self.plan, &cursor)
        if progress != FINISHED and not self.team.transport.peer_is_gone:
            self.faulted = True
        return progress == FINISHED
