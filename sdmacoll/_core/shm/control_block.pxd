from libc.stdint cimport uint16_t
from libcpp.vector cimport vector

from ..._base.native cimport Bell, claim_line, ring_bell, store_system, u32, u64
from ..._transport.shm.copy cimport copy_bytes
from ..call.operation cimport Call
from ..collective.call_log cimport CallLog, record
from .planner cimport HEADER_SLOTS, INLINE, Extents


cdef enum:
    SHORT_BYTES = 32
    HEADER_BYTES = 64


# A heap offset if the offer says that the buffer is mapped, or else an address.
cdef struct Places:
    u64 send
    u64 recv


cdef union Attachment:
    char block[SHORT_BYTES]  # a longer inline block follows the header instead
    Places places


# One cache line. Its owner writes it once for each call, and peers read it.
cdef struct Header:
    u64 sequence  # stored last
    u64 digest    # of the fingerprints of this call and all before it
    u64 signature
    uint16_t offer
    uint16_t cpu  # a hint of where it runs, counted from 1, where ranks outnumber CPUs
    u32 checksum   # of a personalized v-form's extents; in a Scatter, a block's bytes if they fit
    Attachment attachment


cdef class ControlBlock(CallLog):
    cdef int rank
    cdef vector[char*] slots  # each rank's first
    cdef Bell* bell
    cdef u64 slot_bytes
    cdef u64 position  # of the current call's slot


cdef u64 control_bytes(u64 inline_bytes, int size) noexcept


cdef inline char* inline_block(Header* header, u64 nbytes) noexcept nogil:
    return &header.attachment.block[0] if nbytes <= SHORT_BYTES else <char*>header + HEADER_BYTES


cdef inline Extents* extents_after(Header* header) noexcept nogil:
    """The table of a personalized v-form. Its inline blocks follow that."""
    return <Extents*>(<char*>header + HEADER_BYTES)


cdef inline Header* header_of(ControlBlock control, int rank) noexcept nogil:
    """Where a rank's header for the current call is, or will be."""
    return <Header*>(control.slots[rank] + control.position)


cdef inline char* slot_of(ControlBlock control, int rank, u64 sequence) noexcept nogil:
    return control.slots[rank] + sequence % HEADER_SLOTS * control.slot_bytes


cdef inline Header* next_header(ControlBlock control, const Call* call) noexcept nogil:
    """Begin a call. Peers may be polling the header's line, so write that last and all at once."""
    record(control, call)
    control.position = control.sequence % HEADER_SLOTS * control.slot_bytes
    return header_of(control, call.rank)


cdef inline void publish(ControlBlock control, Header* header, const Call* call, u32 offer,
                         u32 checksum) noexcept nogil:
    header.digest, header.signature = control.digest, call.signature
    header.offer, header.checksum = offer, checksum
    store_system(&header.sequence, control.sequence)  # the release publishes all of the slot
    ring_bell(control.bell)
    claim_line(slot_of(control, control.rank, control.sequence + 1))


cdef inline void post(ControlBlock control, const Call* call, u32 offer, Places places,
                      const char* block, u64 nbytes) noexcept nogil:
    """Begin a call whose header has one block, or the places."""
    cdef Header* header = next_header(control, call)
    if not offer & INLINE:
        header.attachment.places = places
    elif nbytes:
        copy_bytes(inline_block(header, nbytes), block, nbytes)
    publish(control, header, call, offer, 0)
