"""The one wait routine: spin, then poll and yield, then sleep. All the while it keeps MPI moving.

Between rests it runs Python's signal handlers, asks whether the wait can still end, and keeps the
deadline.
"""

import warnings

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from posix.time cimport nanosleep, timespec

from ..._base.native cimport arm_bell, back_off, is_armed, load_system, sleep_on, store_system, u64
from .clock cimport now
from .mpi_progress cimport advance_mpi
from .timer cimport restart, stalled_for

from ..._base import lifecycle
from ..._base.errors import TimeoutError

WARN_AFTER_SECONDS = 60.0
RAW_CALLS = (
    "A rank that makes the call on the raw communicator, such as MPI.COMM_WORLD, or in a C library "
    "never meets it.")

cdef double OWN_CORE_POLL = 30e-3   # after this, being woken adds about a thousandth to the wait
cdef double SHARED_CORE_POLL = 500e-6  # ten times what it costs to sleep and be woken
cdef double PROMPT_PEER = 20e-6     # MPI can wait this long, and so can other threads for a yield
cdef double MPI_REPLY = 5e-6        # after MPI has had work, in which an on-node peer follows up
cdef double POLL_PER_WORK = 20
cdef double LONGEST_MPI_POLL = 500e-6
cdef double MOST_URGENT = 100
cdef double LONGEST_NAP = 1e-3      # which also bounds the cost of a missed bell
cdef double OWN_CORE_NAP = 500e-6   # the first of a burst of MPI's requests waits this long
cdef double BLIND_NAP = 50e-6       # where no bell rings: for MPI or a GPU
cdef double REST = 8e-3
cdef double STALLED = 2.0           # a call that has written to its buffer then lets handlers run
cdef double FIRST_LOOK = 0.3        # for a lost rank, since asking an off-node one connects to it
cdef double LOOK_EVERY = 0.1
cdef int SIGHTINGS = 5  # a rank may have gone after doing its part, which is then still on its way

cdef u64 has_own_core = False


def set_own_core(bint has_one):
    store_system(&has_own_core, has_one)


cdef class Stall:
    """The reason for a wait."""

    cdef Sign look(self) noexcept nogil:
        return OVER if self.need.word != NULL and holds(self.need) else STILL

    cdef bint help_out(self, bint stays_awake) noexcept nogil:
        """Do a background thread's work, or hand it back. Returns whether anything moved."""
        return False

    cdef bint is_intra_node(self) noexcept nogil:
        """Whether it needs nothing from the network."""
        return False

    cdef double nap(self, double waited) noexcept nogil:
        """How long to sleep at a time where no bell rings. With 0 it only yields."""
        return BLIND_NAP

    cdef bint is_over(self) except -1:
        """For a wait that has no counter to watch."""
        return False

    cdef bint has_moved(self) noexcept:
        """Whether there was progress since the last time of asking, which restarts the clock."""
        return False

    cdef bint is_writing(self) noexcept:
        """Whether the call's receive buffer may be partly written."""
        return False

    cdef int run_handlers(self) except -1:
        """Unless they would see such a buffer."""
        return 0 if self.is_writing() else PyErr_CheckSignals()

    cdef int check(self) except -1:
        """Raise if the wait can never end. Python code would run handlers, so only that has any."""
        return 0

    cdef str explain(self):
        """What is waiting, and for whom."""
        raise NotImplementedError

    cdef object timeout_error(self, double timeout):
        return TimeoutError(
            f"timed out after {timeout:g} s: {self.explain()}. Check that every rank makes the "
            f"matching call through sdmacoll, or raise the timeout. {RAW_CALLS}")


cdef inline bint serve_mpi(Stall stall, bint is_cold) noexcept nogil:
    """Take a step. Now and then an idle one seems busy, so it takes two close together to earn
    shorter naps, and polling in proportion to their work."""
    cdef double work = advance_mpi(is_cold), time
    if work == 0:
        return False
    time = now()
    if time - work < stall.mpi_busy_at + MPI_REPLY:
        stall.polls_until = min(max(stall.polls_until, time) + MPI_REPLY + POLL_PER_WORK * work,
                                time + LONGEST_MPI_POLL)
        stall.urgency = min(2 * stall.urgency + 1, MOST_URGENT)
    stall.mpi_busy_at, stall.polls_until = time, max(stall.polls_until, time + MPI_REPLY)
    return True


