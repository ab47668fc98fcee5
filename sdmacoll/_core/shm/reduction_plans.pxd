from ..._base.lines cimport CACHE_LINE
from ..._base.native cimport Plan, Step, kReduce, kStore, u32, u64, u8
from ..._transport.contract cimport Abilities
from ..call.operation cimport (
    EAGER, PULL, REDUCE, REDUCE_SCATTER, SPLIT, STAGED, Call, Route, result_bytes)
from ..runtime.steps cimport add_copy
from .planner cimport INLINE, RECV_MAPPED, SEND_MAPPED


cpdef enum:
    REACHABLE = 32  # an offer: peers may copy from and to its buffers, mapped or not
    SHORTEST_REACHED = 32 << 10  # a slice that is worth the system calls


cdef inline bint shifts_in_place(const Call* call) noexcept nogil:
    """Whether the result will lie over input that other elements need."""
    return (call.operation == REDUCE_SCATTER and call.in_place and call.offsets[call.rank] != 0
            and call.counts[call.rank] != 0)


cdef inline u32 reduction_offer(
        const Call* call, const Abilities* can, bint send_mapped, bint recv_mapped) noexcept nogil:
    cdef bint direct = can.pull and send_mapped and not shifts_in_place(call) and (
        recv_mapped or call.operation == REDUCE_SCATTER or result_bytes(call, call.rank) == 0)
    if call.total <= can.inline_bytes:
        # The senders of a Reduce decide before they have seen any header, so it goes by size alone.
        if call.operation == REDUCE or call.total < can.direct_bytes or not direct:
            return INLINE
    cdef bint reachable = can.any_memory and not shifts_in_place(call) and (
        call.total >= call.size * <u64>SHORTEST_REACHED)
    return (SEND_MAPPED | RECV_MAPPED if direct else 0) | (REACHABLE if reachable else 0)


cdef inline Route reduction_route(u32 common) noexcept nogil:
    if common & INLINE:
        return EAGER
    return PULL if common & SEND_MAPPED else SPLIT if common & REACHABLE else STAGED


cdef enum:
    FEW_RANKS = 3  # up to here, a root reduces all sooner than it could deal out slices and collect


cdef struct Slice:
    u64 offset
    u64 nbytes


cdef inline Slice slice_of(const Call* call, Route route, int rank) noexcept nogil:
    if call.operation == REDUCE_SCATTER:
        return Slice(call.offsets[rank], call.counts[rank])
    if route == EAGER or (call.operation == REDUCE and route == STAGED and call.size <= FEW_RANKS):
        return Slice(0, result_bytes(call, rank))
    cdef u64 each = ((call.total - 1) // (call.size * <u64>CACHE_LINE) + 1) * CACHE_LINE
    cdef u64 offset = min(rank * each, call.total)
    return Slice(offset, min(each, call.total - offset))


cdef inline Step* operand(Plan* plan, int rank, u8 region, u64 offset, u64 nbytes) noexcept nogil:
    return add_copy(plan, kReduce, rank, region, offset, 0, 0, nbytes)


cdef inline Step* store(Plan* plan, int rank, u8 region, u64 offset, u64 nbytes) noexcept nogil:
    return add_copy(plan, kStore, rank, 0, 0, region, offset, nbytes)


cdef void reduce_directly(Plan* plan, const Call* call, Route route) noexcept nogil
cdef void reduce_through_kernel(Plan* plan, const Call* call, const Abilities* can) noexcept nogil
cdef u32 plan_reduction_handshake(
    Plan* plan, const Call* call, u32 offer, u32 unchecked) noexcept nogil
cdef void plan_reduction(
    Plan* plan, const Call* call, const Abilities* can, Route route) noexcept nogil
