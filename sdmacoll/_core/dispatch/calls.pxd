cimport cython

from ..._base.native cimport u64
from ..call.arguments cimport Arguments
from ..call.operation cimport MemoryType, Operation, Route
from ..collective.fifo cimport CollectiveQueue, Queued
from ..gpu.collective cimport GpuCollectives
from ..gpu.program cimport Program
from ..runtime.progress_queue cimport Task


@cython.final
cdef class CollectiveTask(Task):
    cdef Queued queued
    cdef Arguments arguments
    cdef Program program
    cdef Calls calls
    cdef u64 sequence  # for the log


@cython.final
cdef class Calls:
    cdef CollectiveQueue executor
    cdef object timeout
    cdef bint may_overlap, serves_gpus
    cdef readonly GpuCollectives gpu
    cdef bint maps  # its blocking calls follow typemaps
    cdef bint is_over_mpi  # so its calls give MPI progress by themselves
    cdef Arguments arguments
    cdef Arguments inner  # of a call that is a step of another
    cdef list exchanges   # for the collectives of objects
    cdef CollectiveTask last  # the newest nonblocking call, until it is concluded
    cdef CollectiveTask last_on_gpu
    cdef bint busy
    cdef public bint is_logged
    cdef readonly u64 sequence  # of the last call
    cdef u64 by_route[5]
    cdef readonly u64 by_mpi
    cdef readonly u64 by_gpu  # which count in their routes too

    cdef int gather(self, Operation operation, u64 signature=*) except -1
    cdef int perform_uncounted(self, comm, Operation operation, sendbuf, recvbuf, int root,
                               op) except -1
    cdef int apply_op(self, Arguments arguments, op) except -1
    cdef int perform(self, comm, Operation operation, sendbuf, recvbuf, int root, stream, op=*,
                     counts=*) except -1
    cdef int perform_on_stream(self, comm, Operation operation, sendbuf, recvbuf, int root,
                               stream, op, counts) except -1
    cdef object start(self, comm, Operation operation, sendbuf, recvbuf, int root, op=*, counts=*)
    cdef object start_in_mpi(self, comm, Arguments arguments)
    cdef bint stays_on_gpu(self, comm, Arguments arguments, MemoryType memory_type) except -1
    cdef inline int run_on_host(self, Arguments arguments) except -1
    cdef object starter(self, comm, Arguments arguments)
    cdef int run_on_gpu(self, Arguments arguments) except -1
    cdef void count_on_gpu(self, Route route) noexcept
    cdef inline int run(self, Arguments arguments) except -1
    cdef int write_log(self, Arguments arguments, u64 sequence, how) except -1
    cdef int give_up(self, error, Arguments arguments) except -1
    cdef int finish_queue(self, CollectiveTask last) except -1
    cdef CollectiveTask enqueue(self, Arguments arguments, Program program, bint in_background)
    cdef Arguments fresh_arguments(self, order)
    cdef inline int begin(self) except -1
    cdef inline void end(self) noexcept
    cdef object reduce_by_mpi(self, comm, Operation operation, sendbuf, recvbuf, int root, op,
                              counts, order, bint blocks)
