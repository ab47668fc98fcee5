"""A short Allgather, Alltoall or Allreduce of plain NumPy arrays, in one straight line.

It posts the header that the executor would, so peers cannot tell which of the two a rank is in. At
anything unusual it steps back, having changed no buffer. The executor then makes the call from the
start, which posts the same header again.
"""

cimport numpy as cnp
from cpython.sequence cimport PySequence_Fast_GET_ITEM, PySequence_Fast_GET_SIZE

from ..._base.lines cimport CACHE_LINE
from ..._base.native cimport back_off, claim_line, load_system, pause_cpu, u32, u64
from ..._base.reduction cimport LocalReduce, element_bytes
from ..._memory.arenas cimport Arenas
from ..._transport.shm.copy cimport copy_bytes
from ..._transport.shm.reduce cimport reduce
from ..call.buffers cimport READ, WRITE, Access, bytes_in, is_plain, overlap
from ..call.layouts cimport layout_of
from ..call.operation cimport ALLGATHER, ALLREDUCE, ALLTOALL, EAGER, ON_HOST, Call, label_of
from ..call.reductions cimport find_plain_reduction, is_datatype_of
from ..call.signatures cimport FIXED_FORTRAN, type_code
from ..runtime.team cimport add_user, leave
from ..shm.control_block cimport (
    ControlBlock, Header, header_of, inline_block, next_header, publish, slot_of)
from ..shm.executor cimport ShmExecutor
from ..shm.personalized_plans cimport equal_blocks_out, implied_extents, personalized_offer
from ..shm.planner cimport INLINE, make_offer
from ..shm.reduction_plans cimport reduction_offer
from ..shm.tree_plans cimport takes_tree

from mpi4py import MPI

cnp.import_array()


cdef extern from "<alloca.h>" nogil:
    void* alloca(size_t nbytes) noexcept


cdef extern from "<sched.h>" nogil:
    int sched_getcpu() noexcept


cdef enum:
    OVERSUBSCRIBED_SPINS = 64  # about the time of one switch
    MOST_YIELDS = 32

cdef object IN_PLACE = MPI.IN_PLACE
cdef u64 taken = 0


def shortcuts_taken():
    """By this process."""
    return taken


cdef struct Span:
    char* start
    u64 nbytes


cdef bint take_shortcut(Calls calls, Operation operation, sendbuf, recvbuf, op) noexcept:
    """Returns whether the call has been made."""
    cdef Span send, recv
    cdef Call call
    cdef bint is_untyped = is_list(sendbuf)
    if is_untyped:
        sendbuf = array_in(sendbuf)
    if is_list(recvbuf):
        recvbuf = array_in(recvbuf)
    if not (type(calls.executor) is ShmExecutor and find_span(recvbuf, WRITE, &recv)):
        return False
    call.operation, call.root, call.memory_type = operation, 0, ON_HOST
    call.rank, call.size = calls.arguments.call.rank, calls.arguments.call.size
    call.total, call.reduction = recv.nbytes, label_of(None if operation == ALLREDUCE else op)
    call.packed, call.in_place = True, sendbuf is IN_PLACE and operation == ALLREDUCE
    if call.in_place:
        send = recv
    elif not (find_span(sendbuf, READ, &send) and dtype_of(sendbuf) == dtype_of(recvbuf)
              and send.nbytes * (call.size if operation == ALLGATHER else 1) == recv.nbytes
              and not overlap(<u64>send.start, send.nbytes, <u64>recv.start, recv.nbytes)):
        return False
    call.largest = send.nbytes
    if not find_signature(&call, <cnp.ndarray>(recvbuf if call.in_place else sendbuf),
                          <cnp.ndarray>recvbuf):
        return False
    if is_untyped:
        call.signature = <u32>call.signature
    if operation == ALLTOALL:
        call.largest //= call.size
        if (call.largest * call.size != call.total
                or call.largest % cnp.PyArray_ITEMSIZE(<cnp.ndarray>sendbuf)):
            return False
    return run(calls, <ShmExecutor>calls.executor, &call, send, recv, op, recvbuf)


