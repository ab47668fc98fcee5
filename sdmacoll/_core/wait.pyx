"""The one wait routine: spin, then yield, then sleep.

Between rests it runs Python's signal handlers, lets MPI progress, asks whether the wait can still
end, and keeps the deadline.
"""

import warnings

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from posix.time cimport nanosleep, timespec

from .._base.native cimport arm_bell, back_off, sleep_on

from mpi4py import MPI

from .._base.blocking import is_any_running
from .._base.errors import TimeoutError

WARN_AFTER_SECONDS = 60.0

cdef double YIELD_SECONDS = 500e-6  # ten times what it costs to sleep and be woken
cdef double FIRST_REST = 100e-6
cdef double LONGEST_REST = 2e-3     # which also bounds the cost of a missed bell
cdef double BLIND_REST = 50e-6      # where no bell rings: for MPI or a GPU
cdef double FIRST_LOOK = 0.3        # for a lost rank, since asking a far one connects to it
cdef double LOOK_EVERY = 0.1
cdef int SIGHTINGS = 5  # a rank may have gone after doing its part, which is then still on its way

# MPI may still write to the buffers of a request that was given up on.
cdef list abandoned_requests = []


cdef class Stall:
    """The reason for a wait."""

    cdef Sign look(self) noexcept nogil:
        return OVER if self.need.word != NULL and holds(self.need) else STILL

    cdef bint help_out(self, bint stays_awake) noexcept nogil:
        """Do a background thread's work, or hand it back. Returns whether anything moved."""
        return False

    cdef double nap(self, double waited) noexcept nogil:
        """How long to sleep at a time where no bell rings. With 0 it only yields."""
        return BLIND_REST

    cdef bint is_over(self) except -1:
        """For a wait that has no counter to watch."""
        return False

    cdef bint has_moved(self) noexcept:
        """Whether there was progress since the last time of asking, which restarts the clock."""
        return False

    cdef int check(self) except -1:
        """Raise if the wait can never end."""
        return 0

    cdef str explain(self):
        """What is waiting, and for whom."""
        raise NotImplementedError

    cdef object timeout_error(self, double timeout):
        return TimeoutError(
            f"timed out after {timeout:g} s: {self.explain()}. Check that every rank makes the "
            "matching call through sdmacoll, or raise the timeout.")


cdef bint rest(Stall stall, double* moved_at, double until) noexcept nogil:
    """Give up the CPU until the wait is over, which it returns, or the time comes."""
    cdef Bell* armed = NULL
    cdef Sign sign
    cdef double time, latest = until + min(until - moved_at[0], LONGEST_REST)
    cdef timespec length
    while True:
        sign = stall.look()
        if sign == OVER:
            return True
        time = now()
        if sign == MOVING:  # so there is no hurry to ask what is wrong
            moved_at[0], until = time, min(max(until, time + FIRST_REST), latest)
        if time >= until:
            return False
        if sign == MOVING or time < moved_at[0] + stall.spin_seconds:
            pause_cpu()
        elif time < moved_at[0] + YIELD_SECONDS:
            if stall.help_out(True):
                moved_at[0] = time
            else:
                back_off()
        elif stall.bell == NULL:
            length.tv_sec, length.tv_nsec = 0, <long>(stall.nap(time - moved_at[0]) * 1e9)
            if length.tv_nsec:
                nanosleep(&length, NULL)
            else:
                back_off()
        elif armed != stall.bell:
            armed = stall.bell
            stall.help_out(False)
            arm_bell(armed)
        else:
            sleep_on(armed, min(until - time, BLIND_REST) if stall.polls else until - time)
            armed = NULL
        if stall.bell == NULL:
            return False


cdef int poke_mpi() except -1:
    """Let MPI progress: a peer may be stuck in an MPI call that needs us, before it joins ours.

    A probe consumes nothing. It progresses only if it finds nothing, hence the unlikely envelope,
    and under MPICH only on a communicator that has other ranks. While a set-up's thread is in MPI
    there is no need, and a probe could be held up along with that thread.
    """
    if not is_any_running() and not MPI.Is_finalized():
        MPI.COMM_WORLD.Iprobe(MPI.COMM_WORLD.rank, 32749)
    return 0


cdef int wait_patiently(Stall stall, double timeout) except -1:
    cdef double time = now(), length = FIRST_REST, moved_at = time, until
    cdef bint over
    if stall.began == 0:
        stall.began, stall.warned = time, False
    while True:
        until = min(time + length, stall.began + timeout)
        with nogil:
            over = rest(stall, &moved_at, until)
        if over or stall.is_over():
            return 0
        # `time` is from before that look, so a slow handler or the GIL cannot cause a timeout.
        if stall.has_moved():
            stall.began, stall.warned = now(), False
        elif time - stall.began >= timeout:
            raise stall.timeout_error(timeout)
        if timeout == INFINITY and not stall.warned and time - stall.began >= WARN_AFTER_SECONDS:
            stall.warned = True
            warnings.warn(
                f"sdmacoll: after {WARN_AFTER_SECONDS:g} s, {stall.explain()}. It will go on "
                "waiting; set timeout= or SDMACOLL_TIMEOUT to get an error instead.",
                RuntimeWarning)
        PyErr_CheckSignals()
        poke_mpi()
        stall.check()
        time, length = now(), min(2 * length, LONGEST_REST)


cpdef enum Pace:
    STEADY
    DROWSY   # nothing moves until a peer comes, so naps grow with the wait
    WAKEFUL  # each poll moves data


cdef class Polled(Stall):
    cdef object test, find_loss
    cdef str what
    cdef Pace pace
    cdef double next_look
    cdef int sightings

    cdef double nap(self, double waited) noexcept nogil:
        if self.pace == DROWSY:
            return min(max(waited / 64, BLIND_REST), LONGEST_REST)
        return BLIND_REST if self.pace == STEADY else 0

    cdef bint is_over(self) except -1:
        return self.test()

    cdef int check(self) except -1:
        if self.find_loss is None or now() < self.next_look:
            return 0
        self.next_look = now() + LOOK_EVERY
        if (loss := self.find_loss()) is not None:
            self.sightings += 1
            if self.sightings == SIGHTINGS:
                raise loss
        return 0

    cdef str explain(self):
        return self.what


def wait_until(test, str what, timeout, find_loss=None, Pace pace=STEADY):
    """Wait for something that only MPI can see. `test` is polled, and now and then `find_loss`,
    which returns the exception to raise if the wait can never end."""
    cdef Polled stall = Polled()
    stall.test, stall.what, stall.find_loss, stall.pace = test, what, find_loss, pace
    stall.next_look = now() + FIRST_LOOK
    if not test():
        wait_patiently(stall, INFINITY if timeout is None else timeout)


def wait_request(request, str what, timeout, find_loss=None, Pace pace=STEADY):
    try:
        wait_until(request.Test, what, timeout, find_loss, pace)
    except BaseException:
        abandoned_requests.append(request)
        raise
