from .._base.native cimport u32, u64
from .planner cimport HEADER_SLOTS, Call
from .team cimport Team


cdef enum:
    LOG_ENTRIES = 4 * HEADER_SLOTS  # ranks are never more than HEADER_SLOTS calls apart
    SHORT_BYTES = 40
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
    u32 offer
    u32 layout
    Attachment attachment


# A call in full, which peers read only to explain an error.
cdef struct Fingerprint:
    u64 sequence
    int operation
    int root
    u64 total
    u64 counts_digest
    u64 own_bytes


cdef class Board:
    cdef Team team
    cdef u64 slot_bytes
    cdef u64 sequence  # of the current call; the first is 1
    cdef u64 digest

    cdef void post(self, const Call* call, u32 offer, u32 layout, Places places,
                   const char* block, u64 nbytes) noexcept
    cdef Header* header_of(self, int rank) noexcept
    cdef dict fingerprint_of(self, int rank, u64 sequence)
    cdef dict last_fingerprint_of(self, int rank)
    cdef tuple first_difference(self, int peer)


cdef u64 board_bytes(u64 inline_bytes) noexcept


cdef inline char* inline_block(Header* header, u64 nbytes) noexcept nogil:
    return &header.attachment.block[0] if nbytes <= SHORT_BYTES else <char*>header + HEADER_BYTES


cdef inline u64 mix(u64 digest, u64 value) noexcept nogil:
    """One-to-one in each argument, so a difference in a single field always shows."""
    digest = (digest ^ value) * 0x9E3779B97F4A7C15ULL
    return digest ^ digest >> 32
