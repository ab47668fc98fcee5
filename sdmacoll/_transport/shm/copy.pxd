from libc.string cimport memcpy

from ..._base.native cimport Plan, Step, kBySize, kGet, kStage, kStreamed, u64
from .typemap cimport is_typed


cdef enum:
    SHORT_COPY = 2 << 10  # up to here the C library's copy is the fastest on any CPU


cdef u64 stream_to_peers, stream_to_self


cdef void fan_out(
    char** targets, int count, int streamed, const char* source, size_t nbytes) noexcept nogil


cdef inline void copy_bytes(char* target, const char* source, size_t nbytes) noexcept nogil:
    if nbytes <= SHORT_COPY and not is_typed(<u64>target | <u64>source):
        memcpy(target, source, nbytes)
    else:
        fan_out(&target, 1, 0, source, nbytes)


cdef inline bint streams(const Plan* plan, const Step* step, int rank) noexcept nogil:
    """Whether a put, get or store is to bypass the cache."""
    if step.target == kStage:
        return plan.stores == kStreamed
    if step.kind == kGet or step.peer == rank:
        return plan.footprint >= stream_to_self
    if plan.stores == kBySize:
        return plan.footprint >= stream_to_peers
    return plan.stores == kStreamed
