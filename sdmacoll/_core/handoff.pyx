"""Puts a call in the terms that MPI and the fallback take."""

cimport numpy as cnp
from libcpp.vector cimport vector

from .._base.reduction cimport (
    element_bytes, kAvg, kBfloat16, kBool, kFloat16, kLand, kLor, kLxor, partial_bytes)
from .board cimport Fingerprint, digest_after, fingerprint_of
from .buffers cimport READ, UPDATE, Access, Buffer
from .disagreements cimport signature_mismatch
from .layouts cimport is_fortran, reconcile, sign
from .messages cimport is_in_place
from .personal_plans cimport gathers, write_terms
from .planner cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, BCAST, GATHER, REDUCE, REDUCE_SCATTER,
    SCATTER, Call, Terms, allows_room, bytes_from, has_own_counts, is_reduction, received_bytes,
    result_bytes, sends_to, sent_bytes)
from .signatures cimport fixed

import numpy as np
from mpi4py import MPI

from .._base.errors import MismatchError
from .fallback.agreement import Entry
from .reductions import op_name, type_name

cnp.import_array()


cdef inline bint follows_usual(const Call* call) noexcept:
    return gathers(call) or call.operation == ALLTOALL or call.operation == ALLTOALLV


cdef object entry_of(Arguments arguments, u64 sequence, bint blocks):
    cdef const Call* call = &arguments.call
    cdef Fingerprint fingerprint = fingerprint_of(call, sequence)
    cdef u64 balance = 0, wanted = arguments.wanted
    cdef vector[Terms] table
    cdef int peer
    sends = expects = sources = targets = []
    if has_own_counts(call.operation) or call.operation == SCATTER:
        table.resize(call.size)
        balance = write_terms(call, 0, table.data())
        sends = [sent_bytes(call, peer) for peer in range(call.size)]
        expects = [received_bytes(call, peer) for peer in range(call.size)]
    elif call.operation == ALLGATHERV:
        expects = arguments.counts
    if not blocks:
        sources = [peer for peer in range(call.size) if peer != call.rank and (
            is_reduction(call.operation) or bytes_from(call, peer))]
        targets = [peer for peer in range(call.size) if sends_to(call, peer)]
        if is_reduction(call.operation):
            wanted = call.signature
        elif follows_usual(call) and not arguments.turned.empty():
            wanted = arguments.usual
    return Entry(fingerprint, blocks, digest_after(0, call, &fingerprint), balance,
                 allows_room(call), call.signature, wanted, sources, targets, sends, expects)


cdef int take_heard(Arguments arguments, heard, entry, list processes) except -1:
    """Fit a blocking call to what the ranks have said of their blocks."""
    cdef const Call* call = &arguments.call
    cdef u64 theirs, sent
    cdef int peer
    for peer in range(call.size if heard is not None or call.signature != arguments.wanted else 0):
        if peer == call.rank:
            continue
        theirs = call.signature if heard is None else heard.signatures[peer]
        if heard is not None and allows_room(call) and received_bytes(call, peer):
            sent = heard.sent[peer if gathers(call) else call.rank]
            arguments.shorten(peer, sent)
        if not arguments.accepts(peer, theirs):
            raise MismatchError(signature_mismatch(processes, entry.call, arguments, peer, theirs))
    return 0


cdef int assume_usual(Arguments arguments) except -1:
    """A nonblocking call hears nothing, so it takes peers' blocks to be like this rank's."""
    cdef int peer
    for peer in range(arguments.call.size if follows_usual(&arguments.call) else 0):
        if peer != arguments.call.rank and bytes_from(&arguments.call, peer):
            arguments.accepts(peer, arguments.usual)
    return 0


cdef bint mpi_can_reduce(const Call* call) noexcept:
    return call.reduction.op < kAvg and call.reduction.type not in (kFloat16, kBfloat16)