cdef inline bint is_list(message) noexcept:
    return type(message) is list or type(message) is tuple


cdef inline object array_in(message):
    """Of [array, datatype], where that is the array's own, or else the message."""
    if PySequence_Fast_GET_SIZE(message) != 2:
        return message
    array = <object>PySequence_Fast_GET_ITEM(message, 0)
    if cnp.PyArray_CheckExact(array) and is_datatype_of(
            <object>PySequence_Fast_GET_ITEM(message, 1), dtype_of(array)):
        return array
    return message


cdef inline bint find_signature(Call* call, cnp.ndarray send, cnp.ndarray recv) noexcept:
    """Returns False if the two might have to be brought into line."""
    cdef bint is_c_ordered = cnp.PyArray_IS_C_CONTIGUOUS(send)
    if cnp.PyArray_IS_C_CONTIGUOUS(recv) != is_c_ordered or not (
            is_c_ordered or call.operation == ALLREDUCE):
        return False
    call.signature = 0 if call.operation == ALLREDUCE else <u64>type_code(send) << 32
    if cnp.PyArray_NDIM(send) > 1:
        call.signature |= layout_of(
            send, call.size if call.operation == ALLTOALL else 1, False, NULL)
        call.signature |= 0 if is_c_ordered else FIXED_FORTRAN
    return True


cdef inline void* dtype_of(array) noexcept:
    return cnp.PyArray_DESCR(<cnp.ndarray>array)


cdef inline bint find_span(array, Access access, Span* span) noexcept:
    if not (cnp.PyArray_CheckExact(array) and is_plain(<cnp.ndarray>array, access)):
        return False
    span.start = <char*>cnp.PyArray_DATA(<cnp.ndarray>array)
    span.nbytes = bytes_in(<cnp.ndarray>array)
    return span.nbytes != 0


cdef inline bint run(Calls calls, ShmExecutor executor, Call* call, Span send, Span recv,
                     op, recvbuf) noexcept:
    global taken
    if (call.largest > executor.can.inline_bytes or calls.busy or calls.last is not None
            or calls.gpu is not None or calls.is_logged or executor.closing is not None
            or executor.team.refusal is not None or takes_tree(call, &executor.can)):
        return False
    cdef u32 offer = offer_for(executor, call, send, recv)
    if not offer & INLINE:
        return False
    if call.operation == ALLREDUCE and not find_plain_reduction(
            op, dtype_of(recvbuf), &call.reduction):
        return False

    cdef u64 digest = executor.control.digest
    cdef u64 outgoing = equal_blocks_out(call) if call.operation == ALLTOALL else send.nbytes
    cdef int cpu = 0 if executor.team.spins else sched_getcpu() + 1
    post_blocks(executor.control, call, offer, send.start, outgoing, cpu)
    claim_next_slot(executor.control, outgoing)
    calls.busy = True
    add_user(executor.team)
    cdef bint agreed = all_post_alike(executor.control, call, executor.team.spins, cpu)
    if agreed:
        if call.operation == ALLREDUCE:
            reduce_blocks(executor.control, call, send.start, recv.start)
        else:
            copy_blocks(executor.control, call, send.start, recv.start, outgoing)
        executor.unchecked, executor.team.finished = 0, executor.control.sequence
        calls.by_route[<int>EAGER] += 1
        calls.sequence += 1
        taken += 1
    else:
        executor.control.sequence -= 1
        executor.control.digest = digest
    calls.busy = False
    leave(executor.team)
    return agreed


