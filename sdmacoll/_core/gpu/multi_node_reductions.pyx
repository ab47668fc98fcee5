"""The rounds of a reduction on the GPUs of several machines, in the documented order.

Each chunk is cut into a share for each rail, and each share into a piece for each machine. A rail's
rank reduces its machine's operands of that share into partials. The rail's ranks trade those, so
that each has all machines' for one piece, which it reduces up the tree and hands out.
"""

cimport cython

from ..._base.reduction cimport element_bytes, partial_bytes
from ..._gpu.copies cimport plain_copy
from ..._gpu.native cimport GpuReduce
from ..call.operation cimport ALLREDUCE, Call
from ..schedule.topology cimport edge_of, member, population
from .ranges cimport Range, aligned_down, piece_of, result_of
from .rounds cimport PIECE_ALIGNMENT


cdef enum:
    GRAIN = 16  # elements; pieces are multiples of it, so that the kernel's loads are aligned
    WIDEST_VALUE = 16


cdef u64 least_staging(const Topology* topology) noexcept:
    return (topology.widest + 2) * topology.machines * GRAIN * WIDEST_VALUE + 2 * PIECE_ALIGNMENT


cdef void write_multi_node_reductions(Rounds rounds) noexcept:
    cdef MultiNodeReductions planner = MultiNodeReductions(rounds)
    cdef Range whole = Range(0, rounds.call.total)
    cdef u64 done = 0, chunk = planner.longest * planner.topology.machines * planner.topology.rails
    while done == 0 or done < whole.nbytes:
        planner.begin(piece_of(whole, done, chunk))
        planner.reduce_machine()
        planner.reduce_tree()
        planner.hand_out()
        if rounds.call.operation == ALLREDUCE:
            planner.allgather_shares()
        done += chunk


cdef inline Range common(Range one, Range other) noexcept:
    cdef u64 start = max(one.offset, other.offset)
    cdef u64 end = min(one.offset + one.nbytes, other.offset + other.nbytes)
    return Range(start, max(start, end) - start)


