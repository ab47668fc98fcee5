from ..._base.native cimport u64
from ..call.operation cimport (
    REDUCE_SCATTER, Call, block_bytes, block_offset, is_personalized, received_bytes,
    received_offset, result_bytes, sent_bytes, sent_offset)
from .rounds cimport PIECE_ALIGNMENT


cdef struct Range:
    u64 offset
    u64 nbytes


cdef inline Range piece_of(Range whole, u64 done, u64 piece) noexcept:
    return Range(whole.offset + done, min(max(whole.nbytes, done) - done, piece))


cdef inline u64 aligned_down(u64 nbytes) noexcept:
    return nbytes // PIECE_ALIGNMENT * PIECE_ALIGNMENT


cdef inline Range outgoing(const Call* call, int peer) noexcept:
    if is_personalized(call.operation):
        return Range(sent_offset(call, peer), sent_bytes(call, peer))
    return Range(0, block_bytes(call, call.rank))


cdef inline Range incoming(const Call* call, int peer) noexcept:
    if is_personalized(call.operation):
        return Range(received_offset(call, peer), received_bytes(call, peer))
    return Range(block_offset(call, peer), block_bytes(call, peer))


cdef inline Range result_of(const Call* call, int rank) noexcept:
    return Range(call.offsets[rank] if call.operation == REDUCE_SCATTER else 0,
                 result_bytes(call, rank))
