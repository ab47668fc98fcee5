from ..._base.native cimport u64
from .native cimport LockHooks, MpiNet, Net, NetWorker


cdef class Network:
    cdef NetWorker* worker
    cdef readonly str name
    cdef readonly bint has_rma

    cdef int start(self, Net* net, bint with_thread, LockHooks hooks) except -1


cdef class UcxNetwork(Network):
    cdef readonly u64 own_name
    cdef readonly object context
    cdef readonly tuple addresses
    cdef object workers


cdef class MpiNetwork(Network):
    cdef MpiNet* net


cdef void (*on_release)() noexcept nogil
cdef u64 mpi_callers  # our threads that are polling MPI

cdef void stop_mpi_thread() noexcept nogil
