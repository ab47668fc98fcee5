from libc.string cimport memcpy
from libcpp.vector cimport vector

from .._base.native cimport Bell, claim_line, ring_bell, store_system, u32, u64
from .planner cimport ALLGATHERV, HEADER_SLOTS, INLINE, Call, block_bytes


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
    int residence
    u64 total
    u64 counts_digest
    u64 own_bytes


cdef class Board:
    cdef int rank
    cdef vector[char*] slots  # each rank's first slot; its log follows the last
    cdef Bell* bell
    cdef u64 slot_bytes
    cdef u64 sequence  # of the current call; the first is 1
    cdef u64 position  # of the current call's slot
    cdef u64 digest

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


cdef inline u64 digest_counts(const Call* call) noexcept nogil:
    cdef u64 digest = 0
    cdef int rank
    if call.operation == ALLGATHERV:
        for rank in range(call.size):
            digest = mix(digest, call.counts[rank])
    return digest


cdef inline Header* header_of(Board board, int rank) noexcept nogil:
    """Where a rank's header for the current call is, or will be."""
    return <Header*>(board.slots[rank] + board.position)


cdef inline Fingerprint* log_entry(Board board, int rank, u64 sequence) noexcept nogil:
    cdef char* log = board.slots[rank] + HEADER_SLOTS * board.slot_bytes
    return <Fingerprint*>log + sequence % LOG_ENTRIES


cdef inline void post(Board board, const Call* call, u32 offer, u32 layout, Places places,
                      const char* block, u64 nbytes) noexcept nogil:
    """Begin a call."""
    cdef u64 counts_digest = digest_counts(call), sequence = board.sequence + 1
    board.sequence = sequence
    board.position = sequence % HEADER_SLOTS * board.slot_bytes
    board.digest = mix(mix(board.digest, call.total ^ counts_digest),
                       <u64>call.residence << 48 | <u64>call.operation << 32 | <u32>call.root)
    log_entry(board, call.rank, sequence)[0] = Fingerprint(
        sequence=sequence, operation=call.operation, root=call.root, residence=call.residence,
        total=call.total, counts_digest=counts_digest, own_bytes=block_bytes(call, call.rank))

    # Peers may be polling the header's line, so it is written last and all at once.
    cdef Header* header = header_of(board, call.rank)
    if not offer & INLINE:
        header.attachment.places = places
    elif nbytes:
        memcpy(inline_block(header, nbytes), block, nbytes)
    header.digest = board.digest
    header.offer = offer
    header.layout = layout
    store_system(&header.sequence, sequence)  # the release publishes all of the above
    ring_bell(board.bell)
    claim_line(board.slots[call.rank] + (sequence + 1) % HEADER_SLOTS * board.slot_bytes)
