"""The rounds of each collective on GPUs.

They depend only on what both ends of a range know. So whether to receive directly or through the
staging is each rank's own choice.
"""

from libcpp.vector cimport vector

from ..._base.native cimport u64
from ..._base.reduction cimport element_bytes
from ..._gpu.copies cimport plain_copy
from ..._gpu.native cimport GpuReduce
from ..call.operation cimport (
    REDUCE_SCATTER, block_bytes, is_personalized, is_reduction, result_bytes)
from ..schedule.topology cimport member, population
from .multi_node_reductions cimport write_multi_node_reductions
from .ranges cimport Range, aligned_down, incoming, outgoing, piece_of, result_of
from .rounds cimport PIECE_ALIGNMENT


cdef enum:
    # Up to this size, a second exchange is taken to cost more than the traffic that it saves.
    WHOLE_REDUCE_BYTES = 64 << 10
    UNRELAYED_BYTES = 4 << 10  # likewise, of a block that crosses the network


cdef inline bint splits_the_reduction(const Call* call) noexcept:
    return call.operation != REDUCE_SCATTER and call.size > 2 and call.total > WHOLE_REDUCE_BYTES


cdef bint fills_buffer_by_puts(const Call* call, const Topology* topology) noexcept:
    return not is_reduction(call.operation) or topology.machines > 1 or splits_the_reduction(call)


cdef void write_call(Rounds rounds) noexcept:
    if not is_reduction(rounds.call.operation):
        write_moves(rounds)
    elif rounds.topology.machines > 1:
        write_multi_node_reductions(rounds)
    elif splits_the_reduction(rounds.call):
        write_split_reductions(rounds)
    else:
        write_own_reductions(rounds)


cdef int carrier(Rounds rounds, int sender, int turn, int receiver) noexcept:
    """Who puts a block to `receiver`, or the receiver itself if the sender does. Each machine's
    ranks take turns to be the one that gets an off-node block, and passes it on."""
    cdef const Topology* topology = rounds.topology
    cdef int machine = topology.machine_of[receiver]
    if not is_hierarchical(rounds) or topology.machine_of[sender] == machine:
        return receiver
    return member(topology, machine, turn % population(topology, machine))


cdef inline bint is_hierarchical(Rounds rounds) noexcept:
    return (rounds.topology.machines > 1 and not is_personalized(rounds.call.operation)
            and rounds.call.largest > UNRELAYED_BYTES)


