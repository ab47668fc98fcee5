"""Puts a call in the terms of MPI's own collectives."""

from functools import partial

cimport numpy as cnp

from ...._base.reduction cimport (
    element_bytes, kAvg, kBfloat16, kBool, kFloat16, kLand, kLor, kLxor, kMinLoc, partial_bytes)
from ...call.buffer_specs cimport is_in_place
from ...call.buffers cimport READ, UPDATE, Access, Buffer
from ...call.layouts cimport is_fortran, reconcile, sign
from ...call.operation cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, BCAST, GATHER, REDUCE, REDUCE_SCATTER,
    SCATTER, Call, bytes_from, has_own_counts, is_reduction, result_bytes)
from ...call.signatures cimport fixed
from ...shm.personalized_plans cimport gathers

import numpy as np
from mpi4py import MPI

from ...._transport.shm.reduce import reduce_arrays
from ...call.reductions import op_name, pair_datatype, type_name

cnp.import_array()


cdef int assume_usual(Arguments arguments) except -1:
    """A nonblocking call hears nothing, so it takes peers' blocks to be like this rank's."""
    cdef int peer
    cdef bint hears_all = gathers(&arguments.call) or arguments.call.operation in (
        ALLTOALL, ALLTOALLV)
    for peer in range(arguments.call.size * hears_all):
        if peer != arguments.call.rank and bytes_from(&arguments.call, peer):
            arguments.accepts(peer, arguments.usual)
    return 0


cdef object start_reduction(mpi, Arguments arguments):
    """MPI's, in its own order. For AVG and 16-bit floats, it sums a copy of partial values."""
    cdef const Call* call = &arguments.call
    reduction = call.reduction.op, call.reduction.type
    op = MPI.SUM if call.reduction.op == kAvg else getattr(MPI, op_name(call.reduction.op))
    send, recv = arguments.send.as_bytes(), arguments.recv.as_bytes()
    if call.reduction.op >= kMinLoc:
        datatype = pair_datatype(call.reduction.type)
    elif call.reduction.type in (kFloat16, kBfloat16):
        datatype = MPI.FLOAT
    elif call.reduction.type == kBool and call.reduction.op not in (kLand, kLor, kLxor):
        datatype = MPI.UINT8_T
    else:
        datatype = MPI.Datatype.fromcode(np.dtype(type_name(call.reduction.type)).char)
    source = [send, datatype]
    if call.reduction.op == kAvg or call.reduction.type in (kFloat16, kBfloat16):
        widening = partial_bytes(call.reduction) // element_bytes(call.reduction)
        source[0], result = np.empty(len(send) * widening, np.uint8), recv
        reduce_arrays(reduction, [send], source[:1], to_partials=True)
        partials = np.empty(result_bytes(call, call.rank) * widening, np.uint8)
        mpi.copies.insert(0, partial(
            reduce_arrays, reduction, [partials], [result[:len(partials) // widening]],
            ranks=call.size, from_partials=True))
        recv = partials
    elif call.in_place and len(send):
        if call.operation == REDUCE_SCATTER and len(recv) < len(send):  # the two start together
            source[0] = send.copy()
        else:
            source = MPI.IN_PLACE
    if call.operation == ALLREDUCE:
        rest = (op,)
    elif call.operation == REDUCE:
        rest = op, call.root
    else:
        rest = [count // element_bytes(call.reduction) for count in arguments.counts], op
    name = {ALLREDUCE: "Allreduce", REDUCE: "Reduce"}.get(call.operation, "Reduce_scatter")
    return mpi.start(name, (source, [recv, datatype], *rest))


cdef object hand_to(mpi, Arguments arguments):
    """Start the call, on packed bytes in host memory, and return its request."""
    cdef const Call* call = &arguments.call
    if is_reduction(call.operation):
        return start_reduction(mpi, arguments)
    send, recv = arguments.send.as_bytes(), arguments.recv.as_bytes()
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
    return mpi.bcast(recv, call.root) if call.operation == BCAST else mpi.start("Barrier", ())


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
