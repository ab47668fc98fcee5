from ..._base.native cimport Plan, u32, u64
from ..._transport.contract cimport Abilities
from ..call.operation cimport (
    ALLREDUCE, BARRIER, BCAST, EAGER, ON_HOST, PULL, REDUCE, STAGED, Call, Route)
from .combining_tree cimport MOST_PACKED
from .planner cimport SEND_MAPPED, longest_inline_bcast
from .reduction_plans cimport reduction_route


# The cost model gives these.
cdef enum:
    HEADER_WORTH = 256           # the bytes that cost as much as awaiting a header
    MOST_REDUCED_ONCE = 8 << 10  # bytes of all inputs; beyond, slices are worth a second barrier
    SHORTEST_DIRECT_SLICE = 1 << 10  # below it, reading all ranks' grants costs more than it saves


cdef inline bint takes_tree(const Call* call, const Abilities* can) noexcept nogil:
    """The other calls need a line from every rank anyway, or let some run ahead."""
    if not can.has_tree or call.memory_type != ON_HOST:
        return False
    if call.operation == BCAST:
        return call.total > longest_inline_bcast(can)
    cdef bint is_heavy = call.size * (call.total + HEADER_WORTH) > can.most_read_flat
    if call.operation == REDUCE:
        return call.total > can.inline_bytes or (is_heavy and not can.is_oversubscribed)
    return call.operation in (BARRIER, ALLREDUCE) and is_heavy


cdef inline bint is_worth_granting(const Call* call, const Abilities* can) noexcept nogil:
    """Of a reduction's buffers."""
    return not takes_tree(call, can) or call.total >= call.size * <u64>SHORTEST_DIRECT_SLICE


cdef inline bint is_reduced_once(const Call* call, const Abilities* can, u32 offer) noexcept nogil:
    return call.operation != BCAST and reduction_route(offer) == EAGER and (
        can.is_oversubscribed or call.total * call.size <= MOST_REDUCED_ONCE)


cdef inline bint is_packed(const Call* call, const Abilities* can, u32 offer) noexcept nogil:
    """Whether the operands lie side by side, so that their reader fetches fewer lines."""
    return 0 < call.total <= MOST_PACKED and is_reduced_once(call, can, offer)


cdef inline Route tree_route(const Call* call, u32 common) noexcept nogil:
    if call.operation == BCAST:
        return PULL if common & SEND_MAPPED else STAGED
    return reduction_route(common)


cdef void plan_tree_handshake(
    Plan* plan, const Call* call, const Abilities* can, u32 offer) noexcept nogil
cdef void plan_tree_body(
    Plan* plan, const Call* call, const Abilities* can, u32 common) noexcept nogil
