"""Nonblocking calls through MPI that use a private copy.

The program can learn that a request is complete in many ways, through copies of its handle too. So
it gets a generalised request, which completes only once the copy has been delivered. MPICH polls
that itself, and under other MPIs a thread does.
"""

import functools
import threading
import time

from mpi4py import MPI

from ...._base import lifecycle
from ...._base.threads import start_thread
from ...runtime.grequests import IS_POLLED, start_request

_NAP_SECONDS = 50e-6

_watched = []
_has_work = threading.Condition()


def can_unpack_in_time():
    return IS_POLLED or MPI.Query_thread() == MPI.THREAD_MULTIPLE


cdef class Unpacking:
    """It is compiled so that Ctrl-C cannot come between two of its steps."""

    cdef readonly object request
    cdef object _started, _error
    cdef list _copies
    cdef bint _is_busy, _is_done

    def __init__(self, started, copies):
        self._started, self._copies = started, list(copies)
        self.request = start_request(self)
        if not IS_POLLED:
            _start_watching()
            with _has_work:
                _watched.append(self)
                _has_work.notify()

    def advance(self):
        """Returns whether the request is complete. After Ctrl-C, the next call goes on."""
        if not (self._is_busy or self._is_done):
            self._is_busy = True
            try:
                if self._deliver():
                    self.request.Complete()
                    self._is_done = True
            finally:
                self._is_busy = False
        return self._is_done

    cdef bint _deliver(self) except -1:
        try:
            if self._started and not self._started.Test():
                return False
            while self._copies:
                self._copies[0]()
                del self._copies[0]
        except Exception as error:
            self._error = error
        return True

    def on_poll(self, patiently):
        self.advance()

    def on_query(self, status):
        if self._error is not None:
            raise MPI.Exception(getattr(self._error, "error_class", MPI.ERR_OTHER))

    def on_free(self):
        pass

    def on_cancel(self, completed):
        raise MPI.Exception(MPI.ERR_REQUEST)  # as for any collective


def _watch():
    while True:
        with _has_work:
            _has_work.wait_for(lambda: _watched)
            _watched[:] = [unpacking for unpacking in _watched if not unpacking.advance()]
        time.sleep(_NAP_SECONDS)


def _stop_watching():
    with _has_work:
        _watched.clear()


@functools.cache
def _start_watching():
    start_thread(_watch, "unpacker")
    lifecycle.at_finalize(_stop_watching)
