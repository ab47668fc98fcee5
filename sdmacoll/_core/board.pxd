from libc.stdint cimport uint16_t
from libcpp.vector cimport vector

from .._base.native cimport Bell, claim_line, ring_bell, store_system, u8, u32, u64
from .._transport.shm.copy cimport copy_bytes
from .planner cimport (
    HEADER_SLOTS, INLINE, Call, Terms, allows_room, block_bytes, has_common_counts)


cdef enum:
    LOG_ENTRIES = 4 * HEADER_SLOTS  # ranks are never more than HEADER_SLOTS calls apart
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


# A call in full, which peers read only to explain an error.
cdef struct Fingerprint:
    u64 sequence
    int operation
    int root
    int residence
    u8 op
    u8 type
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


cdef u64 board_bytes(u64 inline_bytes, int size) noexcept


cdef inline char* inline_block(Header* header, u64 nbytes) noexcept nogil:
    return &header.attachment.block[0] if nbytes <= SHORT_BYTES else <char*>header + HEADER_BYTES


cdef inline Terms* terms_after(Header* header) noexcept nogil:
    """The table of a personal v-form. Its inline blocks follow that."""
    return <Terms*>(<char*>header + HEADER_BYTES)


cdef inline u64 mix(u64 digest, u64 value) noexcept nogil:
    """One-to-one in each argument, so a difference in a single field always shows."""
    digest = (digest ^ value) * 0x9E3779B97F4A7C15ULL
    return digest ^ digest >> 32


cdef inline u64 digest_counts(const Call* call) noexcept nogil:
    cdef u64 digest = 0
    cdef int rank
    if has_common_counts(call.operation):
        for rank in range(call.size):
            digest = mix(digest, call.counts[rank])
    return digest


cdef inline u64 kind_of(const Call* call) noexcept nogil:
    """All that ranks must agree on, but for sizes."""
    return (<u64>call.reduction.op << 56 | <u64>call.residence << 48
            | <u64>call.reduction.type << 40 | <u64>call.operation << 32 | <u32>call.root)


cdef inline Fingerprint fingerprint_of(const Call* call, u64 sequence) noexcept nogil:
    return Fingerprint(
        sequence=sequence, operation=call.operation, root=call.root, residence=call.residence,
        op=call.reduction.op, type=call.reduction.type,
        total=0 if allows_room(call) else call.total,
        counts_digest=digest_counts(call), own_bytes=block_bytes(call, call.rank))


cdef inline u64 digest_after(u64 digest, const Call* call,
                             const Fingerprint* fingerprint) noexcept nogil:
    return mix(mix(digest, fingerprint.total ^ fingerprint.counts_digest), kind_of(call))


cdef inline Header* header_of(Board board, int rank) noexcept nogil:
    """Where a rank's header for the current call is, or will be."""
    return <Header*>(board.slots[rank] + board.position)


cdef inline char* slot_of(Board board, int rank, u64 sequence) noexcept nogil:
    return board.slots[rank] + sequence % HEADER_SLOTS * board.slot_bytes


cdef inline Fingerprint* log_entry(Board board, int rank, u64 sequence) noexcept nogil:
    cdef char* log = board.slots[rank] + HEADER_SLOTS * board.slot_bytes
    return <Fingerprint*>log + sequence % LOG_ENTRIES


cdef inline Header* next_header(Board board, const Call* call) noexcept nogil:
    """Begin a call. Peers may be polling the header's line, so write that last and all at once."""
    cdef u64 sequence = board.sequence + 1
    cdef Fingerprint fingerprint = fingerprint_of(call, sequence)
    board.sequence = sequence
    board.position = sequence % HEADER_SLOTS * board.slot_bytes
    board.digest = digest_after(board.digest, call, &fingerprint)
    log_entry(board, call.rank, sequence)[0] = fingerprint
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
