cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport Plan, Step, load_system, u64, u8
from ..._gpu.device cimport Device
from ..._transport.contract cimport Transport
from ..runtime.team cimport Team


cdef enum:
    SLOTS = 256
    SHORT_BYTES = 32


cdef enum EnvelopeKind:
    WHOLE     # a message with all its bytes
    RTS     # a message whose bytes stay with the sender until it is matched
    CTS     # the receiver asks the sender to deliver from `start` on
    FRAGMENT  # the next bytes for a CTS that has no place
    TAKEN     # the receiver has read its share
    PUSHED    # the sender has written its share


cdef enum:
    MAPPED = 1  # the place is a heap offset, not an address
    HELPS = 2   # the sender is waiting, and can do a share of the copy
    IN_GPU = 4  # the buffer is in GPU memory, and any place is a GPU's
    BULK = 16   # the sender has started a bulk transfer, whose tag is the place
    TYPED = 8   # it has a typemap, so that only its own rank can copy it


cdef struct Rendezvous:
    u64 id  # the sender's number for the message
    u64 place
    u64 start
    u64 total  # of a CTS for one round of several


cdef union Content:
    char bytes[SHORT_BYTES]  # longer payloads are in the ring
    Rendezvous rendezvous


# One cache line in the receiver's memory, which only the sender writes.
cdef struct Envelope:
    u64 stamp  # a signal: how often the slot has been filled
    u8 kind
    u8 flags
    unsigned short note  # a message's
    int tag
    u64 nbytes
    u64 signature
    Content content


# What a sender may use only so much of. The receiver signals for each quantum that it gives back.
cdef enum Resource:
    ENVELOPES
    RING      # bytes of the payload ring
    BACKLOG   # bytes of whole messages that no receive has taken


cdef struct Channel:
    const Envelope* incoming
    const char* incoming_ring
    Envelope* outgoing  # the peer's own, or on a queued transport a local image of them
    char* outgoing_ring
    const u64* credits
    u64 used[3]   # by us as a sender, ever
    u64 freed[3]  # by us as a receiver, ever
    u64 limit[3]
    u64 quantum[3]
    u64 largest_payload
    bint is_off_node


@cython.final
cdef class Channels:
    cdef Team team
    cdef vector[Channel] ends
    cdef bint queued
    cdef bint faulted
    cdef Device device  # once a message has been in GPU memory
    cdef int gpu_error
    cdef u64 largest_payload  # of an on-node rank
    cdef vector[char] packed  # a typed payload for an off-node rank
    cdef Plan plan
    cdef Step steps[2]

    cdef bint has_room(self, int peer, Resource resource, u64 amount) noexcept nogil
    cdef bint send(self, int peer, Envelope* envelope, const char* payload) noexcept nogil
    cdef void put_from_image(self, int peer, u64 slot, u64 position, u64 nbytes) noexcept nogil
    cdef void put_off_node(self, int peer, u64 slot, u64 position, const Envelope* envelope,
                           const char* payload) noexcept nogil
    cdef const char* payload_of(self, int peer, const Envelope* envelope) noexcept nogil
    cdef void consume(self, int peer, const Envelope* envelope) noexcept nogil
    cdef void give_back(self, int peer, Resource resource, u64 amount) noexcept nogil
    cdef bint copy(self, u8 kind, int peer, u64 ours, u64 theirs, bint mapped, u64 nbytes,
                   u64 footprint) noexcept nogil
    cdef bint run_plan(self) noexcept nogil


cdef u64 channels_bytes(Transport transport, int on_node_ranks, u64 notice_bytes) noexcept


cdef inline const Envelope* next_arrival(const Channel* channel) noexcept nogil:
    cdef u64 count = channel.freed[<int>ENVELOPES]
    cdef const Envelope* envelope = channel.incoming + count % SLOTS
    return envelope if load_system(&envelope.stamp) > count // SLOTS else NULL


cdef inline u64 backlog_cost(u64 nbytes) noexcept nogil:
    return sizeof(Envelope) + nbytes
