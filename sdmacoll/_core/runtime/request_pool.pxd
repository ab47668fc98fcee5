cimport cython

from .progress_queue cimport Task


@cython.final
cdef class PooledRequest:
    cdef object handle
    cdef Task task
    cdef bint is_claimed    # someone is concluding the task, and will then complete the handle
    cdef bint is_freed      # the program has let go of the handle
    cdef bint is_explained  # the task's error has been raised or logged

    cdef void recycle(self) noexcept
    cdef int log_error(self, str subject) except -1


ctypedef int (*Driver)(PooledRequest grequest, bint patiently) except -1

cdef Driver drive  # set by the module that can conclude tasks

cdef PooledRequest take_grequest(Task task)
cdef int report_status(Task task, status) except -1
