"""The collective methods: from mpi4py's arguments to a checked Call."""

cimport cython
cimport numpy as cnp
from libcpp.vector cimport vector

from .._base.native cimport u64
from .buffers cimport READ, UPDATE, WRITE, Buffer, drop, overlap, take
from .collective cimport CollectiveExecutor
from .planner cimport (
    ALLGATHER, ALLGATHERV, BARRIER, BCAST, DEVICE_CALL, Call, Operation, block_bytes, block_offset)
from .team cimport enter, leave

from mpi4py import MPI

from .._base.errors import Error
from .foreign import DeviceArrayError
from .planner import Route


cdef extern from *:
    """
    static inline PyObject* read_slot(PyObject* slot, PyObject* instance) {
        return Py_TYPE(slot)->tp_descr_get(slot, instance, NULL);
    }
    """
    object read_slot(object slot, object instance)

cnp.import_array()

cdef object IN_PLACE = MPI.IN_PLACE


cdef inline bint is_in_place(sendbuf) except -1:
    if isinstance(sendbuf, (list, tuple)):
        return len(sendbuf) > 1 and sendbuf[0] is IN_PLACE
    return sendbuf is IN_PLACE or sendbuf is None


cdef int refuse_conversion(sendbuf, wanted) except -1:
    """Bytes move unchanged, which would garble numbers of another byte order or time unit."""
    if cnp.PyArray_Check(sendbuf) and (sent := sendbuf.dtype) != wanted and (
            sent.kind == wanted.kind != "V" and sent.itemsize == wanted.itemsize):
        raise TypeError(
            f"sendbuf has dtype {sent} and recvbuf {wanted}, but nothing is converted on the way; "
            "use astype() first")
    return 0


