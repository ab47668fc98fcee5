"""Finds, from the board, what two ranks disagree about."""

from itertools import permutations

from ..call.operation cimport SCATTER, Call, allows_room, block_bytes
from ..collective.call_log cimport entry_of
from .control_block cimport Header, header_of, terms_after

from ..collective.fifo cimport signature_mismatch

from ..._base.errors import MismatchError
from ..call import explain as words


cdef object disagreement(Board board, list processes, Arguments arguments, const Plan* opening,
                         int peer):
    """The error for a call whose opening did not accept that peer's header."""
    cdef const Call* call = &arguments.call
    cdef Header* header = header_of(board, peer)
    ours, theirs = board.first_difference(peer) or (
        board.last_fingerprint_of(call.rank), entry_of(board, peer, board.sequence).fingerprint)
    if header.digest == board.digest and not arguments.accepts(peer, header.signature):
        return MismatchError(signature_mismatch(processes, ours, arguments, peer, header.signature))
    if header.digest != board.digest or call.operation == SCATTER:
        counts = [block_bytes(call, other) for other in range(call.size)]
        return MismatchError(words.mismatch(processes, call.rank, ours, peer, theirs, counts))
    ranks = sorted([opening.steps[index].peer for index in range(opening.count)])
    return count_error(board, processes, ranks, allows_room(call))


cdef object count_error(Board board, list processes, list ranks, bint has_room):
    call = board.last_fingerprint_of(board.rank)
    sent = expected = 0
    for sender, receiver in permutations(ranks, 2):
        sent = terms_after(header_of(board, sender))[<int>receiver].sent_bytes
        expected = terms_after(header_of(board, receiver))[<int>sender].received_bytes
        if sent > expected or (sent < expected and not has_room):
            break
    return MismatchError(words.count_mismatch(processes, call, sender, sent, receiver, expected))
