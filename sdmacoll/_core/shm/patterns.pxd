# Runs of steps that more than one planner writes.

from ..._base.lines cimport CACHE_LINE
from ..._base.native cimport (
    Plan, Step, kAwait, kCredit, kData, kGet, kNoSignal, kPost, kPut, kQuiet, kRecv, kSend, kSignal,
    kStage, kWait, u32, u64)
from ..._transport.contract cimport Abilities
from ..call.operation cimport Call
from ..runtime.steps cimport add, add_copy, begin, pieces_of, repeat, repeat_copy
from .planner cimport HEADER_SLOTS, staging_bytes


cdef inline int neighbour(const Call* call, int distance) noexcept nogil:
    """Each rank starts with a different peer, so that none is everyone's first."""
    cdef int peer = call.rank + distance
    return peer if peer < call.size else peer - call.size


cdef inline u32 plan_headers(Plan* plan, const Call* call, u64 inline_bytes, bint runs_ahead,
                             bint needs_root, u32 unchecked) noexcept nogil:
    """`unchecked` counts the calls since we last awaited every rank. Returns its new value.

    Awaiting every rank proves that all have finished with our earlier headers. That is the credit
    for the next HEADER_SLOTS - 1, so a rank that needs no peer's header runs that far ahead. It
    proves the same of the staging, which no rank fills without having awaited all.
    """
    cdef int distance
    begin(plan, 0)
    add(plan, kPost, call.rank, kNoSignal).bytes = inline_bytes
    if runs_ahead and unchecked < HEADER_SLOTS - 2:
        if needs_root:
            add(plan, kAwait, call.root, kNoSignal)
        return unchecked + 1
    for distance in range(1, call.size):
        add(plan, kAwait, neighbour(call, distance), kNoSignal)
    return 0


cdef inline void quiet_all(Plan* plan, const Call* call, const Abilities* can) noexcept nogil:
    """The caller gets its buffers back, and may then even exit."""
    cdef int distance
    for distance in range(call.size if can.queued else 0):
        add(plan, kQuiet, neighbour(call, distance), kNoSignal).first = plan.rounds - 1


cdef inline u64 partition_chunk(const Abilities* can, int size) noexcept nogil:
    """The size of a slot, when the staging is cut into a partition of slots for each rank."""
    return staging_bytes(can, size) // (can.depth * size) // 128 * 128


cdef inline void fill_partition(Plan* plan, const Call* call, const Abilities* can, int peer,
                                u64 offset, u64 nbytes) noexcept nogil:
    """Stage bytes for one peer: in its partition here if it can read that, or else in ours
    there."""
    cdef u64 partition = plan.chunk * plan.depth * (peer if can.pull else call.rank)
    cdef Step* step = add_copy(
        plan, kPut, call.rank if can.pull else peer, kSend, offset, kStage, partition, nbytes)
    repeat_copy(plan, step, 0)
    if can.pull:
        repeat(plan, add(plan, kSignal, peer, kData), 0, step.pieces)
    else:
        step.signal = kData


cdef inline u64 first_half(u64 nbytes) noexcept nogil:
    """Of two lines or more. The rest is no longer, and has the same alignment."""
    return (nbytes + 2 * CACHE_LINE - 1) // (2 * CACHE_LINE) * CACHE_LINE


cdef inline bint can_swap(const Abilities* can, u64 sent, u64 received) noexcept nogil:
    return can.pull and can.depth > 2 and sent == received >= 2 * CACHE_LINE


cdef inline void swap_blocks(Plan* plan, const Call* call, const Abilities* can, int peer,
                             u64 send_offset, u64 recv_offset, u64 nbytes) noexcept nogil:
    """Stage equal blocks both ways. A slot goes out with a piece of the first half of ours, and
    comes back with one of the second half of the peer's.

    So a rank writes only lines that it has just read. Fetching a line back merely to overwrite it
    would cost as much as the transfer itself.
    """
    cdef u64 partition = plan.chunk * plan.depth, half = first_half(nbytes), rest = nbytes - half
    cdef u32 pieces = pieces_of(plan, half)
    fill_partition(plan, call, can, peer, send_offset, half)
    repeat(plan, add(plan, kWait, peer, kData), 1, pieces)
    repeat_copy(
        plan, add_copy(plan, kGet, peer, kStage, call.rank * partition, kRecv, recv_offset, half),
        1)
    repeat_copy(plan, add_copy(
        plan, kPut, peer, kSend, send_offset + half, kStage, call.rank * partition, rest), 1)
    repeat(plan, add(plan, kSignal, peer, kCredit), 1, pieces)
    repeat(plan, add(plan, kWait, peer, kCredit), 2, pieces)
    repeat_copy(plan, add_copy(
        plan, kPut, call.rank, kStage, peer * partition, kRecv, recv_offset + half, rest), 2)