cdef object start_own_reduction(mpi, Arguments arguments):
    """MPI's, in its own order. It then writes the result itself, which needs no thread."""
    cdef const Call* call = &arguments.call
    op, dtype = getattr(MPI, op_name(call.reduction.op)), type_name(call.reduction.type)
    if call.reduction.type == kBool and call.reduction.op not in (kLand, kLor, kLxor):
        dtype = np.uint8
    send, recv = arguments.send.as_bytes().view(dtype), arguments.recv.as_bytes().view(dtype)
    if call.in_place and len(send):
        if call.operation == REDUCE_SCATTER and len(recv) < len(send):  # the two start together
            send = send.copy()
        else:
            send = MPI.IN_PLACE
    if call.operation == ALLREDUCE:
        return mpi.as_given("Allreduce", (send, recv, op), None, recv)
    if call.operation == REDUCE:
        return mpi.as_given("Reduce", (send, recv, op, call.root), None, recv)
    counts = [count // recv.itemsize for count in arguments.counts]
    return mpi.as_given("Reduce_scatter", (send, recv, counts, op), None, recv)


cdef object hand_to(mpi, Arguments arguments):
    """Make the call, on packed bytes in host memory. Returns its request, if `mpi` starts one."""
    cdef const Call* call = &arguments.call
    send, recv = arguments.send.as_bytes(), arguments.recv.as_bytes()
    if is_reduction(call.operation):
        reduction = call.reduction.op, call.reduction.type
        widening = partial_bytes(call.reduction) // element_bytes(call.reduction)
        if call.operation == ALLREDUCE:
            return mpi.allreduce(send, recv, reduction, widening)
        counts = [result_bytes(call, rank) for rank in range(call.size)]
        offsets = list(arguments.offsets) if call.operation == REDUCE_SCATTER else [0] * call.size
        return mpi.reduce(send, recv, counts, offsets, reduction, widening)
    if has_own_counts(call.operation):
        send_counts, counts = list(arguments.send_counts), list(arguments.counts)
        if call.in_place:
            send_counts[call.rank] = counts[call.rank] = 0
        return mpi.alltoallv(
            send, send_counts, arguments.send_offsets, recv, counts, arguments.offsets)
    if call.operation == ALLTOALL:
        return mpi.alltoall(send, recv)
    if call.operation == SCATTER:
        if len(recv) > call.largest:
            recv = recv[:call.largest]
        return mpi.scatter(send, None if call.in_place else recv, call.root)
    if call.in_place:
        send = None
    if call.operation == GATHER:
        return mpi.gather(send, recv, call.root)
    if call.operation == ALLGATHER:
        return mpi.allgather(send, recv)
    if call.operation == ALLGATHERV:
        return mpi.allgatherv(send, recv, arguments.counts, arguments.offsets)
    return mpi.bcast(recv, call.root) if call.operation == BCAST else mpi.barrier()


cdef object memory_of(message):
    return message[0] if isinstance(message, (list, tuple)) and len(message) > 1 else message


cdef object within_reach(message, Buffer buffer, Access access, bint blocks):
    """The user's message, with the buffer's private copy in place of its memory if there is one."""
    memory = memory_of(message)
    if buffer.owner is None or not (buffer.on_gpu or buffer.copies or (
            cnp.PyArray_Check(memory) and buffer.owner is not memory)):
        return message
    if not blocks:  # the call must go to mpi4py as it is
        raise ValueError(
            f"{buffer.role} is a strided view, in another order than the other buffer or in GPU "
            "memory, which a nonblocking reduction takes only with an op and type that sdmacoll "
            "has; use the blocking call")
    dtype = buffer.owner.dtype
    buffer.move_to_host(access)
    copy = buffer.as_bytes().view(dtype)
    return copy if memory is message else [copy, *message[1:]]


cdef tuple messages_for_mpi(Arguments arguments, Operation operation, sendbuf, recvbuf, int root,
                            op, counts, bint blocks):
    """The name and arguments of mpi4py's own method for a reduction."""
    cdef Buffer send = arguments.send, recv = arguments.recv
    send.blocks = arguments.call.size if operation == REDUCE_SCATTER else 1
    recv.blocks = 1
    if not is_in_place(sendbuf):
        send.take_memory(memory_of(sendbuf), READ)
    if (operation != REDUCE or root == arguments.call.rank) and not is_in_place(recvbuf):
        recv.take_memory(memory_of(recvbuf), UPDATE)
    if counts is None and (is_fortran(send) or is_fortran(recv)):
        sign(send, False)
        sign(recv, False)
        reconcile(send, READ, recv, UPDATE, False)
    cdef Buffer source = recv if is_in_place(sendbuf) else send
    sign(source, False)
    arguments.call.signature = 0 if operation == REDUCE_SCATTER else fixed(source.signature)
    sendbuf = within_reach(sendbuf, send, READ, blocks)
    recvbuf = within_reach(recvbuf, recv, UPDATE, blocks)
    if operation == REDUCE:
        return "Reduce", (sendbuf, recvbuf, op, root)
    if operation == ALLREDUCE:
        return "Allreduce", (sendbuf, recvbuf, op)
    if counts is None:
        return "Reduce_scatter_block", (sendbuf, recvbuf, op)
    return "Reduce_scatter", (sendbuf, recvbuf, counts, op)
