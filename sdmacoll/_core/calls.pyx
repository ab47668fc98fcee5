"""The collective methods, and the choice of who carries each call out."""

cimport cython

from .._base.native cimport lock_briefly, u64, unlock
from .arguments cimport Arguments, drop_buffers, new_arguments
from .chain cimport remove
from .collective cimport CollectiveExecutor, Queued
from .lane cimport Task, admit, drive_lightly, finish
from .mover cimport attend
from .planner cimport ALLGATHER, ALLGATHERV, BARRIER, BCAST, DEVICE_CALL, Operation
from .requests cimport hand_over, open_request, step_back
from .team cimport leave

from mpi4py import MPI

from .._base.errors import Error
from .fallback.collectives import MpiStarter
from .foreign import DeviceArrayError
from .planner import Route


cdef extern from *:
    """
    static inline PyObject* read_slot(PyObject* slot, PyObject* instance) {
        return Py_TYPE(slot)->tp_descr_get(slot, instance, NULL);
    }
    """
    object read_slot(object slot, object instance)


@cython.final
cdef class CollectiveTask(Task):
    cdef Queued queued
    cdef Arguments arguments
    cdef Calls calls

    cdef object trouble(self):
        return self.lane.trouble()

    cdef str explain(self):
        return self.lane.explain()

    cdef int fail_lane(self, error) except -1:
        return self.calls.executor.abandon(error, self.arguments)

    cdef void unlink(self) noexcept:
        lock_briefly(&self.calls.executor.queue_lock)
        remove(&self.job.node)
        unlock(&self.calls.executor.queue_lock)
        finish(self.job)

    cdef int cancel(self) except -1:
        raise Error("a collective cannot be cancelled, here or in MPI; wait for it")

    cdef int conclude(self) except -1:
        if self.calls.last is self:
            self.calls.last = None
        try:
            if self.error is None:
                self.arguments.recv.deliver()
                self.calls.by_route[<int>self.queued.route] += 1
        finally:
            drop_buffers(self.arguments)
        return 0


