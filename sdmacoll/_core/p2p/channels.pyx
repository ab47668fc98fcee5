"""An ordered stream of envelopes from each rank to each other, in memory of a fixed size.

Sending an envelope is a put-signal whose counter is the slot's own stamp, so that a short message
and its signal cross between cores as one cache line.
"""

cimport cython
from libc.string cimport memcpy

from ..._base.native cimport (
    Cursor, Link, kNoSignal, kPut, kQuiet, kRecv, kSend, kSignal, kWindow, ring_bell, store_system)
from ..._transport.contract cimport BLOCKED, FINISHED, Progress, Transport
from ..steps cimport add, add_copy, begin
from ..team cimport part_bytes


cdef enum:
    CACHE_LINE = 64
    CREDIT_WORDS = 16  # a row is the credits, then the slots
    SLOT_WORDS = 8
    SIGNALS = CREDIT_WORDS + SLOTS * SLOT_WORDS
    SMALLEST_RING = 16 << 10
    LARGEST_RING = 128 << 10
    ALL_RINGS = 1 << 20  # for each rank, while rings are above the smallest size


cdef u64 ring_size(int size) noexcept:
    cdef u64 nbytes = LARGEST_RING
    while nbytes > SMALLEST_RING and nbytes * size > ALL_RINGS:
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


@cython.final
cdef class Channels:
    """A rank's payload has a ring for each sender, and then any images for each receiver."""

    @staticmethod
    def part_bytes(Transport transport, int size):
        cdef u64 images = image_size(size) if transport.abilities.queued else 0
        return part_bytes(size, SIGNALS, size * (ring_size(size) + images))

    def __init__(self, machine, Transport transport, segment):
        self.team = Team("p2p side of the communicator", machine, transport, segment, SIGNALS,
                         rings_receiver=True)
        cdef int rank = self.team.rank, size = self.team.size, peer
        cdef u64 ring = ring_size(size), own = self.team.payload_of(rank)
        cdef Channel* channel
        cdef Link* link
        self.queued = transport.abilities.queued
        # A payload, the space skipped before it and a quantum not yet signalled must all fit.
        self.largest_payload = ring // 4
        self.limit = [SLOTS, ring, 8 * ring]
        self.quantum = [SLOTS // 8, ring // 8, ring]
        self.plan.steps = self.steps
        self.ends.resize(size)
        for peer in range(size):
            channel, link = &self.ends[peer], &self.team.links[peer]
            channel.credits = link.inbox
            channel.incoming = <const Envelope*>(link.inbox + CREDIT_WORDS)
            channel.incoming_ring = <const char*>(own + peer * ring)
            if self.queued:
                channel.outgoing = <Envelope*>(own + size * ring + peer * image_size(size))
                channel.outgoing_ring = <char*>(channel.outgoing + SLOTS)
            else:
                channel.outgoing = <Envelope*>(link.outbox + CREDIT_WORDS)
                channel.outgoing_ring = <char*>(self.team.payload_of(peer) + rank * ring)

    cdef bint has_room(self, int peer, Resource resource, u64 amount) noexcept nogil:
        cdef const Channel* channel = &self.ends[peer]
        cdef int index = resource
        return (channel.used[index] + amount
                <= self.limit[index] + load_system(channel.credits + index) * self.quantum[index])

    cdef inline u64 ring_cost(self, u64 position, u64 nbytes) noexcept nogil:
        """A payload that would cross the end of the ring starts at its beginning instead."""
        cdef u64 left = self.limit[<int>RING] - (position & (self.limit[<int>RING] - 1))
        return whole_lines(nbytes) + (left if nbytes > left else 0)

    cdef bint send(self, int peer, Envelope* envelope, const char* payload) noexcept nogil:
        """Returns False if there is no room. `payload` is for a WHOLE or a FRAGMENT."""
        cdef Channel* channel = &self.ends[peer]
        cdef u64 count = channel.used[<int>ENVELOPES], nbytes = carried(envelope)
        cdef u64 cost = self.ring_cost(channel.used[<int>RING], nbytes), position = 0
        if not self.has_room(peer, ENVELOPES, 1) or (cost and not self.has_room(peer, RING, cost)):
            return False
        channel.used[<int>ENVELOPES] += 1
        if nbytes:
            channel.used[<int>RING] += cost
            position = (channel.used[<int>RING] - whole_lines(nbytes)) & (self.limit[<int>RING] - 1)
            memcpy(channel.outgoing_ring + position, payload, nbytes)
        elif envelope.kind == WHOLE and envelope.nbytes:
            memcpy(envelope.content.bytes, payload, envelope.nbytes)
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
        cdef u64 ring = self.team.payload_of(peer) + self.team.rank * self.limit[<int>RING]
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

    cdef const char* payload_of(self, int peer, const Envelope* envelope) noexcept nogil:
        cdef const Channel* channel = &self.ends[peer]
        cdef u64 nbytes = carried(envelope), end = channel.freed[<int>RING]
        if nbytes == 0:
            return envelope.content.bytes
        end += self.ring_cost(end, nbytes)
        return channel.incoming_ring + ((end - whole_lines(nbytes)) & (self.limit[<int>RING] - 1))

    cdef void consume(self, int peer, const Envelope* envelope) noexcept nogil:
        """The envelope and its payload may be overwritten from now on."""
        cdef u64 nbytes = carried(envelope)
        if nbytes:
            self.give_back(peer, RING, self.ring_cost(self.ends[peer].freed[<int>RING], nbytes))
        self.give_back(peer, ENVELOPES, 1)

    cdef void give_back(self, int peer, Resource resource, u64 amount) noexcept nogil:
        cdef u64* freed = &self.ends[peer].freed[<int>resource]
        cdef u64 quantum = self.quantum[<int>resource]  # a power of two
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
        cdef int near = kSend if kind == kPut else kRecv, far = kRecv if kind == kPut else kSend
        self.team.links[self.team.rank].base[near] = ours
        self.team.links[peer].base[far] = theirs
        self.team.links[peer].unmapped = 0 if mapped else 1u << far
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
