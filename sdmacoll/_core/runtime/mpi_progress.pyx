"""Gives MPI the progress that it would have had from its own collectives.

A step asks for the status of a request that never completes. Unlike a probe, that needs no
communicator, and does not search the unexpected messages. It moves about one fragment or RMA
request, and no MPI says whether it did. So a step counts as busy if it took several times as long
as an idle one. A wrong guess costs a little time, and never a result.
"""

from cpython.pylifecycle cimport Py_AtExit
from libc.stdint cimport uintptr_t
from posix.resource cimport getrusage, rusage

from ..._base.native cimport back_off, load_system, store_system
from ..._transport.net cimport networks
from .clock cimport now
from .fences cimport SEQ_CST, full_fence

from mpi4py import MPI

from ..._base import lifecycle
from ..._base.blocking import running_calls
from ..._base.mpi_library import address_in_mpi, mpich_throttle


cdef extern from "Python.h":
    Py_ssize_t size_of "PySet_GET_SIZE"(void* items) noexcept nogil

cdef extern from "<sys/resource.h>" nogil:
    const int RUSAGE_THREAD

cdef extern from * nogil:
    u64 add_to "__atomic_add_fetch"(u64* word, long long amount, int order) noexcept

# A handle is an int or a pointer, and travels in the same register either way.
ctypedef int (*GetStatus)(uintptr_t request, int* flag, void* status) noexcept nogil
ctypedef int (*WriteVariable)(void* variable, const int* value) noexcept nogil


# These are multiples of an idle step's time.
cdef double BUSY_IN_DRAIN = 1.6  # a short message takes little longer than none
cdef double BUSY = 2
cdef double BUSY_IF_COLD = 4     # of the median after a sleep
cdef double LONGEST_GAP = 16     # so that drains take a small part of the time

cdef enum:
    FORGETTING = 14  # a step raises `idle` by 2**-14, so that it follows an MPI that slows down
    EARNED = 4       # further steps of a drain, by each busy one
    MOST_AHEAD = 32
    MOST_DRAINED = 256
    LEAST_WORK = 48_000  # picoseconds: no message takes less, and the clock is coarse

cdef double MEDIAN_STEP = 1.05  # by which each step after a sleep moves `cold` towards itself
cdef double LEAST_SWITCH = 500e-9  # for less, asking about one would only slow the next step
cdef double CALIBRATION = 100e-6
cdef double LONGEST_STOP = 1.0

cdef GetStatus get_status = <GetStatus><size_t>address_in_mpi("MPI_Request_get_status")
cdef WriteVariable write_variable = <WriteVariable><size_t>address_in_mpi("MPI_T_cvar_write")
# Open MPI's and MPICH's switches for yielding in an idle step, if they are on.
cdef char* yields = NULL
cdef void* throttle = NULL
cdef object request = None
cdef uintptr_t handle = 0
cdef object set_ups = running_calls
cdef u64 is_open = False
# Threads may lose each other's updates of these, which only spoils a guess.
cdef u64 idle = 1 << 40  # picoseconds
cdef u64 cold = 300_000  # the median after a sleep, when even an idle step misses the caches
cdef u64 preemptions = 0
cdef double ticks_per_picosecond = 0


cdef inline void let_mpi_yield(int may) noexcept nogil:
    """An idle step that yields would seem the busy one."""
    if yields != NULL:
        yields[0] = may
    elif throttle != NULL:
        write_variable(throttle, &may)


cdef double take_step(double times_idle, bint is_cold=False) noexcept nogil:
    """Returns the seconds that it took beyond so many idle steps, or 0."""
    cdef u64 status[8]
    cdef u64 took = 0, usual = load_system(&idle)
    cdef int flag
    cdef double start
    # This comes before the look at is_open, as `close` has it the other way.
    cdef bint is_alone = add_to(&networks.mpi_callers, 1, SEQ_CST) == 1
    # A set-up's thread that is in MPI makes progress itself, and could hold a step up.
    if load_system(&is_open) and size_of(<void*>set_ups) == 0:
        let_mpi_yield(False)
        start = now()
        get_status(handle, &flag, status)
        took = max(<u64>((now() - start) * 1e12), <u64>1 << FORGETTING)
        let_mpi_yield(True)
    # Open MPI skips most of a step while another thread is in one.
    if add_to(&networks.mpi_callers, -1, SEQ_CST) == 0 and is_alone and took:
        store_system(&idle, min(took, usual + (usual >> FORGETTING)))
    if is_cold and took:
        usual = load_system(&cold)
        store_system(&cold, <u64>(usual * MEDIAN_STEP if took > usual else usual / MEDIAN_STEP))
    return max(took - max(times_idle * usual, <double>usual + LEAST_WORK), 0.0) * 1e-12


cdef bint was_preempted() noexcept nogil:
    """Since the last time of asking."""
    cdef rusage usage
    cdef u64 before = load_system(&preemptions)
    getrusage(RUSAGE_THREAD, &usage)
    store_system(&preemptions, usage.ru_nivcsw)
    return <u64>usage.ru_nivcsw != before


cdef double advance_mpi(bint is_cold) noexcept nogil:
    """Take one step, and return how many seconds of work MPI seems to have had."""
    cdef double work = take_step(BUSY_IF_COLD if is_cold else BUSY, is_cold)
    return 0 if work > LEAST_SWITCH and was_preempted() else work


cdef void drain_mpi() noexcept:
    """Take steps until MPI seems to have no more work."""
    cdef int left, taken = 0
    if request is None:
        return
    with nogil:  # a thread that holds MPI's lock may be in a callback, waiting for the GIL
        left = 3 if take_step(2 * BUSY_IN_DRAIN) else 0
        while left and taken < MOST_DRAINED:
            taken += 1
            left += EARNED if take_step(BUSY_IN_DRAIN) else -1
            left = min(left, <int>MOST_AHEAD)
    pacing.called_at = pacing.drained_at = ticks()
    pacing.longest_gap = <u64>(LONGEST_GAP * ticks_per_picosecond * load_system(&idle))


cdef void close() noexcept nogil:
    """MPI is about to be finalized, and a daemon thread may still be waiting."""
    cdef double until = now() + LONGEST_STOP
    store_system(&is_open, False)
    full_fence()
    while load_system(&networks.mpi_callers) and now() < until:
        back_off()


def start():
    global handle, request, throttle, ticks_per_picosecond, yields
    cdef char* setting = <char*><size_t>address_in_mpi("opal_progress_yield_when_idle")
    if setting != NULL and setting[0]:
        yields = setting
    throttle = <void*><size_t>mpich_throttle()
    cdef double began = now()
    cdef u64 first = ticks()
    request = MPI.Grequest.Start(None, None, None)
    handle = request.handle
    while now() < began + CALIBRATION:
        pass
    ticks_per_picosecond = (ticks() - first) * 1e-12 / (now() - began)
    store_system(&is_open, True)
    Py_AtExit(close)  # registered after mpi4py's hook, so it runs first


def stop():
    global request
    with nogil:
        close()
    ended, request = request, None
    ended.Complete()
    ended.Free()


def _forget_parent():
    global request
    request = None
    store_system(&is_open, False)
    store_system(&networks.mpi_callers, 0)


lifecycle.after_fork(_forget_parent)
