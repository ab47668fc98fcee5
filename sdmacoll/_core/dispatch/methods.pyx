"""The collective methods."""

cimport numpy as cnp

from ..._base.native cimport u64
from ..call.buffer_specs cimport is_in_place
from ..call.buffers cimport READ, Buffer, new_buffer, take
from ..call.operation cimport (
    ALLGATHER, ALLGATHERV, ALLREDUCE, ALLTOALL, ALLTOALLV, BARRIER, BCAST, GATHER, GATHERV, REDUCE,
    REDUCE_SCATTER, SCATTER, SCATTERV, Operation)
from ..runtime.mpi_progress cimport drain_mpi_if_due
from .calls cimport Calls
from .objects cimport moves, reductions
from .objects.exchange cimport (
    OBJECT_ALLGATHER, OBJECT_ALLREDUCE, OBJECT_ALLTOALL, OBJECT_BCAST, OBJECT_EXSCAN, OBJECT_GATHER,
    OBJECT_REDUCE, OBJECT_SCAN, OBJECT_SCATTER, Exchange, Name, begin)
from .shortcut cimport take_shortcut

import numpy as np
from mpi4py.MPI import SUM

cnp.import_array()


cdef extern from *:
    """
    static inline PyObject* read_slot(PyObject* slot, PyObject* instance) {
        return Py_TYPE(slot)->tp_descr_get(slot, instance, NULL);
    }
    """
    object read_slot(object slot, object instance)


cdef object calls_slot = None  # the descriptor of Comm._calls, which is faster than a look-up


cdef Calls connect(comm, bint may_block):
    global calls_slot
    calls_slot = type(comm)._calls
    return comm._connected().calls if may_block else comm._calls_without_set_up()


cdef inline Calls calls_of(comm, bint may_block):
    calls = None if calls_slot is None else read_slot(calls_slot, comm)
    return <Calls>calls if type(calls) is Calls else connect(comm, may_block)


cdef inline int perform_soonest(comm, Operation operation, sendbuf, recvbuf, stream, op) except -1:
    cdef Calls calls = calls_of(comm, True)
    if stream is None and take_shortcut(calls, operation, sendbuf, recvbuf, op):
        drain_mpi_if_due()
        return 0
    return calls.perform(comm, operation, sendbuf, recvbuf, 0, stream, op)


cdef inline Exchange exchange_of(comm, Name name, op=None):
    return begin(comm, calls_of(comm, True), name, 0 if op is None else reductions.number_of(op))


