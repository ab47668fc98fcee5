# What ranks must agree on about a call, and digests of that.

from ..._base.native cimport u32, u64, u8
from .operation cimport Call, allows_room, block_bytes, has_common_counts


# A call in full, which peers read only to explain an error.
cdef struct Fingerprint:
    u64 sequence
    int operation
    int root
    int memory_type
    u8 op
    u8 type
    u64 total
    u64 counts_digest
    u64 own_bytes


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
    return (<u64>call.reduction.op << 56 | <u64>call.memory_type << 48
            | <u64>call.reduction.type << 40 | <u64>call.operation << 32 | <u32>call.root)


cdef inline Fingerprint fingerprint_of(const Call* call, u64 sequence) noexcept nogil:
    return Fingerprint(
        sequence=sequence, operation=call.operation, root=call.root, memory_type=call.memory_type,
        op=call.reduction.op, type=call.reduction.type,
        total=0 if allows_room(call) else call.total,
        counts_digest=digest_counts(call), own_bytes=block_bytes(call, call.rank))


cdef inline u64 digest_after(u64 digest, const Call* call,
                             const Fingerprint* fingerprint) noexcept nogil:
    return mix(mix(digest, fingerprint.total ^ fingerprint.counts_digest), kind_of(call))
