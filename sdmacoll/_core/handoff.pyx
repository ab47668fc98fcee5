"""Puts a call in the terms that MPI and the fallback take."""

cimport numpy as cnp
from libcpp.vector cimport vector

from .._base.reduction cimport element_bytes, partial_bytes
from .arguments cimport is_in_place
from .board cimport Fingerprint, digest_after, fingerprint_of
from .buffers cimport C_ORDER, FORTRAN_ORDER, READ, UPDATE, Access, Buffer
from .personal_plans cimport write_terms
from .planner cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, BCAST, GATHER, REDUCE, REDUCE_SCATTER, SCATTER,
    Call, Terms, has_own_counts, is_reduction, result_bytes)

from .fallback.agreement import Entry

cnp.import_array()


cdef object entry_of(Arguments arguments, u64 sequence, bint blocks):
    cdef const Call* call = &arguments.call
    cdef Fingerprint fingerprint = fingerprint_of(call, sequence)
    cdef u64 layout = arguments.recv.layout if call.operation == BCAST else 0, balance = 0
    cdef vector[Terms] table
    sends = expects = []
    if has_own_counts(call.operation):
        table.resize(call.size)
        balance = write_terms(call, 0, table.data())
        sends, expects = arguments.send_counts, arguments.counts
    elif call.operation == ALLGATHERV:
        expects = arguments.counts
    return Entry(fingerprint, blocks, digest_after(0, call, &fingerprint), balance, layout,
                 layout ^ (C_ORDER | FORTRAN_ORDER), layout & FORTRAN_ORDER != 0, sends, expects)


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


cdef object within_reach(message, Buffer buffer, Access access, bint blocks):
    """The user's message, with a copy in place of a strided view or of GPU memory."""
    cdef bint has_parts = isinstance(message, (list, tuple)) and len(message) > 1
    if is_in_place(message):
        return message
    memory = message[0] if has_parts else message
    buffer.take_memory(memory, access)
    if not (buffer.on_gpu or buffer.copies or (
            cnp.PyArray_Check(memory) and buffer.owner is not memory)):
        return message
    if not blocks:  # mpi4py's request would not keep the copy, nor tell when to copy it back
        raise ValueError(
            f"{buffer.role} is a strided view or in GPU memory, which a nonblocking reduction "
            "takes only with an op and type that sdmacoll has; use the blocking call")
    dtype = buffer.owner.dtype
    buffer.move_to_host(access)
    memory = buffer.as_bytes().view(dtype)
    return [memory, *message[1:]] if has_parts else memory


cdef tuple messages_for_mpi(Arguments arguments, Operation operation, sendbuf, recvbuf, int root,
                            op, counts, bint blocks):
    """The name and arguments of mpi4py's own method for a reduction."""
    sendbuf = within_reach(sendbuf, arguments.send, READ, blocks)
    if operation != REDUCE or root == arguments.call.rank:
        recvbuf = within_reach(recvbuf, arguments.recv, UPDATE, blocks)
    if operation == REDUCE:
        return "Reduce", (sendbuf, recvbuf, op, root)
    if operation == ALLREDUCE:
        return "Allreduce", (sendbuf, recvbuf, op)
    if counts is None:
        return "Reduce_scatter_block", (sendbuf, recvbuf, op)
    return "Reduce_scatter", (sendbuf, recvbuf, counts, op)
