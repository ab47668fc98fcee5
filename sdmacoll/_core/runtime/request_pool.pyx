"""The MPI generalised requests that stand behind ours.

Starting, completing and freeing one costs several small calls, so a request's own Wait leaves it
unfinished, and keeps it for the next.
"""

import logging

cimport cython

from . cimport wake_heuristic as habits

from mpi4py import MPI

from .grequests import IS_POLLED, start_request

cdef object log = logging.getLogger("sdmacoll")
cdef list spare_tickets = []


cdef int report_status(Task task, status) except -1:
    status.source, status.tag, status.count = MPI.ANY_SOURCE, MPI.ANY_TAG, 0
    status.cancelled = False
    return task.describe(status)


@cython.final
cdef class Ticket:
    def __init__(self):
        self.handle = start_request(self)

    def on_poll(self, bint patiently):
        drive(self, patiently)

    def on_query(self, status):
        report_status(self.task, status)
        if self.task.error is not None and not self.is_explained:
            self.log_error("a request")
            raise MPI.Exception(getattr(self.task.error, "error_class", MPI.ERR_OTHER))

    def on_free(self):
        if not self.is_explained:
            habits.note_retirement(not IS_POLLED)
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
