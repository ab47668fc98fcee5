from ..._base.native cimport Plan, u32, u64
from ..._transport.contract cimport Abilities
from ..call.operation cimport (
    EAGER, PULL, REDUCE, REDUCE_SCATTER, SPLIT, STAGED, Call, Route, result_bytes)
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


cdef u32 plan_reduction_handshake(
    Plan* plan, const Call* call, u32 offer, u32 unchecked) noexcept nogil
cdef void plan_reduction(
    Plan* plan, const Call* call, const Abilities* can, Route route) noexcept nogil