@cython.final
cdef class Calls:
    """One communicator's calls. They go to `executor`, or to `fallback` if there is none."""

    cdef CollectiveExecutor executor
    cdef object fallback
    cdef Call call
    cdef Buffer send, recv
    cdef vector[u64] counts, offsets
    cdef bint busy
    cdef u64 by_route[5]
    cdef readonly u64 by_mpi

    def __init__(self, int rank, int size, CollectiveExecutor executor, fallback):
        self.executor, self.fallback = executor, fallback
        self.send, self.recv = Buffer("sendbuf"), Buffer("recvbuf")
        self.counts.resize(size)
        self.offsets.resize(size)
        self.call.rank, self.call.size = rank, size
        self.call.counts, self.call.offsets = self.counts.data(), self.offsets.data()

    def routes(self):
        """Calls finished on our own transport, by route."""
        return {route.name.lower(): self.by_route[<int>route] for route in Route}

    def meet(self, Operation operation):
        """Check that all ranks are about to enter the same MPI call, where MPI would hang."""
        self.begin(operation)
        try:
            if self.executor is None:
                self.fallback.barrier()
                return
            # A header may be from a rank that has since given up. A second one shows it has not.
            for _ in range(2):
                self.executor.run(&self.call, self.send, self.recv)
        except BaseException as error:
            if self.executor is not None:
                self.executor.abandon(error, self.send, self.recv)
            raise
        finally:
            self.end()

    cdef int perform(self, comm, Operation operation, sendbuf, recvbuf, int root) except -1:
        self.begin(operation)
        try:
            if operation == ALLGATHER:
                self.take_allgather(sendbuf, recvbuf)
            elif operation == BCAST:
                self.take_bcast(recvbuf, root)
            elif operation == ALLGATHERV:
                self.take_allgatherv(sendbuf, recvbuf)
            if self.executor is not None:
                self.by_route[self.executor.run(&self.call, self.send, self.recv)] += 1
            else:
                self.run_fallback()
            return 0 if self.recv.copies is None else self.recv.deliver()
        except DeviceArrayError:
            pass
        except BaseException as error:
            if self.executor is not None:
                self.executor.abandon(error, self.send, self.recv)
            raise
        finally:
            self.end()
        return self.pass_to_mpi(comm, operation, sendbuf, recvbuf, root)

    cdef inline int begin(self, Operation operation) except -1:
        if self.busy:
            raise Error(
                "this communicator is already in a collective call, on another thread or under a "
                "signal handler; give each thread its own, from Dup()")
        if self.executor is not None:
            enter(self.executor.team)
        else:
            self.fallback.check_open()
        self.busy = True
        if operation != self.call.operation:
            self.recv.role = "buf" if operation == BCAST else "recvbuf"
        self.call.operation = operation
        self.call.root = self.call.total = self.call.largest = 0
        self.call.packed = self.call.in_place = True
        return 0

    cdef inline void end(self) noexcept:
        drop(self.send)
        drop(self.recv)
        self.busy = False
        if self.executor is not None:
            leave(self.executor.team)

    cdef inline int take_bcast(self, buf, int root) except -1:
        if not 0 <= root < self.call.size:
            raise ValueError(
                f"root is {root}, but the communicator has ranks 0 to {self.call.size - 1}")
        take(self.recv, buf, READ if root == self.call.rank else WRITE, 1, True)
        self.call.root = root
        self.call.total = self.call.largest = self.recv.nbytes
        return self.take_own_block(IN_PLACE, True)

    cdef inline int take_allgather(self, sendbuf, recvbuf) except -1:
        cdef int size = self.call.size
        cdef bint in_place = is_in_place(sendbuf)
        if in_place:
            take(self.recv, recvbuf, UPDATE, size, False)
            self.call.largest = self.recv.entries(self.recv.itemsize, 0, size) * self.recv.itemsize
        else:
            take(self.send, sendbuf, READ, 1, False)
            take(self.recv, recvbuf, WRITE, size, False)
            self.call.largest = self.send.nbytes
            if self.recv.nbytes != size * self.send.nbytes:
                raise ValueError(
                    f"sendbuf has {self.send.nbytes} bytes, so on {size} ranks recvbuf needs "
                    f"{size * self.send.nbytes}, but it has {self.recv.nbytes}; for blocks of "
                    "different sizes, use Allgatherv")
        self.call.total = self.recv.nbytes
        return self.take_own_block(sendbuf, in_place)

    cdef int take_allgatherv(self, sendbuf, recvbuf) except -1:
        cdef bint in_place = is_in_place(sendbuf)
        cdef int rank
        self.recv.take_blocks(recvbuf, UPDATE if in_place else WRITE, self.call.size,
                              self.counts.data(), self.offsets.data())
        for rank in range(self.call.size):
            if self.counts[rank] and self.offsets[rank] != self.call.total:
                self.call.packed = False
            self.call.total += self.counts[rank]
            self.call.largest = max(self.call.largest, self.counts[rank])
        if not in_place:
            take(self.send, sendbuf, READ, 1, False)
            if self.send.nbytes != self.counts[self.call.rank]:
                raise ValueError(
                    f"sendbuf has {self.send.nbytes} bytes, but recvbuf's count for this rank, "
                    f"{self.call.rank}, comes to {self.counts[self.call.rank]}")
        return self.take_own_block(sendbuf, in_place)

    cdef inline int take_own_block(self, sendbuf, bint in_place) except -1:
        cdef u64 place = self.recv.address + block_offset(&self.call, self.call.rank)
        if in_place:
            self.send.address = place
            self.send.nbytes = block_bytes(&self.call, self.call.rank)
        elif self.send.address != place:
            self.call.in_place = False
            if (cnp.PyArray_DESCR(<cnp.ndarray>self.send.owner)
                    != cnp.PyArray_DESCR(<cnp.ndarray>self.recv.owner)):
                refuse_conversion(sendbuf, self.recv.owner.dtype)
            if overlap(self.send.address, self.send.nbytes, self.recv.address, self.recv.nbytes):
                self.send.make_private()
        return 0

    cdef int run_fallback(self) except -1:
        send = None if self.call.in_place else self.send.as_bytes()
        if self.call.operation == ALLGATHER:
            self.fallback.allgather(send, self.recv.as_bytes())
        elif self.call.operation == ALLGATHERV:
            self.fallback.allgatherv(send, self.recv.as_bytes(), self.counts, self.offsets)
        elif self.call.operation == BCAST:
            self.fallback.bcast(self.recv.as_bytes(), self.call.root)
        else:
            self.fallback.barrier()
        self.by_mpi += 1
        return 0

    cdef int pass_to_mpi(self, comm, Operation operation, sendbuf, recvbuf, int root) except -1:
        """GPU arrays keep mpi4py's behaviour, which needs a GPU-aware MPI."""
        self.meet(DEVICE_CALL)
        if operation == BCAST:
            MPI.Comm.Bcast(comm, recvbuf, root)
        elif operation == ALLGATHER:
            MPI.Comm.Allgather(comm, sendbuf, recvbuf)
        else:
            MPI.Comm.Allgatherv(comm, sendbuf, recvbuf)
        self.by_mpi += 1
        return 0


cdef object calls_slot = None  # the descriptor of Comm._calls, which is faster than a look-up


cdef Calls connect(comm):
    global calls_slot
    calls_slot = type(comm)._calls
    return comm._connected().calls


cdef inline Calls calls_of(comm):
    calls = None if calls_slot is None else read_slot(calls_slot, comm)
    return <Calls>calls if type(calls) is Calls else connect(comm)


cdef class Collectives:
    """The accelerated methods of sdmacoll.Comm.

    They are compiled, because a Python frame would double the time of a small call. The class has
    no fields, so it mixes with MPI.Intracomm, whose size depends on the MPI.
    """

    def Barrier(self):
        """Wait until every rank has entered the barrier."""
        calls_of(self).perform(self, BARRIER, None, None, 0)

    def barrier(self):
        """The same as Barrier; ranks may mix the two."""
        calls_of(self).perform(self, BARRIER, None, None, 0)

    def Bcast(self, buf, int root=0):
        """Copy the root's buffer into the buffer of every other rank."""
        calls_of(self).perform(self, BCAST, None, buf, root)

    def Allgather(self, sendbuf, recvbuf):
        """Gather an equal block from every rank, in rank order, on every rank."""
        calls_of(self).perform(self, ALLGATHER, sendbuf, recvbuf, 0)

    def Allgatherv(self, sendbuf, recvbuf):
        """Gather blocks of different sizes on every rank."""
        calls_of(self).perform(self, ALLGATHERV, sendbuf, recvbuf, 0)