cdef list shares_of(comm, sendbuf, recvbuf):
    """The counts of a Reduce_scatter that names none. As in mpi4py, an Allgather finds them."""
    if is_in_place(sendbuf):
        raise ValueError("Reduce_scatter in place needs recvcounts")
    cdef Calls calls = calls_of(comm, True)
    cdef Buffer recv = new_buffer("recvbuf", calls.arguments.recv.order)
    take(recv, recvbuf, READ, 1)
    counts = np.full(calls.arguments.call.size, recv.nbytes // max(recv.itemsize, <u64>1))
    calls.perform(comm, ALLGATHER, None, counts, 0, None)
    return counts.tolist()


cdef class Collectives:
    """The accelerated methods of sdmacoll.Comm.

    They are compiled, because a Python frame would double the time of a small call. The class has
    no fields, so it mixes with MPI.Intracomm, whose size depends on the MPI.
    """

    def Barrier(self, *, stream=None):
        """Wait until every rank has entered the barrier, or make a stream wait for theirs."""
        calls_of(self, True).perform(self, BARRIER, None, None, 0, stream)

    def barrier(self):
        """The same as Barrier; ranks may mix the two."""
        calls_of(self, True).perform(self, BARRIER, None, None, 0, None)

    def Bcast(self, buf, int root=0, *, stream=None):
        """Copy the root's buffer into the buffer of every other rank."""
        calls_of(self, True).perform(self, BCAST, None, buf, root, stream)

    def Allgather(self, sendbuf, recvbuf, *, stream=None):
        """Gather an equal block from every rank, in rank order, on every rank."""
        perform_soonest(self, ALLGATHER, sendbuf, recvbuf, stream, None)

    def Allgatherv(self, sendbuf, recvbuf, *, stream=None):
        """Gather blocks of different sizes on every rank."""
        calls_of(self, True).perform(self, ALLGATHERV, sendbuf, recvbuf, 0, stream)

    def Gather(self, sendbuf, recvbuf, int root=0, *, stream=None):
        """Gather an equal block from every rank, in rank order, on the root."""
        calls_of(self, True).perform(self, GATHER, sendbuf, recvbuf, root, stream)

    def Gatherv(self, sendbuf, recvbuf, int root=0, *, stream=None):
        """Gather blocks of different sizes on the root."""
        calls_of(self, True).perform(self, GATHERV, sendbuf, recvbuf, root, stream)

    def Scatter(self, sendbuf, recvbuf, int root=0, *, stream=None):
        """Give each rank its equal block of the root's buffer."""
        calls_of(self, True).perform(self, SCATTER, sendbuf, recvbuf, root, stream)

    def Scatterv(self, sendbuf, recvbuf, int root=0, *, stream=None):
        """Give each rank a block of the root's buffer; their sizes may differ."""
        calls_of(self, True).perform(self, SCATTERV, sendbuf, recvbuf, root, stream)

    def Alltoall(self, sendbuf, recvbuf, *, stream=None):
        """Send block j of rank i's buffer to block i of rank j's."""
        perform_soonest(self, ALLTOALL, sendbuf, recvbuf, stream, None)

    def Alltoallv(self, sendbuf, recvbuf, *, stream=None):
        """Like Alltoall, with blocks of different sizes."""
        calls_of(self, True).perform(self, ALLTOALLV, sendbuf, recvbuf, 0, stream)

    def Alltoallw(self, sendbuf, recvbuf, *, stream=None):
        """Like Alltoallv, with a datatype for each block and displacements in bytes."""
        calls_of(self, True).perform(self, ALLTOALLV, sendbuf, recvbuf, 0, stream, None, True)

    def Reduce(self, sendbuf, recvbuf, op=SUM, int root=0, *, stream=None):
        """Combine the ranks' buffers, element by element, on the root."""
        calls_of(self, True).perform(self, REDUCE, sendbuf, recvbuf, root, stream, op)

    def Allreduce(self, sendbuf, recvbuf, op=SUM, *, stream=None):
        """Combine the ranks' buffers, element by element, on every rank."""
        perform_soonest(self, ALLREDUCE, sendbuf, recvbuf, stream, op)

    def Reduce_scatter_block(self, sendbuf, recvbuf, op=SUM, *, stream=None):
        """Combine the ranks' buffers, and give each rank its equal block of the result."""
        calls_of(self, True).perform(self, REDUCE_SCATTER, sendbuf, recvbuf, 0, stream, op)

    def Reduce_scatter(self, sendbuf, recvbuf, recvcounts=None, op=SUM, *, stream=None):
        """Combine the ranks' buffers, and give rank i the next recvcounts[i] elements."""
        counts = shares_of(self, sendbuf, recvbuf) if recvcounts is None else recvcounts
        calls_of(self, True).perform(self, REDUCE_SCATTER, sendbuf, recvbuf, 0, stream, op, counts)

    def Ibarrier(self):
        """Start a Barrier, and return its request."""
        return calls_of(self, False).start(self, BARRIER, None, None, 0)

    def Ibcast(self, buf, int root=0):
        """Start a Bcast, and return its request."""
        return calls_of(self, False).start(self, BCAST, None, buf, root)

    def Iallgather(self, sendbuf, recvbuf):
        """Start an Allgather, and return its request."""
        return calls_of(self, False).start(self, ALLGATHER, sendbuf, recvbuf, 0)

    def Iallgatherv(self, sendbuf, recvbuf):
        """Start an Allgatherv, and return its request."""
        return calls_of(self, False).start(self, ALLGATHERV, sendbuf, recvbuf, 0)

    def Igather(self, sendbuf, recvbuf, int root=0):
        """Start a Gather, and return its request."""
        return calls_of(self, False).start(self, GATHER, sendbuf, recvbuf, root)

    def Igatherv(self, sendbuf, recvbuf, int root=0):
        """Start a Gatherv, and return its request."""
        return calls_of(self, False).start(self, GATHERV, sendbuf, recvbuf, root)

    def Iscatter(self, sendbuf, recvbuf, int root=0):
        """Start a Scatter, and return its request."""
        return calls_of(self, False).start(self, SCATTER, sendbuf, recvbuf, root)

    def Iscatterv(self, sendbuf, recvbuf, int root=0):
        """Start a Scatterv, and return its request."""
        return calls_of(self, False).start(self, SCATTERV, sendbuf, recvbuf, root)

    def Ialltoall(self, sendbuf, recvbuf):
        """Start an Alltoall, and return its request."""
        return calls_of(self, False).start(self, ALLTOALL, sendbuf, recvbuf, 0)

    def Ialltoallv(self, sendbuf, recvbuf):
        """Start an Alltoallv, and return its request."""
        return calls_of(self, False).start(self, ALLTOALLV, sendbuf, recvbuf, 0)

    def Ialltoallw(self, sendbuf, recvbuf):
        """Start an Alltoallw, and return its request."""
        return calls_of(self, False).start(self, ALLTOALLV, sendbuf, recvbuf, 0, None, True)

    def Ireduce(self, sendbuf, recvbuf, op=SUM, int root=0):
        """Start a Reduce, and return its request."""
        return calls_of(self, False).start(self, REDUCE, sendbuf, recvbuf, root, op)

    def Iallreduce(self, sendbuf, recvbuf, op=SUM):
        """Start an Allreduce, and return its request."""
        return calls_of(self, False).start(self, ALLREDUCE, sendbuf, recvbuf, 0, op)

    def Ireduce_scatter_block(self, sendbuf, recvbuf, op=SUM):
        """Start a Reduce_scatter_block, and return its request."""
        return calls_of(self, False).start(self, REDUCE_SCATTER, sendbuf, recvbuf, 0, op)

    def Ireduce_scatter(self, sendbuf, recvbuf, recvcounts=None, op=SUM):
        """Start a Reduce_scatter, and return its request."""
        counts = shares_of(self, sendbuf, recvbuf) if recvcounts is None else recvcounts
        return calls_of(self, False).start(self, REDUCE_SCATTER, sendbuf, recvbuf, 0, op, counts)

    def bcast(self, obj, int root=0):
        """Return a copy of the root's object, on every rank."""
        cdef Exchange exchange = exchange_of(self, OBJECT_BCAST)
        return exchange.finish(moves.bcast(exchange, obj, root))

    def gather(self, sendobj, int root=0):
        """Return a list of the ranks' objects on the root, and None elsewhere."""
        cdef Exchange exchange = exchange_of(self, OBJECT_GATHER)
        return exchange.finish(moves.gather(exchange, sendobj, root))

    def scatter(self, sendobj, int root=0):
        """Return this rank's item of the root's sequence."""
        cdef Exchange exchange = exchange_of(self, OBJECT_SCATTER)
        return exchange.finish(moves.scatter(exchange, sendobj, root))

    def allgather(self, sendobj):
        """Return a list of the ranks' objects."""
        cdef Exchange exchange = exchange_of(self, OBJECT_ALLGATHER)
        return exchange.finish(moves.allgather(exchange, sendobj))

    def alltoall(self, sendobj):
        """Return a list of this rank's item of each rank's sequence."""
        cdef Exchange exchange = exchange_of(self, OBJECT_ALLTOALL)
        return exchange.finish(moves.alltoall(exchange, sendobj))

    def reduce(self, sendobj, op=SUM, int root=0):
        """Return the ranks' objects combined on the root, and None elsewhere."""
        cdef Exchange exchange = exchange_of(self, OBJECT_REDUCE, op)
        return exchange.finish(reductions.reduce(exchange, sendobj, op, root))

    def allreduce(self, sendobj, op=SUM):
        """Return the ranks' objects combined."""
        cdef Exchange exchange = exchange_of(self, OBJECT_ALLREDUCE, op)
        return exchange.finish(reductions.allreduce(exchange, sendobj, op))

    def scan(self, sendobj, op=SUM):
        """Return the objects of the ranks up to this one, combined."""
        cdef Exchange exchange = exchange_of(self, OBJECT_SCAN, op)
        return exchange.finish(reductions.scan(exchange, sendobj, op, False))

    def exscan(self, sendobj, op=SUM):
        """Return the objects of the ranks before this one, combined, or None on rank 0."""
        cdef Exchange exchange = exchange_of(self, OBJECT_EXSCAN, op)
        return exchange.finish(reductions.scan(exchange, sendobj, op, True))
