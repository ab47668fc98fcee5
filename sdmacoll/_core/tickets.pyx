"""The MPI generalised requests that stand behind ours.

Starting, completing and freeing one costs several small calls, so a request's own Wait leaves it
unfinished, and keeps it for the next.

MPICH and its kin get their extended kind, which mpi4py does not offer, so it is started through the
symbol in the library that mpi4py has loaded. With the standard kind, MPICH's Waitall (5.0 and
earlier) aborts the job if its list also has a null request. The extended kind also lets MPI's waits
drive our lanes.
"""

import logging

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.string cimport memcmp, memcpy

from . cimport habits

from mpi4py import MPI

from .._base.mpi_library import address_in_mpi

ctypedef int (*StatusFunction)(void* state, void* status) noexcept
ctypedef int (*FreeFunction)(void* state) noexcept
ctypedef int (*CancelFunction)(void* state, int completed) noexcept
ctypedef int (*WaitFunction)(int count, void** states, double timeout, void* status) noexcept
ctypedef int (*StartFunction)(StatusFunction query, FreeFunction free, CancelFunction cancel,
                              StatusFunction poll, WaitFunction wait, void* state,
                              int* handle) noexcept nogil

cdef object log = logging.getLogger("sdmacoll")
cdef object NULL_REQUEST = MPI.REQUEST_NULL
cdef size_t HANDLE_AT = MPI._addressof(NULL_REQUEST) - id(NULL_REQUEST)
cdef size_t HANDLE_BYTES = MPI._sizeof(NULL_REQUEST)
cdef list spare_tickets = []


cdef StartFunction start_extended = <StartFunction><size_t>address_in_mpi("MPIX_Grequest_start")


cdef bint is_null(request) noexcept:
    return memcmp(<char*><void*>request + HANDLE_AT, <char*><void*>NULL_REQUEST + HANDLE_AT,
                  HANDLE_BYTES) == 0


cdef void make_null(request) noexcept:
    memcpy(<char*><void*>request + HANDLE_AT, <char*><void*>NULL_REQUEST + HANDLE_AT, HANDLE_BYTES)


def nullify(request):
    """Make an MPI.Request forget its handle."""
    make_null(request)


cdef int report_status(Task task, status) except -1:
    status.source, status.tag, status.count = MPI.ANY_SOURCE, MPI.ANY_TAG, 0
    status.cancelled = False
    return task.describe(status)


@cython.final
cdef class Ticket:
    def __init__(self):
        cdef int handle = 0, code
        if start_extended == NULL:
            self.handle = MPI.Grequest.Start(self.on_query, self.on_free, self.on_cancel)
            return
        with nogil:
            code = start_extended(query, free, cancel, poll, wait, <void*>self, &handle)
        if code:
            raise MPI.Exception(code)
        Py_INCREF(self)
        self.handle = MPI.Grequest.fromhandle(<unsigned>handle)

    def on_query(self, status):
        report_status(self.task, status)
        if self.task.error is not None and not self.is_explained:
            self.log_error("a request")
            raise MPI.Exception(getattr(self.task.error, "error_class", MPI.ERR_OTHER))

    def on_free(self):
        if not self.is_explained:
            habits.note_retirement(start_extended == NULL)
        self.task.ticket = None

    def on_cancel(self, completed):
        self.task.cancel()

    cdef int log_error(self, str subject) except -1:
        if (error := self.task.error) is not None:
            log.error("%s failed with %s: %s", subject, type(error).__name__, error)
        return 0

    cdef void recycle(self) noexcept:
        self.task.ticket = None
        self.task = None
        self.is_claimed = self.is_freed = False
        spare_tickets.append(self)


cdef Ticket take_ticket(Task task):
    cdef Ticket ticket = <Ticket>spare_tickets.pop() if spare_tickets else Ticket()
    ticket.task, task.ticket = task, ticket
    return ticket


# The callbacks of the extended kind. Each returns an MPI error code.

cdef int query(void* state, void* target) noexcept with gil:
    status = MPI.Status()
    try:
        (<Ticket>state).on_query(status)
    except BaseException as error:
        return getattr(error, "error_code", MPI.ERR_OTHER)
    finally:
        memcpy(target, <void*><size_t>MPI._addressof(status), MPI._sizeof(status))
    return 0


cdef int free(void* state) noexcept with gil:
    ticket = <Ticket>state
    Py_DECREF(ticket)
    ticket.on_free()
    return 0


cdef int cancel(void* state, int completed) noexcept with gil:
    try:
        (<Ticket>state).on_cancel(completed)
    except MPI.Exception as error:
        return error.error_code
    return 0


cdef int poll(void* state, void* status) noexcept with gil:
    return drive(<Ticket>state, False)


cdef int wait(int count, void** states, double timeout, void* status) noexcept with gil:
    for state in states[:count]:
        drive(<Ticket>state, True)
    return 0
