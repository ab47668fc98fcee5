"""Turns a call into rounds of messages between ranks, for a communicator that spans machines.

A rank makes a round's moves in order, and then waits for its messages. A message is sent and
received in the same round, and two ranks list theirs with each other in the same order. Rounds are
planned one at a time, so that none of this grows with the size of the call.

Long data is cut into pieces. A wave is a piece for each rail, and it reaches one stage further in
each round. On a rail, the rank in that seat speaks for its machine.
"""

cimport cython

from ..._base.lines cimport CACHE_LINE
from ..._base.reduction cimport element_bytes, partial_bytes
from ..call.operation cimport (
    ALLGATHER, ALLREDUCE, ALLTOALL, ALLTOALLV, BCAST, GATHER, REDUCE, REDUCE_SCATTER, SCATTER,
    block_bytes, has_own_counts, is_personal, is_reduction, result_bytes)
from .bundles cimport bundle
from .combine cimport combine, return_kept
from .distribute cimport exchange_pairwise, place_own_block, spread


cdef enum:
    LONGEST_BUNDLED = 8 << 10
    LONGEST_TRANSPOSED = 1 << 10
    LONGEST_EXCHANGED = 32 << 10
    SHORTEST_PIECE = 256 << 10
    SHORTEST_WAVE = 2 << 20  # each costs a round trip
    LONGEST_PIECE = 4 << 20
    WAVES = 8  # enough to keep the stages busy


cdef inline u64 how_many(u64 nbytes, u64 each) noexcept nogil:
    return 1 if nbytes <= each else (nbytes - 1) // each + 1


