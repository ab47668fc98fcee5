"""The collectives that only move objects. Each unpickles nothing until it has moved all."""

from functools import partial

from ...call.operation cimport ALLGATHER, ALLGATHERV, ALLTOALL, BCAST, GATHER, SCATTER
from .exchange cimport received_slot, sent_slot
from .slots cimport ARRAY, Head, receive_pieces

import numpy as np
from mpi4py import MPI


cdef enum:
    GATHERED_BYTES = 64 << 10  # first pieces up to here share one Allgatherv


cdef object bcast(Exchange exchange, obj, int root):
    cdef const Head* head = sent_slot(exchange, 0)
    cdef list pieces = exchange.put(obj, 0) if exchange.rank == root else None
    exchange.open(BCAST, root)
    if head.is_long:
        try:
            pieces = exchange.broadcast_pieces(head, pieces, root)
        except BaseException as error:
            exchange.give_up(error)
            raise
    return exchange.take(head, pieces, False)


cdef list take_all(Exchange exchange, dict pieces, bint copies_own=True):
    """`pieces` are those of the long ones, by rank, or None if there are none."""
    cdef int peer
    return [
        exchange.take(received_slot(exchange, peer), None if pieces is None else pieces.get(peer),
                      copies_own and peer == exchange.rank)
        for peer in range(exchange.size)]


cdef bint any_is_long(Exchange exchange) noexcept:
    cdef int peer
    for peer in range(exchange.size):
        if received_slot(exchange, peer).is_long:
            return True
    return False


cdef object gather(Exchange exchange, obj, int root):
    cdef list own = exchange.put(obj, 0)
    cdef dict pieces = None
    cdef int peer
    exchange.open(GATHER, root)
    try:
        if exchange.rank != root:
            exchange.send_pieces(own, root)
            return None
        if any_is_long(exchange):
            pieces = {
                peer: exchange.pieces_from(received_slot(exchange, peer), peer) if peer != root
                else own for peer in range(exchange.size)}
    except BaseException as error:
        exchange.give_up(error)
        raise
    return take_all(exchange, pieces)


cdef list put_each(Exchange exchange, objects):
    """One for each rank. If one fails, all ranks hear of that."""
    cdef int peer
    try:
        items = [None] * exchange.size if objects is None else list(objects)
        if len(items) != exchange.size:
            raise ValueError(f"expecting {exchange.size} items, got {len(items)}")
    except Exception as error:
        exchange.fail(error, "list an object for each rank")
    else:
        pieces = [exchange.put(items[peer], peer) for peer in range(exchange.size)]
    if exchange.failure is None:
        return pieces
    return [exchange.put(exchange.failure, peer) for peer in range(exchange.size)]


cdef object scatter(Exchange exchange, objects, int root):
    cdef list outgoing = put_each(exchange, objects) if exchange.rank == root else None, pieces
    cdef int peer
    exchange.open(SCATTER, root)
    try:
        if exchange.rank != root:
            pieces = exchange.pieces_from(received_slot(exchange, 0), root)
        else:
            pieces, outgoing[root] = outgoing[root], None
            for peer in range(exchange.size):
                exchange.send_pieces(outgoing[peer], peer)
    except BaseException as error:
        exchange.give_up(error)
        raise
    return exchange.take(received_slot(exchange, 0), pieces, exchange.rank == root)


cdef list allgather(Exchange exchange, obj):
    cdef list own = exchange.put(obj, 0)
    cdef dict pieces = None
    exchange.open(ALLGATHER, 0)
    if any_is_long(exchange):
        try:
            pieces = gather_pieces(exchange, own)
        except BaseException as error:
            exchange.give_up(error)
            raise
    return take_all(exchange, pieces, False)


def fill_from(list gathered, broadcast, piece):
    """The first piece has come already, if `gathered` has it."""
    if gathered:
        piece.reshape(-1).view(np.uint8)[:] = gathered.pop()
    else:
        broadcast(piece)


cdef dict gather_pieces(Exchange exchange, list own):
    cdef const Head* head
    cdef int peer, rank = exchange.rank
    counts, pieces, start = [0] * exchange.size, {}, 0
    for peer in range(exchange.size):
        head = received_slot(exchange, peer)
        if head.is_long and head.word <= GATHERED_BYTES:
            counts[peer] = head.word
    firsts = np.empty(sum(counts), np.uint8)
    if len(firsts):
        exchange.go_on(ALLGATHERV, [own[0] if counts[rank] else b"", MPI.BYTE], [firsts, counts], 0)
    for peer in range(exchange.size):
        head, first = received_slot(exchange, peer), firsts[start:start + counts[peer]]
        start += counts[peer]
        if head.is_long and peer == rank:
            pieces[peer] = [piece.copy() for piece in own[:counts[peer] != 0]] + (
                exchange.broadcast_pieces(head, own[counts[peer] != 0:], peer))
        elif counts[peer] and head.kind != ARRAY and not head.buffers:
            pieces[peer] = [first]
        elif head.is_long:
            pieces[peer] = receive_pieces(head, partial(
                fill_from, [first] if counts[peer] else [],
                partial(exchange.broadcast_piece, peer)))
    return pieces


cdef list alltoall(Exchange exchange, objects):
    """Long objects go in rounds, in each of which a rank has one partner."""
    cdef list outgoing = put_each(exchange, objects)
    cdef int rank = exchange.rank, round, peer
    cdef dict pieces = {rank: outgoing[rank]}
    exchange.open(ALLTOALL, 0)
    try:
        for round in range(exchange.size):
            peer = (round + exchange.size - rank) % exchange.size
            if rank < peer:
                exchange.send_pieces(outgoing[peer], peer)
            if rank != peer and received_slot(exchange, peer).is_long:
                pieces[peer] = exchange.pieces_from(received_slot(exchange, peer), peer)
            if rank > peer:
                exchange.send_pieces(outgoing[peer], peer)
    except BaseException as error:
        exchange.give_up(error)
        raise
    return take_all(exchange, pieces)
