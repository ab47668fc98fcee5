"""The MPI generalised requests that stand behind ours.

Starting, completing and freeing one costs several small calls, so a request's own Wait leaves it
unfinished, and keeps it for the next.
"""

import logging

cimport cython

from . cimport wake_heuristic

from mpi4py import MPI

from .grequests import IS_POLLED, start_request

cdef object log = logging.getLogger("sdmacoll")
cdef list spare_grequests = []


cdef int report_status(Task task, status) except -1:
    status.source, status.tag, status.count = MPI.ANY_SOURCE, MPI.ANY_TAG, 0
    status.cancelled = False
    return task.describe(status)


@cython.final
cdef class PooledRequest:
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
            wake_heuristic.note_retirement(not IS_POLLED)
        self.task.grequest = None

    def on_cancel(self, completed):
        self.task.cancel()

    cdef int log_error(self, str subject) except -1:
        if (error := self.task.error) is not None:
            log.error("%s failed with %s: %s", subject, type(error).__name__, error)
        return 0

    cdef void recycle(self) noexcept:
        self.task.grequest = None
        self.task = None
        self.is_claimed = self.is_freed = False
        spare_grequests.append(self)


cdef PooledRequest take_grequest(Task task):
    cdef PooledRequest grequest = (
        <PooledRequest>spare_grequests.pop() if spare_grequests else PooledRequest())
    grequest.task, task.grequest = task, grequest
    return grequest