cdef inline u64 piece_for(u64 nbytes, int rails) noexcept nogil:
    cdef u64 wave = max(nbytes // WAVES, <u64>SHORTEST_WAVE)
    cdef u64 even = how_many(wave, rails * CACHE_LINE) * CACHE_LINE
    return min(max(even, <u64>SHORTEST_PIECE), <u64>LONGEST_PIECE)


@cython.final
cdef class Schedule:
    def __init__(self, machine_of):
        """`machine_of` numbers each rank's machine, in the order of their lowest ranks."""
        cdef int count = max(machine_of) + 1, nodes = 1 << (<object>count).bit_length() - 1
        crews = [[] for _ in range(count)]
        for rank, machine in enumerate(machine_of):
            self.seat_of.push_back(len(crews[machine]))
            crews[machine].append(rank)
        self.starts.push_back(0)
        for crew in crews:
            for rank in crew:
                self.members.push_back(rank)
            self.starts.push_back(self.members.size())
        self.machine_of = machine_of
        self.places.resize(len(machine_of) + 1)
        self.topology = Topology(
            size=len(machine_of), machines=count, rails=min(map(len, crews)),
            widest=max(map(len, crews)), pairs=count - nodes,
            levels=(<object>count - 1).bit_length(), machine_of=self.machine_of.data(),
            seat_of=self.seat_of.data(), members=self.members.data(), starts=self.starts.data())

    cdef void begin(self, const Call* call) noexcept nogil:
        """Every choice here follows from what all ranks must agree on."""
        self.call, self.kept_bytes = call, 0
        self.machine, self.seat = self.machine_of[call.rank], self.seat_of[call.rank]
        if is_reduction(call.operation):
            self.begin_combine()
        elif self.is_worth_bundling():
            self.begin_bundle()
        elif is_personal(call.operation):
            self.begin_pairwise(call)
        else:
            self.begin_spread()

    cdef void begin_pairwise(self, const Call* call) noexcept nogil:
        self.call, self.method, self.rounds = call, PAIRWISE, 1
        self.hears_all = call.operation == ALLTOALL or call.operation == ALLTOALLV

    cdef bint is_worth_bundling(self) noexcept nogil:
        """In a personal v-form, no rank knows the size of a machine's bundle."""
        cdef const Call* call = self.call
        if call.operation == ALLTOALL:
            return (self.topology.widest > 1 and call.largest <= LONGEST_TRANSPOSED
                    and 3 * self.topology.widest * call.total <= WORK_BYTES)
        return (call.operation != BCAST and not has_own_counts(call.operation)
                and call.largest <= LONGEST_BUNDLED and call.total <= WORK_BYTES)

    cdef void begin_bundle(self) noexcept nogil:
        cdef const Call* call = self.call
        cdef int index
        self.method, self.hears_all = BUNDLE, call.operation != GATHER and call.operation != SCATTER
        self.rounds = 3 if call.operation == ALLTOALL else (
            self.topology.levels + (4 if self.hears_all else 2))
        for index in range(call.size):
            self.places[index + 1] = self.places[index] + block_bytes(call, self.members[index])

    cdef void begin_spread(self) noexcept nogil:
        cdef const Call* call = self.call
        self.method, self.hears_all = SPREAD, call.operation == ALLGATHER
        self.rails = self.topology.rails if call.operation == BCAST else 1
        self.piece = piece_for(call.largest, self.rails)
        if call.size <= 2:  # nothing is passed on
            self.piece = max(call.largest, <u64>1)
        self.pieces = how_many(call.largest, self.piece)
        self.waves = how_many(self.pieces, self.rails)
        # A tree's root sends each piece once for each level, which a long pipeline cannot hide.
        self.is_chain = call.operation == BCAST and self.waves >= <u64>self.topology.machines
        self.depth = self.topology.machines - 1 if self.is_chain else self.topology.levels
        self.stages = self.depth + 2
        self.rounds = self.waves + self.stages - 1

    cdef void begin_combine(self) noexcept nogil:
        cdef const Call* call = self.call
        cdef int levels = self.topology.levels
        cdef bint to_all = call.operation == ALLREDUCE
        self.method, self.hears_all, self.rails = COMBINE, to_all, self.topology.rails
        self.width = element_bytes(call.reduction)
        self.partial_width = partial_bytes(call.reduction)
        self.exchanges = call.operation != REDUCE and (
            call.total <= LONGEST_EXCHANGED or (to_all and self.topology.machines == 2))
        self.depth = self.topology.pairs > 0 if self.exchanges else levels if to_all else 0
        self.stages = levels + self.depth + 2
        # There is a slot for each wave under way, for each level, and for each rank of a machine.
        self.piece = min(
            piece_for(call.total, self.rails),
            WORK_BYTES // (self.stages + levels + self.topology.widest) // CACHE_LINE
            * self.width // self.partial_width * CACHE_LINE)
        self.slot = how_many(min(self.piece, call.total), CACHE_LINE) * CACHE_LINE * (
            self.partial_width // self.width)
        self.pieces = how_many(call.total, self.piece)
        # Reduce_scatter takes its pieces from all over the input, so that owners take turns.
        self.stride = self.pieces
        if call.operation == REDUCE_SCATTER:
            self.stride = how_many(self.pieces, self.topology.machines)
            self.kept_bytes = result_bytes(call, call.rank) if call.in_place else 0
        self.waves = how_many(how_many(self.pieces, self.stride) * self.stride, self.rails)
        self.rounds = self.waves + self.stages

    cdef void plan_round(self, u64 round) noexcept nogil:
        """Later stages come first, since they free the slots that earlier ones fill."""
        cdef int stage
        self.moves.clear()
        if self.method == BUNDLE:
            bundle(self, round)
            return
        if self.method == PAIRWISE:
            exchange_pairwise(self)
            return
        for stage in range(min(<u64>self.stages - 1, round), -1, -1):
            if round - stage >= self.waves:
                break
            if self.method == SPREAD:
                spread(self, round - stage, stage)
            else:
                combine(self, round - stage, stage)
        # Not while its piece crosses the network, which may need this CPU to move.
        if self.method == SPREAD and round >= self.stages - 1:
            place_own_block(self, round + 1 - self.stages)
        elif self.method == COMBINE and round == self.rounds - 1:
            return_kept(self)