@cython.final
cdef class MultiNodeReductions:
    """The staging holds what a round brings, then the share's partials, then the piece's result."""

    cdef Rounds rounds
    cdef const Call* call
    cdef const Topology* topology
    cdef int machine, local_rank
    cdef u64 width, partial_width
    cdef u64 partials, result
    cdef u64 longest, length  # bytes of input in a piece: at most, and in this chunk
    cdef Range chunk

    def __cinit__(self, Rounds rounds):
        self.rounds, self.call, self.topology = rounds, rounds.call, rounds.topology
        self.machine = self.topology.machine_of[self.call.rank]
        self.local_rank = self.topology.local_rank_of[self.call.rank]
        self.width = element_bytes(self.call.reduction)
        self.partial_width = partial_bytes(self.call.reduction)
        cdef u64 machines = self.topology.machines
        cdef u64 arriving = machines * max(self.topology.widest * self.width, self.partial_width)
        cdef u64 elements = (rounds.staging_bytes - 2 * PIECE_ALIGNMENT) // (
            arriving + machines * self.partial_width + self.width) // GRAIN * GRAIN
        self.longest = elements * self.width
        self.partials = aligned_down(rounds.staging + elements * arriving) + PIECE_ALIGNMENT
        self.result = self.partials + elements * machines * self.partial_width

    cdef void begin(self, Range chunk) noexcept:
        cdef u64 grain = GRAIN * self.width, pieces = self.topology.rails * self.topology.machines
        self.chunk = chunk
        self.length = (chunk.nbytes + pieces * grain - 1) // (pieces * grain) * grain

    cdef Range share(self, int local_rank) noexcept:
        """It is empty for a local rank beyond the rails."""
        cdef u64 nbytes = self.length * self.topology.machines
        return piece_of(self.chunk, local_rank * nbytes, nbytes)

    cdef Range piece(self, int machine, int local_rank) noexcept:
        return piece_of(self.share(local_rank), machine * self.length, self.length)

    cdef u64 widened(self, u64 nbytes) noexcept:
        return nbytes // self.width * self.partial_width

    cdef void reduce_machine(self) noexcept:
        cdef Rounds rounds = self.rounds
        cdef Range own = self.share(self.local_rank), part
        cdef u64 slot = self.length * self.topology.machines
        cdef int local_rank, peer, local_ranks = population(self.topology, self.machine)
        for local_rank in range(local_ranks):
            if local_rank != self.local_rank:
                peer, part = member(self.topology, self.machine, local_rank), self.share(local_rank)
                rounds.put(peer, rounds.send + part.offset, part.nbytes)
                rounds.stage(peer, local_rank * slot, own.nbytes)
        rounds.exchange()
        rounds.local_reduce(GpuReduce(
            sources=rounds.staging, stride=slot, own=rounds.send + own.offset, target=self.partials,
            elements=own.nbytes // self.width, own_index=self.local_rank, source_count=local_ranks,
            ranks=self.call.size, blocks=0, reduction=self.call.reduction, from_partials=False,
            to_partials=True))

    cdef u64 partials_of(self, int machine) noexcept:
        """Where a machine's partials of our piece are."""
        return machine * self.widened(self.length) + (
            self.partials if machine == self.machine else self.rounds.staging)

    cdef void reduce_tree(self) noexcept:
        cdef Rounds rounds = self.rounds
        cdef u64 own = self.piece(self.machine,
                                  self.local_rank).nbytes, slot = self.widened(self.length)
        cdef int machine, peer, level
        cdef bint is_last
        for machine in range(
                self.topology.machines if self.local_rank < self.topology.rails else 0):
            if machine != self.machine:
                peer = member(self.topology, machine, self.local_rank)
                rounds.put(peer, self.partials + machine * slot,
                           self.widened(self.piece(machine, self.local_rank).nbytes))
                rounds.stage(peer, machine * slot, self.widened(own))
        rounds.exchange()
        for level in range(self.topology.levels):
            is_last = level == self.topology.levels - 1
            for machine in range(self.topology.machines):
                edge = edge_of(self.topology, machine, level, 0, False)
                if edge.partner > machine:  # with machine 0 at the root, parents are on the left
                    rounds.local_reduce(GpuReduce(
                        sources=self.partials_of(machine), stride=0,
                        own=self.partials_of(edge.partner),
                        target=self.result if is_last else self.partials_of(machine),
                        elements=own // self.width, own_index=1, source_count=2,
                        ranks=self.call.size, blocks=0, reduction=self.call.reduction,
                        from_partials=True, to_partials=not is_last))

    cdef void hand_out(self) noexcept:
        """To the ranks whose result it is. An Allreduce keeps to the rail."""
        cdef Rounds rounds = self.rounds
        cdef Range own = self.piece(self.machine, self.local_rank), part
        cdef Range wanted = result_of(self.call, self.call.rank)
        cdef int peer, local_rank
        for peer in range(self.call.size):
            local_rank = self.topology.local_rank_of[peer]
            if peer != self.call.rank and (
                    self.call.operation != ALLREDUCE or local_rank == self.local_rank):
                part = common(own, result_of(self.call, peer))
                rounds.put(peer, self.result + (part.offset - own.offset), part.nbytes)
                part = common(self.piece(self.topology.machine_of[peer], local_rank), wanted)
                rounds.receive(peer, part.offset - wanted.offset, part.nbytes)
        rounds.exchange()
        part = common(own, wanted)
        rounds.copy(plain_copy(rounds.recv + (part.offset - wanted.offset),
                               self.result + (part.offset - own.offset), part.nbytes))

    cdef void allgather_shares(self) noexcept:
        cdef Rounds rounds = self.rounds
        cdef Range own = self.share(self.local_rank), part
        cdef int local_rank, peer
        for local_rank in range(population(self.topology, self.machine)):
            if local_rank != self.local_rank:
                peer, part = member(self.topology, self.machine, local_rank), self.share(local_rank)
                rounds.put(peer, rounds.recv + own.offset, own.nbytes)
                rounds.receive(peer, part.offset, part.nbytes)
        rounds.exchange()