cdef bint rest(Stall stall, double* moved_at, double until) noexcept nogil:
    """Wait without the GIL until the wait is over, which it returns, or the time comes."""
    cdef Bell* armed = NULL
    cdef Sign sign
    cdef bint is_early
    cdef double time, length, yielded_at = 0
    cdef double yield_gap = PROMPT_PEER * load_system(&has_own_core)
    cdef double patience = OWN_CORE_POLL if load_system(&has_own_core) else SHARED_CORE_POLL
    while True:
        sign = stall.look()
        if sign == OVER:
            return True
        time = now()
        if sign == MOVING:
            moved_at[0] = time
        if time >= until:
            return False
        if sign == MOVING or time < moved_at[0] + stall.spin_seconds:
            pause_cpu()
        elif time < moved_at[0] + patience or time < stall.polls_until:
            is_early = time < moved_at[0] + PROMPT_PEER
            if not (is_early and stall.is_intra_node()) and stall.help_out(True):
                moved_at[0] = time
            elif is_early:
                back_off()
            elif serve_mpi(stall, False):
                pass
            elif time >= max(stall.mpi_busy_at + MPI_REPLY, yielded_at + yield_gap):
                back_off()
                yielded_at = time
        elif stall.bell == NULL:
            doze(stall, stall.nap(time - moved_at[0]))
        elif armed != stall.bell:
            armed = stall.bell
            stall.help_out(False)
            arm_bell(armed)
        else:
            length = OWN_CORE_NAP if load_system(&has_own_core) else LONGEST_NAP
            length = BLIND_NAP if stall.polls else length / (1 + stall.urgency)
            doze(stall, min(length, until - time))
            armed = NULL
        if stall.bell == NULL:
            return False


cdef void doze(Stall stall, double seconds) noexcept nogil:
    """Sleep, and then see whether work has come for MPI."""
    cdef timespec length = timespec(0, <long>(seconds * 1e9))
    if seconds == 0:
        back_off()
        return
    if stall.bell == NULL:
        nanosleep(&length, NULL)
    else:
        sleep_on(stall.bell, seconds)
        if not is_armed(stall.bell):
            return
    # On a shared core, others empty the caches, so that many an idle step seems busy.
    stall.urgency *= 0.6 if load_system(&has_own_core) else 0.15
    serve_mpi(stall, True)
    if stall.bell == NULL:
        return
    # Cold caches hide a short request, but not those that follow it.
    advance_mpi(False)
    cdef double until = now() + MPI_REPLY
    while now() < until and not serve_mpi(stall, False):
        pass


cdef bint is_warning_due(StallTimer* timer) except -1:
    """Once for each stall."""
    if timer.has_warned or timer.read_at - timer.began < WARN_AFTER_SECONDS:
        return False
    timer.has_warned = True
    return True


def stall_warning(str what, str remedy="set timeout= or SDMACOLL_TIMEOUT to get"):
    return (f"sdmacoll: after {WARN_AFTER_SECONDS:g} s, {what}. It will go on waiting; {remedy} "
            "an error instead.")


cdef int wait_patiently(Stall stall, double timeout) except -1:
    cdef double time = now(), moved_at = time, stalled
    cdef bint over
    while True:
        # This is from before the look, so a slow handler or the GIL cannot cause a timeout.
        stalled = stalled_for(&stall.timer, time)
        with nogil:
            over = rest(stall, &moved_at, time + min(REST, timeout - stalled))
        if over or stall.is_over():
            return 0
        if stall.has_moved():
            restart(&stall.timer)
            stalled = stalled_for(&stall.timer, now())
        elif stalled >= timeout:
            raise stall.timeout_error(timeout)
        if timeout == INFINITY and is_warning_due(&stall.timer):
            warnings.warn(f"{stall_warning(stall.explain())} {RAW_CALLS}", RuntimeWarning)
        if stalled >= STALLED:
            PyErr_CheckSignals()
        else:
            stall.run_handlers()
        stall.check()
        time = now()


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
            return min(max(waited / 64, BLIND_NAP), LONGEST_NAP)
        return BLIND_NAP if self.pace == STEADY else 0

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
        lifecycle.keep(request)
        raise
