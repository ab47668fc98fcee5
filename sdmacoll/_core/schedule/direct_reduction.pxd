# A direct, or one-shot, reduction among the GPUs of one machine: each rank gets the operands of its
# own result from all others at once. It is for Reduce_scatter of any size, and for Allreduce and
# Reduce up to 64 KiB or on two ranks. Its work space is a piece for each rank.

from ..._base.lines cimport CACHE_LINE
from ..._base.native cimport u64
from ..._base.reduction cimport element_bytes
from ..call.operation cimport REDUCE_SCATTER, Call, result_bytes
from .moves cimport add, add_copy, add_operand_receive
from .pipeline cimport how_many
from .schedule cimport INPUT, LOCAL_REDUCE, OPERAND, OUTPUT, SEND, WORK, Schedule, Spot
from .topology cimport NOBODY


cdef enum:
    LONGEST_DIRECT = 64 << 10  # up to here, a second exchange costs more than the traffic it saves


cdef inline bint is_worth_one_shot(Schedule schedule) noexcept nogil:
    cdef const Call* call = schedule.call
    return schedule.topology.machines == 1 and (
        call.operation == REDUCE_SCATTER or call.size <= 2 or call.total <= LONGEST_DIRECT)


cdef inline void begin_direct_reduction(Schedule schedule) noexcept nogil:
    schedule.piece = min(schedule.limits.longest_piece,
                         schedule.limits.work_bytes // schedule.call.size)
    schedule.piece -= schedule.piece % CACHE_LINE
    schedule.pieces = how_many(schedule.call.largest, schedule.piece)
    schedule.hears_all, schedule.rounds = False, schedule.pieces + 1


cdef inline u64 bytes_of_piece(Schedule schedule, int rank, u64 done) noexcept nogil:
    return min(max(result_bytes(schedule.call, rank), done) - done, schedule.piece)


cdef inline Spot operand_for(const Call* call, int rank, u64 done) noexcept nogil:
    return Spot(INPUT, (call.offsets[rank] if call.operation == REDUCE_SCATTER else 0) + done)


cdef inline void reduce_directly(Schedule schedule, u64 round) noexcept nogil:
    cdef const Call* call = schedule.call
    cdef u64 done = round * schedule.piece, own = bytes_of_piece(schedule, call.rank, done)
    cdef int distance, peer
    if round:
        reduce_piece(schedule, done - schedule.piece)
    for distance in range(1, call.size):
        peer = (call.rank + distance) % call.size
        if bytes_of_piece(schedule, peer, done):
            add(schedule, SEND, peer, operand_for(call, peer, done),
                bytes_of_piece(schedule, peer, done))
        if own:
            add_operand_receive(schedule, peer, Spot(WORK, peer * schedule.piece), own)


cdef inline void reduce_piece(Schedule schedule, u64 done) noexcept nogil:
    """In place, a result goes over input that has been sent by now, or over this very piece."""
    cdef const Call* call = schedule.call
    cdef u64 nbytes = bytes_of_piece(schedule, call.rank, done)
    cdef Spot own = operand_for(call, call.rank, done)
    cdef int rank
    if nbytes == 0:
        return
    if call.in_place and done < own.offset < done + nbytes:
        add_copy(schedule, own, Spot(WORK, call.rank * schedule.piece), nbytes)
        own = Spot(WORK, call.rank * schedule.piece)
    for rank in range(call.size):
        add(schedule, OPERAND, NOBODY,
            own if rank == call.rank else Spot(WORK, rank * schedule.piece), 0)
    add(schedule, LOCAL_REDUCE, NOBODY, Spot(OUTPUT, done), nbytes // element_bytes(call.reduction))
