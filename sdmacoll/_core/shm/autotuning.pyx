"""Chooses between two ways to move a call's bytes, by timing them. The result is the same.

Which is faster turns on whether the ranks' cores share a cache, and on what the program does with
its arrays between calls. Ranks move, and a virtual machine hides where they are.
"""

cimport cython

from ..._base.native cimport kCached, kStreamed
from ..._memory.arenas cimport leading_zeros
from ..._transport.shm.copy cimport stream_to_self
from ..runtime.clock cimport now


cdef enum:
    TRIAL_EVERY = 256
    EARLY_TRIAL_EVERY = 32  # until then
    TRIAL_CALLS = 2  # since the first finds the caches as the other way left them

cdef float READERS_SHARE = 1.3  # a writer's time leaves out the reader's trip to memory


cdef bint takes_second(Record* record) noexcept nogil:
    """Ranks with like calls try each way together, as a rank's time includes its wait for peers."""
    cdef u64 turn = record.calls % (
        <u64>TRIAL_EVERY if record.calls >= TRIAL_EVERY else <u64>EARLY_TRIAL_EVERY)
    record.calls += 1
    if turn < 2 * TRIAL_CALLS:
        return turn >= TRIAL_CALLS
    return record.cost[1] < record.cost[0]


cdef void note(Record* record, bint second, float cost) noexcept nogil:
    """A slow call may be an accident, but a fast one cannot be."""
    cdef float* known = &record.cost[<int>second]
    known[0] = cost if known[0] == 0 or cost < known[0] else min(cost, known[0] * 1.125)


def choices(costs):
    """Whether each call takes the second way, given what it would cost by either."""
    cdef Record record = Record(0, [0, 0])
    chosen = []
    for by_way in costs:
        chosen.append(takes_second(&record))
        note(&record, chosen[-1], by_way[chosen[-1]])
    return chosen


@cython.final
cdef class Autotuner:
    """Those of one communicator or window on this rank."""

    def settled(self):
        """The questions for which it has timed both ways."""
        return {Question(entry.first >> 40) for entry in self.records
                if entry.second.cost[0] and entry.second.cost[1]}

    cdef Record* record_for(self, Question question, u32 kind, u64 nbytes) noexcept nogil:
        return &self.records[<u64>question << 40 | <u64>kind << 8 | leading_zeros(nbytes)]

    cdef bint takes_second_route(self, const Call* call) noexcept nogil:
        self.route = self.record_for(ROUTE, call.operation, call.largest)
        return takes_second(self.route)

    cdef void choose_stores(self, Question question, u32 kind, Plan* plan) noexcept nogil:
        if SHORTEST_STREAMED <= plan.footprint < stream_to_self:
            self.stores = self.record_for(question, kind, plan.footprint)
            plan.stores = kStreamed if takes_second(self.stores) else kCached

    cdef void start(self) noexcept nogil:
        if self.route != NULL or self.stores != NULL:
            self.began = now()

    cdef void stop(self, const Plan* plan, bint took_second_route) noexcept nogil:
        if self.route == NULL and self.stores == NULL:
            return
        cdef float cost = (now() - self.began) / plan.footprint
        cdef bint streamed = plan.stores == kStreamed
        if self.route != NULL:
            note(self.route, took_second_route, cost)
        if self.stores != NULL:
            note(self.stores, streamed, cost * READERS_SHARE if streamed else cost)
