"""Turns a call into rounds of messages between ranks, across machines or between GPUs.

A rank makes a round's moves in order, and then waits for its messages. A message is sent and
received in the same round, and two ranks list theirs with each other in the same order. Rounds are
planned one at a time, so that none of this grows with the size of the call.
"""

cimport cython

from ..call.operation cimport ALLTOALL, ALLTOALLV, BCAST, GATHER, is_personalized, is_reduction
from .aggregation cimport is_worth_aggregating
from .binomial_tree cimport begin_binomial_tree, gather, scatter
from .direct_reduction cimport begin_direct_reduction, is_worth_one_shot, reduce_directly
from .node_aware_alltoall cimport is_worth_transposing, transpose
from .pairwise_exchange cimport exchange_pairwise
from .pipeline cimport host_limits
from .pipelined_broadcast cimport begin_pipelined_broadcast, broadcast_step, place_own_block
from .recursive_doubling cimport allgather, begin_recursive_doubling
from .tree_reduction cimport begin_tree_reduction, reduce_step, return_kept

SMALLEST_GROUP = 8  # a second hop costs about as much as this many messages


def group_size_for(int widest):
    """Near the square root of a machine's ranks, so that a leader has the fewest messages."""
    size = SMALLEST_GROUP * (2 if widest >= 2 * SMALLEST_GROUP**2 else 1)
    return size if widest >= 2 * size else 0


@cython.final
cdef class Schedule:
    def __init__(self, machine_of):
        """`machine_of` numbers each rank's machine, in the order of their lowest ranks."""
        cdef int count = max(machine_of) + 1, nodes = 1 << (<object>count).bit_length() - 1
        groups = [[] for _ in range(count)]
        for rank, machine in enumerate(machine_of):
            self.local_rank_of.push_back(len(groups[machine]))
            groups[machine].append(rank)
        self.starts.push_back(0)
        for group in groups:
            for rank in group:
                self.members.push_back(rank)
            self.starts.push_back(self.members.size())
        self.machine_of = machine_of
        self.limits = host_limits(group_size_for(max(map(len, groups))))
        self.places.resize(len(machine_of) + 1)
        self.topology = Topology(
            size=len(machine_of), machines=count, rails=min(map(len, groups)),
            widest=max(map(len, groups)), pairs=count - nodes,
            levels=(<object>count - 1).bit_length(), machine_of=self.machine_of.data(),
            local_rank_of=self.local_rank_of.data(), members=self.members.data(),
            starts=self.starts.data())

    cdef void begin(self, const Call* call) noexcept nogil:
        """Every choice here follows from what all ranks must agree on."""
        self.call, self.kept_bytes, self.group_size = call, 0, self.limits.group_size
        self.machine, self.local_rank = self.machine_of[call.rank], self.local_rank_of[call.rank]
        if is_reduction(call.operation) and is_worth_one_shot(self):
            self.algorithm = DIRECT_REDUCTION
            begin_direct_reduction(self)
        elif is_reduction(call.operation):
            self.algorithm = TREE_REDUCTION
            begin_tree_reduction(self)
        elif call.operation == ALLTOALL and is_worth_transposing(self):
            self.algorithm, self.hears_all, self.rounds = NODE_AWARE_ALLTOALL, True, 3
        elif is_personalized(call.operation):
            if call.operation == ALLTOALL or not is_worth_aggregating(self):
                self.begin_pairwise(call)
            else:
                self.algorithm = BINOMIAL_TREE
                begin_binomial_tree(self)
        elif call.operation != BCAST and is_worth_aggregating(self):
            self.algorithm = RECURSIVE_DOUBLING
            begin_recursive_doubling(self)
        else:
            self.algorithm = PIPELINED_BROADCAST
            begin_pipelined_broadcast(self)

    cdef void begin_pairwise(self, const Call* call) noexcept nogil:
        self.call, self.algorithm, self.rounds = call, PAIRWISE_EXCHANGE, 1
        self.hears_all = call.operation == ALLTOALL or call.operation == ALLTOALLV

    cdef void plan_round(self, u64 round) noexcept nogil:
        self.moves.clear()
        if self.algorithm == RECURSIVE_DOUBLING:
            allgather(self, round)
        elif self.algorithm == BINOMIAL_TREE and self.call.operation == GATHER:
            gather(self, round)
        elif self.algorithm == BINOMIAL_TREE:
            scatter(self, round)
        elif self.algorithm == NODE_AWARE_ALLTOALL:
            transpose(self, round)
        elif self.algorithm == DIRECT_REDUCTION:
            reduce_directly(self, round)
        elif self.algorithm == PAIRWISE_EXCHANGE:
            exchange_pairwise(self)
        else:
            self.plan_pipeline(round)

    cdef void plan_pipeline(self, u64 round) noexcept nogil:
        """Later stages come first, since they free the slots that earlier ones fill."""
        cdef int stage
        cdef bint reduces = self.algorithm == TREE_REDUCTION
        for stage in range(min(<u64>self.stages - 1, round), -1, -1):
            if round - stage >= self.steps:
                break
            if reduces:
                reduce_step(self, round - stage, stage)
            else:
                broadcast_step(self, round - stage, stage)
        # Not while its piece crosses the network, which may need this CPU to move.
        if not reduces and round >= self.stages - 1:
            place_own_block(self, round + 1 - self.stages)
        elif reduces and round == self.rounds - 1:
            return_kept(self)