@cython.final
cdef class Calls:
    """One communicator's collectives. They go to `executor`, or to `fallback` if there is none.
    Nonblocking ones go to MPI unless there is an executor and `may_overlap`."""

    cdef CollectiveExecutor executor
    cdef object fallback, timeout
    cdef bint may_overlap
    cdef Arguments arguments
    cdef CollectiveTask last  # the newest nonblocking call, until it is concluded
    cdef bint busy
    cdef u64 by_route[5]
    cdef public u64 by_mpi

    def __init__(self, int rank, int size, timeout, CollectiveExecutor executor=None,
                 fallback=None, bint may_overlap=False):
        self.executor, self.fallback, self.timeout = executor, fallback, timeout
        self.may_overlap = may_overlap and executor is not None
        self.arguments = new_arguments(rank, size)

    def routes(self):
        """Calls finished on our own transport, by route."""
        return {route.name.lower(): self.by_route[<int>route] for route in Route}

    def meet(self, Operation operation):
        """Check that all ranks are about to enter the same MPI call, where MPI would hang."""
        self.begin()
        try:
            if self.executor is None:
                self.fallback.barrier()
                return
            self.arguments.read(operation, None, None, 0)
            # A header may be from a rank that has since given up. A second one shows it has not.
            for _ in range(2):
                self.run()
        except BaseException as error:
            self.give_up(error)
            raise
        finally:
            self.end()

    cdef int perform(self, comm, Operation operation, sendbuf, recvbuf, int root) except -1:
        self.begin()
        try:
            self.arguments.read(operation, sendbuf, recvbuf, root)
            if self.executor is not None:
                self.by_route[self.run()] += 1
            else:
                self.hand_to(self.fallback, self.arguments)
            return 0 if self.arguments.recv.copies is None else self.arguments.recv.deliver()
        except DeviceArrayError:
            pass
        except BaseException as error:
            self.give_up(error)
            raise
        finally:
            self.end()
        self.meet(DEVICE_CALL)
        self.pass_to_mpi(comm, "", operation, sendbuf, recvbuf, root)
        return 0

    cdef inline int run(self) except -1:
        if self.last is not None:
            self.finish_queue()
        return self.executor.run(self.arguments)

    cdef int give_up(self, error) except -1:
        if self.executor is not None and self.executor.is_in(self.arguments):
            self.executor.abandon(error, self.arguments)
        return 0

    cdef int finish_queue(self) except -1:
        cdef CollectiveTask last = self.last
        try:
            attend(last)
        finally:
            step_back(self.executor)
        if self.executor.team.refusal is not None:
            self.executor.team.refuse()
        return 0

    cdef object start(self, comm, Operation operation, sendbuf, recvbuf, int root):
        cdef Arguments arguments = new_arguments(self.arguments.call.rank, self.arguments.call.size)
        self.begin()
        try:
            arguments.read(operation, sendbuf, recvbuf, root)
            if self.may_overlap:
                return self.enqueue(arguments)
            return self.hand_to(MpiStarter(comm, self.timeout, arguments.recv.copies), arguments)
        except DeviceArrayError:
            return self.pass_to_mpi(comm, "I", operation, sendbuf, recvbuf, root)
        finally:
            self.end()

    cdef object enqueue(self, Arguments arguments):
        cdef CollectiveTask task = CollectiveTask.__new__(CollectiveTask)
        task.lane, task.job, task.calls = self.executor, &task.queued.job, self
        task.arguments, task.queued.arguments = arguments, <void*>arguments
        open_request(task, arguments.call.total)
        self.last = task
        self.executor.enqueue(&task.queued)
        drive_lightly(self.executor)
        return hand_over(task)

    cdef inline int begin(self) except -1:
        if self.busy:
            raise Error(
                "this communicator is already in a collective call, on another thread or under a "
                "signal handler; give each thread its own, from Dup()")
        if self.executor is not None:
            admit(self.executor)
        elif self.fallback is not None:
            self.fallback.check_open()
        self.busy = True
        return 0

    cdef inline void end(self) noexcept:
        drop_buffers(self.arguments)
        self.busy = False
        if self.executor is not None:
            leave(self.executor.team)

    cdef object hand_to(self, mpi, Arguments arguments):
        send = None if arguments.call.in_place else arguments.send.as_bytes()
        recv = arguments.recv.as_bytes()
        if arguments.call.operation == ALLGATHER:
            request = mpi.allgather(send, recv)
        elif arguments.call.operation == ALLGATHERV:
            request = mpi.allgatherv(send, recv, arguments.counts, arguments.offsets)
        elif arguments.call.operation == BCAST:
            request = mpi.bcast(recv, arguments.call.root)
        else:
            request = mpi.barrier()
        self.by_mpi += 1
        return request

    cdef object pass_to_mpi(self, comm, str prefix, Operation operation, sendbuf, recvbuf,
                            int root):
        """GPU arrays keep mpi4py's behaviour, which needs a GPU-aware MPI."""
        name = {BCAST: "bcast", ALLGATHER: "allgather", ALLGATHERV: "allgatherv"}[operation]
        arguments = (recvbuf, root) if operation == BCAST else (sendbuf, recvbuf)
        request = getattr(MPI.Comm, (prefix + name).capitalize())(comm, *arguments)
        self.by_mpi += 1
        return request


cdef object calls_slot = None  # the descriptor of Comm._calls, which is faster than a look-up


cdef Calls connect(comm, bint may_block):
    global calls_slot
    calls_slot = type(comm)._calls
    return comm._connected().calls if may_block else comm._calls_without_set_up()


cdef inline Calls calls_of(comm, bint may_block):
    calls = None if calls_slot is None else read_slot(calls_slot, comm)
    return <Calls>calls if type(calls) is Calls else connect(comm, may_block)


cdef class Collectives:
    """The accelerated methods of sdmacoll.Comm.

    They are compiled, because a Python frame would double the time of a small call. The class has
    no fields, so it mixes with MPI.Intracomm, whose size depends on the MPI.
    """

    def Barrier(self):
        """Wait until every rank has entered the barrier."""
        calls_of(self, True).perform(self, BARRIER, None, None, 0)

    def barrier(self):
        """The same as Barrier; ranks may mix the two."""
        calls_of(self, True).perform(self, BARRIER, None, None, 0)

    def Bcast(self, buf, int root=0):
        """Copy the root's buffer into the buffer of every other rank."""
        calls_of(self, True).perform(self, BCAST, None, buf, root)

    def Allgather(self, sendbuf, recvbuf):
        """Gather an equal block from every rank, in rank order, on every rank."""
        calls_of(self, True).perform(self, ALLGATHER, sendbuf, recvbuf, 0)

    def Allgatherv(self, sendbuf, recvbuf):
        """Gather blocks of different sizes on every rank."""
        calls_of(self, True).perform(self, ALLGATHERV, sendbuf, recvbuf, 0)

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
