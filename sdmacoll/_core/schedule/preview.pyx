"""A rank's rounds for a call across machines as Python data, made by the planner of real calls."""

from libcpp.vector cimport vector

from ..._base.native cimport Reduction, u64
from ..call.operation cimport Call, Operation
from .schedule cimport Schedule


def rounds_of(Schedule schedule, Operation operation, int rank, int root, *, u64 total, u64 largest,
              vector[u64] counts, vector[u64] offsets, send_counts=(), send_offsets=(),
              bint packed=False, bint in_place=False, reduction=(0, 0)):
    """The arguments are the fields of a Call. A move is a tuple of a Move's fields."""
    cdef vector[u64] sent = send_counts, sent_from = send_offsets
    cdef Call call
    call.operation, call.root, call.rank, call.size = operation, root, rank, counts.size()
    call.total, call.largest, call.packed, call.in_place = total, largest, packed, in_place
    call.counts, call.offsets = counts.data(), offsets.data()
    call.send_counts, call.send_offsets = sent.data(), sent_from.data()
    call.reduction = Reduction(reduction[0], reduction[1])
    schedule.begin(&call)
    rounds = []
    for round in range(schedule.rounds):
        schedule.plan_round(round)
        rounds.append([
            (<int>move.act, move.peer, <int>move.spot.area, move.spot.offset, move.nbytes,
             move.from_partials, move.to_partials, move.is_operand, move.landing)
            for move in schedule.moves])
    schedule.call = NULL
    return rounds