cdef inline u32 offer_for(ShmExecutor executor, const Call* call, Span send,
                          Span recv) noexcept:
    cdef void* heap = executor.team.heaps[call.rank]
    cdef bint recv_mapped = call.largest >= executor.can.direct_bytes and (
        (<Arenas>heap).offset_of(<u64>recv.start, recv.nbytes))
    if call.operation == ALLGATHER:
        return make_offer(call, &executor.can, False, recv_mapped)
    if call.operation == ALLTOALL:
        return personalized_offer(call, &executor.can, equal_blocks_out(call), False, recv_mapped)
    return reduction_offer(
        call, &executor.can, recv_mapped and (<Arenas>heap).offset_of(<u64>send.start, send.nbytes),
        recv_mapped)


cdef inline void post_blocks(ControlBlock control, const Call* call, u32 offer, const char* send,
                             u64 outgoing, int cpu) noexcept:
    cdef Header* header = next_header(control, call)
    cdef char* blocks = inline_block(header, outgoing)
    cdef u64 before = call.rank * call.largest
    if call.operation == ALLTOALL:  # all but our own
        copy_bytes(blocks, send, before)
        copy_bytes(blocks + before, send + before + call.largest, outgoing - before)
    else:
        copy_bytes(blocks, send, outgoing)
    header.cpu = cpu
    publish(control, header, call, offer, 0)


cdef inline void claim_next_slot(ControlBlock control, u64 nbytes) noexcept:
    """The next call is likely to be as long."""
    cdef char* slot = slot_of(control, control.rank, control.sequence + 1)
    cdef u64 line
    for line in range(nbytes // CACHE_LINE):
        claim_line(slot + (line + 1) * CACHE_LINE)


cdef inline bint all_post_alike(ControlBlock control, const Call* call, int spins,
                                int cpu) noexcept:
    """It waits only briefly. `cpu` is 0 unless ranks outnumber CPUs."""
    cdef int peer, yields = 0, size = call.size
    cdef Header* header
    if cpu:
        spins, yields = OVERSUBSCRIBED_SPINS, MOST_YIELDS
    for peer in range(size):
        header = header_of(control, peer)
        while load_system(&header.sequence) < control.sequence:
            if spins and (not cpu or is_worth_a_spin(control, peer, size, cpu)):
                spins -= 1
                pause_cpu()
            elif yields:
                spins, yields = OVERSUBSCRIBED_SPINS, yields - 1
                with nogil:
                    back_off()
            else:
                return False
        if (header.digest != control.digest or header.signature != call.signature
                or not header.offer & INLINE):
            return False
    return True


cdef bint is_worth_a_spin(ControlBlock control, int peer, int size, int cpu) noexcept:
    """Whether only `peer` has yet to post, and it runs elsewhere. Yielding would then cost two
    switches for nothing."""
    cdef const Header* last = <Header*>slot_of(control, peer, control.sequence - 1)
    cdef int later
    for later in range(peer + 1, size):
        if load_system(&header_of(control, later).sequence) < control.sequence:
            return False
    return load_system(&last.sequence) == control.sequence - 1 and last.cpu not in (0, cpu)


cdef inline void copy_blocks(ControlBlock control, const Call* call, const char* send, char* recv,
                             u64 outgoing) noexcept:
    cdef bint is_personalized = call.operation == ALLTOALL
    cdef const char* block
    cdef int peer
    for peer in range(call.size):
        if peer == call.rank:
            block = send + is_personalized * peer * call.largest
        else:
            block = inline_block(header_of(control, peer), outgoing)
            block += implied_extents(call, peer, INLINE).sent_offset if is_personalized else 0
        copy_bytes(recv + peer * call.largest, block, call.largest)


cdef inline void reduce_blocks(ControlBlock control, const Call* call, const char* send,
                               char* recv) noexcept:
    cdef const char** sources = <const char**>alloca(call.size * sizeof(char*))
    cdef int peer
    for peer in range(call.size):
        sources[peer] = inline_block(header_of(control, peer), call.total)
    sources[call.rank] = send
    cdef LocalReduce work = LocalReduce(
        sources=sources, targets=&recv, elements=call.total // element_bytes(call.reduction),
        source_count=call.size, target_count=1, streamed=0, ranks=call.size,
        from_partials=False, to_partials=False)
    reduce(call.reduction, &work)
