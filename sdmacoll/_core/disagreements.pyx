"""Finds, from the board, what two ranks disagree about."""

from itertools import permutations

from .board cimport Header, header_of, terms_after
from .buffers cimport FORTRAN_ORDER
from .planner cimport block_bytes, has_own_counts

from .._base.errors import MismatchError
from . import explain as words


cdef object disagreement(Board board, list processes, const Call* call, const Plan* opening,
                         int peer):
    """The error for a call whose opening did not accept that peer's header."""
    cdef Header* header = header_of(board, peer)
    ours, theirs = board.first_difference(peer)
    if header.digest != board.digest:
        counts = [block_bytes(call, other) for other in range(call.size)]
        return MismatchError(words.mismatch(processes, call.rank, ours, peer, theirs, counts))
    if has_own_counts(call.operation):
        return count_error(
            board, processes, sorted([opening.steps[index].peer for index in range(opening.count)]))
    if header.layout & FORTRAN_ORDER:
        return MismatchError(words.layout_mismatch(processes, ours, peer, call.rank))
    return MismatchError(words.layout_mismatch(processes, ours, call.rank, peer))


cdef object count_error(Board board, list processes, list ranks):
    call = board.fingerprint_of(board.rank, board.sequence)
    sent = expected = 0
    for sender, receiver in permutations(ranks, 2):
        sent = terms_after(header_of(board, sender))[<int>receiver].sent_bytes
        expected = terms_after(header_of(board, receiver))[<int>sender].received_bytes
        if sent != expected:
            break
    return MismatchError(words.count_mismatch(processes, call, sender, sent, receiver, expected))
