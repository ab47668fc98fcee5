from ..._base.native cimport Bell, Lock, ring_bell, store_system, try_lock, u64, unlock
from .chain cimport Node, remove
from .executor cimport GIL_FREE_BYTES, Executor
from .team cimport enter
from .timer cimport StallTimer
from .wait cimport Stall


# The part of a task that code without the GIL sees.
cdef struct Job:
    Node node          # in one of its queue's lists, and then in the list of finished requests
    u64 done           # stored last: the job may be freed from then on
    bint has_request
    u64 finished_in    # the progress thread's tick
    void* task


cdef class ProgressQueue(Executor):
    cdef Lock lock         # guards the work; whoever holds it never waits for the GIL
    cdef Bell unlocked
    cdef u64 pollers    # threads that drive it or want its lock, which the progress thread lets be
    cdef u64 moves         # grows with any progress
    cdef bint has_more     # when last driven, it could have gone on at once
    cdef u64 halted        # it met a fault, and does nothing more
    cdef bint has_deadline  # the timeout applies even while nobody waits
    cdef int requests      # tasks with a request that are not concluded
    cdef u64 largest       # the bytes of the largest of those
    cdef bint left_to_tick  # it has work, for which the progress thread was not woken
    cdef str closing       # the reason, once it is to close after those

    # The progress thread's notes.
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
    cdef ProgressQueue queue
    cdef Job* job
    cdef object error
    cdef object grequest  # while it has a request that is not retired
    cdef bint is_send
    cdef u64 queue_moves, own_moves

    cdef u64 progress(self) noexcept
    cdef object trouble(self)
    cdef bint can_take_back(self) noexcept
    cdef int fail_queue(self, error) except -1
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


cdef inline int admit(ProgressQueue queue) except -1:
    """Enter the queue's team, for a new call."""
    if queue.closing is not None:
        queue.refuse()
    return enter(queue.team)


cdef inline void finish(Job* job) noexcept nogil:
    remove(&job.node)
    if job.has_request:
        report(job)
    else:
        store_system(&job.done, True)


cdef inline void release(ProgressQueue queue) noexcept nogil:
    unlock(&queue.lock)
    ring_bell(&queue.unlocked)


cdef inline void hold(ProgressQueue queue) noexcept:
    if not try_lock(&queue.lock):
        queue.seize()


cdef inline bint drive(ProgressQueue queue, u64 most) noexcept nogil:
    """With the lock held. Returns whether more could be done now."""
    queue.has_more = queue.advance(most)
    return queue.has_more


cdef inline bint drive_lightly(ProgressQueue queue) noexcept nogil:
    """Do what takes little time, if the queue is free. Returns whether more could be done now."""
    if not try_lock(&queue.lock):
        return False
    cdef bint more = drive(queue, GIL_FREE_BYTES)
    release(queue)
    return more