cdef void pass_on(Rounds rounds, const vector[int]& senders, u64 done, u64 piece) noexcept:
    """Within each machine. In a round, each rank passes on a piece of at most one block."""
    cdef const Topology* topology = rounds.topology
    cdef int rank = rounds.call.rank, machine = topology.machine_of[rank]
    cdef int local_ranks = population(topology,
                                      machine), count = senders.size(), lap, turn, local_rank, peer
    cdef Range part
    for lap in range((count - 1) // topology.rails + 1):
        for turn in range(lap * local_ranks, min((lap + 1) * local_ranks, count)):
            if topology.machine_of[senders[turn]] == machine:
                continue
            part = piece_of(incoming(rounds.call, senders[turn]), done, piece)
            peer = carrier(rounds, senders[turn], turn, rank)
            if peer != rank:
                rounds.receive(peer, part.offset, part.nbytes)
                continue
            for local_rank in range(local_ranks):
                if local_rank != topology.local_rank_of[rank]:
                    rounds.put(member(topology, machine, local_rank), rounds.recv + part.offset,
                               part.nbytes)
        rounds.exchange()


cdef void write_moves(Rounds rounds) noexcept:
    """Each round moves a piece of every block."""
    cdef const Call* call = rounds.call
    cdef vector[int] senders, turns
    cdef u64 done = 0
    cdef Range part
    cdef int peer
    for peer in range(call.size):  # of a personalized call, no rank knows how many its peers have
        turns.push_back(senders.size())
        if is_personalized(call.operation) or block_bytes(call, peer):
            senders.push_back(peer)
    cdef u64 piece = aligned_down(rounds.staging_bytes // max(senders.size(), <size_t>1))
    while done == 0 or done < call.largest:
        for peer in range(call.size):
            if peer == call.rank and (call.in_place or not rounds.recv_place):
                continue
            if carrier(rounds, call.rank, turns[call.rank], peer) == peer:
                part = piece_of(outgoing(call, peer), done, piece)
                rounds.put(peer, rounds.send + part.offset, part.nbytes)
            if carrier(rounds, peer, turns[peer], call.rank) == call.rank:
                part = piece_of(incoming(call, peer), done, piece)
                rounds.receive(peer, part.offset, part.nbytes)
        rounds.exchange()
        if is_hierarchical(rounds):
            pass_on(rounds, senders, done, piece)
        done += piece
    if not (rounds.recv_place or call.in_place):
        part = outgoing(call, call.rank)
        rounds.copy(plain_copy(rounds.recv + incoming(call, call.rank).offset,
                               rounds.send + part.offset, part.nbytes))


cdef void reduce_staged(Rounds rounds, u64 slot, u64 own, u64 target, u64 nbytes) noexcept:
    """Peers' operands are in the staging, in slots by rank."""
    cdef const Call* call = rounds.call
    rounds.local_reduce(GpuReduce(
        sources=rounds.staging, stride=slot, own=own, target=target,
        elements=nbytes // element_bytes(call.reduction), own_index=call.rank,
        source_count=call.size, ranks=call.size, blocks=0, reduction=call.reduction,
        from_partials=False, to_partials=False))


cdef void write_own_reductions(Rounds rounds) noexcept:
    """Each rank gets the operands of its own result, and reduces them."""
    cdef const Call* call = rounds.call
    cdef u64 slot = aligned_down(rounds.staging_bytes // call.size), done = 0, source
    cdef Range own, part
    cdef int peer
    while done == 0 or done < call.largest:
        own = piece_of(result_of(call, call.rank), done, slot)
        for peer in range(call.size):
            if peer != call.rank:
                part = piece_of(result_of(call, peer), done, slot)
                rounds.put(peer, rounds.send + part.offset, part.nbytes)
                rounds.stage(peer, peer * slot, own.nbytes)
        rounds.exchange()
        # In place, a result goes over input that has been sent by now, or over this very piece.
        source = rounds.send + own.offset
        if call.in_place and done < own.offset < done + own.nbytes:
            rounds.copy(plain_copy(rounds.staging + call.rank * slot, source, own.nbytes))
            source = rounds.staging + call.rank * slot
        reduce_staged(rounds, slot, source, rounds.recv + done, own.nbytes)
        done += slot


cdef void write_split_reductions(Rounds rounds) noexcept:
    """Each rank reduces one share of each chunk, and then puts that to those who get the result."""
    cdef const Call* call = rounds.call
    cdef u64 slot = aligned_down(rounds.staging_bytes // call.size), done = 0, share, reduced
    cdef bint receives = result_bytes(call, call.rank) != 0
    cdef Range chunk, own, part
    cdef int peer
    while done < call.total:
        chunk = piece_of(Range(0, call.total), done, slot * call.size)
        share = aligned_down((chunk.nbytes - 1) // call.size) + PIECE_ALIGNMENT
        own = piece_of(chunk, call.rank * share, share)
        for peer in range(call.size):
            if peer != call.rank:
                part = piece_of(chunk, peer * share, share)
                rounds.put(peer, rounds.send + part.offset, part.nbytes)
                rounds.stage(peer, peer * slot, own.nbytes)
        rounds.exchange()
        reduced = rounds.recv + own.offset if receives else rounds.staging + call.rank * slot
        reduce_staged(rounds, slot, rounds.send + own.offset, reduced, own.nbytes)
        for peer in range(call.size):
            if peer != call.rank and result_bytes(call, peer):
                rounds.put(peer, reduced, own.nbytes)
            if peer != call.rank and receives:
                part = piece_of(chunk, peer * share, share)
                rounds.receive(peer, part.offset, part.nbytes)
        rounds.exchange()
        done += chunk.nbytes
