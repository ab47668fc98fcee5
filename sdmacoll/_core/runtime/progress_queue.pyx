"""Work that any thread can take further: a communicator's collectives, or its messages.

A queue holds tasks. A thread that waits for a task drives its queue, and the progress thread drives
the queues that nobody attends. Driving needs no GIL. Whatever does is put off until the task is
concluded.
"""

from ..._base.mpi_lock cimport yield_mpi_lock
from ..._base.native cimport (
    arm_bell, back_off, is_held, kWhole, load_system, lock_briefly, sleep_on)
from .chain cimport append, clear
from .wait cimport MOVING, OVER, STILL, Sign

from ..._base.errors import Error

cdef double LOCK_NAP = 200e-6

clear(&finished)


cdef void report(Job* job) noexcept nogil:
    lock_briefly(&finished_lock)
    append(&finished, &job.node)
    job.finished_in = load_system(&tick)
    store_system(&job.done, True)
    unlock(&finished_lock)


cdef class ProgressQueue(Executor):
    cdef bint advance(self, u64 most) noexcept nogil:
        """With the lock held, do what can be done without waiting, or some of it, but no
        copy of `most` bytes or more. Returns whether more could be done now. Sets `bell`, to NULL
        if there is no work."""
        return False

    cdef void seize(self) noexcept:
        """Take the lock, without keeping the GIL from others meanwhile."""
        store_system(&self.pollers, self.pollers + 1)
        while not try_lock(&self.lock):
            with nogil:
                back_off()
                arm_bell(&self.unlocked)
                if is_held(&self.lock) and not yield_mpi_lock():
                    sleep_on(&self.unlocked, LOCK_NAP)
        store_system(&self.pollers, self.pollers - 1)

    cdef int refuse(self) except -1:
        if self.team.refusal is None:
            raise Error(f"the {self.team.noun} is closed: this rank {self.closing}")
        return self.team.refuse()

    cdef void note_closing(self) noexcept:
        """It will start no more tasks."""

    def close(self, str reason, bint orderly):
        """As in MPI, requests outlive the freeing of their communicator."""
        if orderly and self.requests:
            self.closing = self.closing or reason
            self.note_closing()
        else:
            self.team.close(reason, orderly)


cdef class Task(Stall):
    """One call in a queue, and the wait for it."""

    cdef Sign look(self) noexcept nogil:
        if load_system(&self.job.done):
            return OVER
        if not try_lock(&self.queue.lock):
            self.bell = &self.queue.unlocked
            yield_mpi_lock()
            return STILL
        cdef bint more = drive(self.queue, kWhole) or self.queue.moves != self.queue_moves
        self.queue_moves, self.polls = self.queue.moves, self.queue.polls
        self.bell = self.queue.bell if self.queue.bell != NULL else &self.queue.unlocked
        release(self.queue)
        if load_system(&self.job.done):
            return OVER
        return MOVING if more else STILL

    cdef bint help_out(self, bint stays_awake) noexcept nogil:
        return self.queue.team.help_out(stays_awake)

    cdef bint is_intra_node(self) noexcept nogil:
        return self.queue.is_intra_node()

    cdef bint has_moved(self) noexcept:
        cdef u64 before = self.own_moves
        self.own_moves = self.progress()
        return self.own_moves != before

    cdef int check(self) except -1:
        if not load_system(&self.job.done) and (error := self.trouble()) is not None:
            self.abort(error)
        return 0

    cdef int abort(self, error) except -1:
        """End the task with an error, unless it is done."""
        hold(self.queue)
        cdef bint harmless = self.job.done or self.can_take_back()
        if not harmless:
            store_system(&self.queue.halted, True)
            release(self.queue)
            self.fail_queue(error)
            hold(self.queue)
        if not self.job.done:
            self.error = error
            self.unlink()
        release(self.queue)
        return 0

    cdef void unlink(self) noexcept:
        finish(self.job)

    cdef u64 progress(self) noexcept:
        """A number that changes whenever the task comes closer to its end."""
        return load_system(&self.queue.moves)

    cdef object trouble(self):
        """The exception that it must end with, or None."""
        raise NotImplementedError

    cdef bint can_take_back(self) noexcept:
        """With the lock held: whether dropping it would leave the queue in step with its peers."""
        return False

    cdef int fail_queue(self, error) except -1:
        raise NotImplementedError

    cdef int cancel(self) except -1:
        raise NotImplementedError

    cdef int deliver(self) except -1:
        """Once it is done: unpack what it received. Repeating that is harmless."""
        raise NotImplementedError

    cdef int conclude(self) except -1:
        """After that: count, and let go of the buffers."""
        raise NotImplementedError

    cdef int describe(self, status) except -1:
        """Fill an MPI.Status, which starts as the empty one."""
        return 0
