from ..._base.native cimport Bell, Lock, ring_bell, store_system, try_lock, u64, unlock
from .chain cimport Node, remove
from .executor cimport GIL_FREE_BYTES, Executor
from .team cimport enter
from .timer cimport StallTimer
from .wait cimport Stall


# The part of a task that code without the GIL sees.
cdef struct Job:
    Node node          # in one of its lane's lists, and then in the list of finished requests
    u64 done           # stored last: the job may be freed from then on
    bint has_request
    u64 finished_in    # the mover's tick
    void* task


cdef class Lane(Executor):
    cdef Lock lock         # guards the work; whoever holds it never waits for the GIL
    cdef Bell unlocked
    cdef u64 attendants    # threads that drive it or want its lock, for whom the mover stands back
    cdef u64 moves         # grows with any progress
    cdef bint has_more     # when last driven, it could have gone on at once
    cdef u64 halted        # it met a fault, and does nothing more
    cdef bint has_deadline  # the timeout applies even while nobody waits
    cdef int requests      # tasks with a request that are not concluded
    cdef u64 largest       # the bytes of the largest of those
    cdef bint left_to_tick  # it has work, for which the mover was not woken
    cdef str closing       # the reason, once it is to close after those

    # The mover's notes.
    cdef Bell* watched
    cdef u64 moves_seen
    cdef StallTimer background_timer
    cdef double inspected
    cdef u64 suspect

    cdef bint advance(self, u64 most) noexcept nogil
    cdef void seize(self) noexcept
    cdef void note_closing(self) noexcept
    cdef int refuse(self) except -1


cdef class Task(Stall):
    cdef Lane lane
    cdef Job* job
    cdef object error
    cdef object ticket  # while it has a request that is not retired
    cdef bint is_send
    cdef u64 lane_moves, own_moves

    cdef u64 progress(self) noexcept
    cdef object trouble(self)
    cdef bint can_take_back(self) noexcept
    cdef int fail_lane(self, error) except -1
    cdef void unlink(self) noexcept
    cdef int abort(self, error) except -1
    cdef int cancel(self) except -1
    cdef int deliver(self) except -1
    cdef int conclude(self) except -1
    cdef int describe(self, status) except -1


cdef Node finished
cdef Lock finished_lock
cdef u64 tick

cdef void report(Job* job) noexcept nogil


cdef inline int admit(Lane lane) except -1:
    """Enter the lane's team, for a new call."""
    if lane.closing is not None:
        lane.refuse()
    return enter(lane.team)


cdef inline void finish(Job* job) noexcept nogil:
    remove(&job.node)
    if job.has_request:
        report(job)
    else:
        store_system(&job.done, True)


cdef inline void release(Lane lane) noexcept nogil:
    unlock(&lane.lock)
    ring_bell(&lane.unlocked)


cdef inline void hold(Lane lane) noexcept:
    if not try_lock(&lane.lock):
        lane.seize()


cdef inline bint drive(Lane lane, u64 most) noexcept nogil:
    """With the lock held. Returns whether more could be done now."""
    lane.has_more = lane.advance(most)
    return lane.has_more


cdef inline bint drive_lightly(Lane lane) noexcept nogil:
    """Do what takes little time, if the lane is free. Returns whether more could be done now."""
    if not try_lock(&lane.lock):
        return False
    cdef bint more = drive(lane, GIL_FREE_BYTES)
    release(lane)
    return more
