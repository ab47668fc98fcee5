# A pairwise exchange, with all messages posted at once. It is for the v-forms of Gather, Scatter
# and Alltoall, and for blocks too long to aggregate. It needs no work space.

from ..call.operation cimport (
    ALLTOALL, ALLTOALLV, GATHER, GATHERV, Call, received_bytes, received_offset, sent_bytes,
    sent_offset)
from .moves cimport add, add_copy
from .schedule cimport INPUT, OUTPUT, RECEIVE, SEND, Schedule, Spot


cdef inline void exchange_pairwise(Schedule schedule) noexcept nogil:
    """Each block goes straight to its one receiver. Even an empty one does, which checks counts."""
    cdef const Call* call = schedule.call
    cdef bint to_all = call.operation == ALLTOALL or call.operation == ALLTOALLV
    cdef bint gathers = call.operation == GATHER or call.operation == GATHERV
    cdef int distance, peer
    for distance in range(1, call.size):
        peer = (call.rank + call.size - distance) % call.size
        if to_all or call.root == (call.rank if gathers else peer):
            add(schedule, RECEIVE, peer, Spot(OUTPUT, received_offset(call, peer)),
                received_bytes(call, peer)).landing = 0
        peer = (call.rank + distance) % call.size
        if to_all or call.root == (peer if gathers else call.rank):
            add(schedule, SEND, peer, Spot(INPUT, sent_offset(call, peer)),
                sent_bytes(call, peer)).landing = 0
    if not call.in_place and (to_all or call.root == call.rank):
        add_copy(schedule, Spot(INPUT, sent_offset(call, call.rank)),
                 Spot(OUTPUT, received_offset(call, call.rank)), sent_bytes(call, call.rank))
