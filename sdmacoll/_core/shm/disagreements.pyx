"""Finds, from the control block, what two ranks disagree about."""

from itertools import permutations

from ..call.operation cimport SCATTER, Call, allows_room, block_bytes
from ..collective.call_log cimport entry_of
from .control_block cimport Header, extents_after, header_of

from ..collective.fifo cimport signature_mismatch

from ..._base.errors import MismatchError
from ..call import explain as words


cdef object disagreement(ControlBlock control, list processes, Arguments arguments,
                         const Plan* handshake, int peer):
    """The error for a call whose handshake did not accept that peer's header."""
    cdef const Call* call = &arguments.call
    cdef Header* header = header_of(control, peer)
    ours, theirs = control.first_difference(peer) or (
        control.last_fingerprint_of(call.rank),
        entry_of(control, peer, control.sequence).fingerprint)
    if header.digest == control.digest and not arguments.accepts(peer, header.signature):
        return MismatchError(signature_mismatch(processes, ours, arguments, peer, header.signature))
    if header.digest != control.digest or call.operation == SCATTER:
        counts = [block_bytes(call, other) for other in range(call.size)]
        return MismatchError(words.mismatch(processes, call.rank, ours, peer, theirs, counts))
    ranks = sorted([handshake.steps[index].peer for index in range(handshake.count)])
    return count_error(control, processes, ranks, allows_room(call))


cdef object count_error(ControlBlock control, list processes, list ranks, bint has_room):
    call = control.last_fingerprint_of(control.rank)
    sent = expected = 0
    for sender, receiver in permutations(ranks, 2):
        sent = extents_after(header_of(control, sender))[<int>receiver].sent_bytes
        expected = extents_after(header_of(control, receiver))[<int>sender].received_bytes
        if sent > expected or (sent < expected and not has_room):
            break
    return MismatchError(words.count_mismatch(processes, call, sender, sent, receiver, expected))
