from libc.stdint cimport uint16_t
from libcpp.vector cimport vector

from ..._base.native cimport Bell, claim_line, ring_bell, store_system, u32, u64
from ..._transport.shm.copy cimport copy_bytes
from ..call.operation cimport Call
from ..collective.call_log cimport CallLog, record
from .planner cimport HEADER_SLOTS, INLINE, Terms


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
    u32 balance   # of the terms of a personal v-form; in a Scatter, a block's bytes if they fit
    Attachment attachment


cdef class Board(CallLog):
    cdef int rank
    cdef vector[char*] slots  # each rank's first
    cdef Bell* bell
    cdef u64 slot_bytes
    cdef u64 position  # of the current call's slot


cdef u64 board_bytes(u64 inline_bytes, int size) noexcept


cdef inline char* inline_block(Header* header, u64 nbytes) noexcept nogil:
    return &header.attachment.block[0] if nbytes <= SHORT_BYTES else <char*>header + HEADER_BYTES


cdef inline Terms* terms_after(Header* header) noexcept nogil:
    """The table of a personal v-form. Its inline blocks follow that."""
    return <Terms*>(<char*>header + HEADER_BYTES)


cdef inline Header* header_of(Board board, int rank) noexcept nogil:
    """Where a rank's header for the current call is, or will be."""
    return <Header*>(board.slots[rank] + board.position)


cdef inline char* slot_of(Board board, int rank, u64 sequence) noexcept nogil:
    return board.slots[rank] + sequence % HEADER_SLOTS * board.slot_bytes


cdef inline Header* next_header(Board board, const Call* call) noexcept nogil:
    """Begin a call. Peers may be polling the header's line, so write that last and all at once."""
    record(board, call)
    board.position = board.sequence % HEADER_SLOTS * board.slot_bytes
    return header_of(board, call.rank)


cdef inline void publish(Board board, Header* header, const Call* call, u32 offer,
                         u32 balance) noexcept nogil:
    header.digest, header.signature = board.digest, call.signature
    header.offer, header.balance = offer, balance
    store_system(&header.sequence, board.sequence)  # the release publishes all of the slot
    ring_bell(board.bell)
    claim_line(slot_of(board, board.rank, board.sequence + 1))


cdef inline void post(Board board, const Call* call, u32 offer, Places places, const char* block,
                      u64 nbytes) noexcept nogil:
    """Begin a call whose header has one block, or the places."""
    cdef Header* header = next_header(board, call)
    if not offer & INLINE:
        header.attachment.places = places
    elif nbytes:
        copy_bytes(inline_block(header, nbytes), block, nbytes)
    publish(board, header, call, offer, 0)
