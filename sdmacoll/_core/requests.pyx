"""Requests that MPI can wait for, and the thread that completes them.

Each is an MPI generalised request. Starting, completing and freeing one costs several small calls,
so a request's own Wait leaves it unfinished, and keeps it for the next.
"""

import logging
import os
import threading
import time

cimport cython
from cpython.ref cimport Py_INCREF
from libc.string cimport memcmp, memcpy

from .._base.native cimport back_off, load_system, lock_briefly, store_system, unlock
from . cimport habits, lane as lanes
from .chain cimport first, remove
from .lane cimport Job
from .mover cimport attend, await_errand, enrol, linger, rouse, withdraw
from .team cimport leave
from .wait cimport STILL, Sign, now, poke_mpi

from mpi4py import MPI

from .._base.errors import Error
from .._base.threads import start_thread
from .mover import move_for_ever
from .team import finalize_hooks

cdef object log = logging.getLogger("sdmacoll")
cdef object Base = MPI.Request, NULL_REQUEST = MPI.REQUEST_NULL
cdef size_t HANDLE_AT = MPI._addressof(NULL_REQUEST) - id(NULL_REQUEST)
cdef size_t HANDLE_BYTES = MPI._sizeof(NULL_REQUEST)

cdef dict outstanding = {}  # the tasks that are not concluded, oldest first
Py_INCREF(outstanding)      # the mover goes on while the interpreter shuts down
cdef list spare_tickets = []
cdef bint is_finalizing = False, is_child = False
cdef int completions_under_way = 0


cdef inline char* handle_of(request) noexcept:
    return <char*><void*>request + HANDLE_AT


@cython.final
cdef class Ticket:
    """A started generalised request."""

    cdef object handle
    cdef Task task
    cdef bint is_claimed    # someone is concluding the task, and will then complete the handle
    cdef bint is_freed      # the program has let go of the handle
    cdef bint is_explained  # the task's error has been raised or logged

    def __init__(self):
        self.handle = MPI.Grequest.Start(self.on_query, self.on_free, self.on_cancel)

    def on_query(self, status):
        self.task.describe(status)
        if self.task.error is not None and not self.is_explained:
            log.error("a request failed with %s: %s", type(self.task.error).__name__,
                      self.task.error)
            raise MPI.Exception(getattr(self.task.error, "error_class", MPI.ERR_OTHER))

    def on_free(self):
        if not self.is_explained:
            habits.note_retirement(True)
        self.task.ticket = None

    def on_cancel(self, completed):
        self.task.cancel()

    cdef void recycle(self) noexcept:
        self.task.ticket = None
        self.task = None
        self.is_claimed = self.is_freed = False
        spare_tickets.append(self)


cdef int open_request(Task task, u64 nbytes) except -1:
    """Call it before the task joins its lane, from a call that has entered the lane's team."""
    if unstarted:
        start_threads()
    cdef Ticket ticket = <Ticket>spare_tickets.pop() if spare_tickets else Ticket()
    ticket.task, task.ticket = task, ticket
    task.job.has_request, task.job.task = True, <void*>task
    outstanding[task] = ticket
    task.lane.team.users += 1
    return enrol(task.lane, nbytes)


cdef object hand_over(Task task):
    """The request of a task that has joined its lane."""
    request = Request((<Ticket>task.ticket).handle)
    request._task = task
    habits.note_start()
    if habits.should_linger():
        habits.note_linger(linger(task.lane))
    step_back(task.lane)
    return request


cdef int detach(Task task) except -1:
    """In place of hand_over, for a task that nobody will wait for."""
    (<Ticket>task.ticket).is_freed = True
    return step_back(task.lane)


cdef int step_back(Lane lane) except -1:
    """The caller has driven the lane, and returns to the program."""
    if habits.mpi_retires():
        complete_finished()
    if lane.requests:
        rouse(lane)
    return 0


cdef void claim(Task task) noexcept:
    (<Ticket>outstanding[task]).is_claimed = True
    lock_briefly(&lanes.finished_lock)
    remove(&task.job.node)
    unlock(&lanes.finished_lock)


cdef int conclude(Task task) except -1:
    cdef Lane lane = task.lane
    try:
        task.conclude()
    except Exception as error:
        task.error = task.error or error
    finally:
        withdraw(lane)
        del outstanding[task]
        leave(lane.team)
        if lane.closing is not None and not lane.requests:
            lane.team.close(lane.closing)
    return 0


cdef int complete_finished() except -1:
    global completions_under_way
    cdef Task task
    cdef Ticket ticket
    cdef Job* job
    while not is_finalizing:
        lock_briefly(&lanes.finished_lock)
        job = <Job*>first(&lanes.finished)
        unlock(&lanes.finished_lock)
        if job == NULL:
            break
        task = <Task>job.task
        ticket = outstanding[task]
        claim(task)
        completions_under_way += 1
        try:
            conclude(task)
        finally:
            if not ticket.is_freed:
                ticket.handle.Complete()
            completions_under_way -= 1
        if ticket.is_freed:
            if task.error is not None:
                log.error("a call that nobody waits for failed with %r", task.error)
            ticket.recycle()
    return 0


cdef int examine_suspects() except -1:
    cdef Task task
    cdef Lane lane
    suspects = [task for task in outstanding if load_system(&task.lane.suspect)]
    for task in suspects:
        lane = task.lane
        if load_system(&task.job.done):
            continue
        task.check()
        if lane.has_deadline and not load_system(&task.job.done) and (
                0 < lane.still_since <= now() - lane.team.timeout
                and load_system(&lane.moves) == lane.moves_seen):
            task.abort(task.timeout_error(lane.team.timeout))
    for task in suspects:
        store_system(&task.lane.suspect, False)
    return 0


def complete_for_ever():
    while True:
        with nogil:
            await_errand()
        try:
            examine_suspects()
            complete_finished()
        except Exception:
            log.exception("completing a request failed")


cdef int start_threads() except -1:
    with starting:
        while unstarted:
            start_thread(*unstarted[-1])
            unstarted.pop()
    return 0


cdef object starting = threading.Lock()
cdef list unstarted = [(complete_for_ever, "completer"), (move_for_ever, "mover")]


cdef Task task_of(request):
    """None for a request that is null by now, or that was made from a handle."""
    if memcmp(handle_of(request), handle_of(NULL_REQUEST), HANDLE_BYTES) == 0:
        return None
    cdef Task task = getattr(request, "_task", None)
    if task is not None and is_child:
        task.lane.team.refuse()
    return task


cdef int retire(request, Task task, status) except -1:
    """The task is done."""
    cdef Ticket ticket = task.ticket
    if ticket is None:
        raise Error("another thread has finished this request; only one may wait for it")
    if ticket.is_claimed and not is_finalizing:
        ticket.is_explained = True
        Base.Wait(request, status)
    else:
        memcpy(handle_of(request), handle_of(NULL_REQUEST), HANDLE_BYTES)
        if not ticket.is_claimed:
            claim(task)
            conclude(task)
            ticket.recycle()
            step_back(task.lane)
        report_status(task, status)
    if task.error is not None:
        raise task.error
    return 0


cdef int report_status(Task task, status) except -1:
    if status is not None:
        status.source, status.tag, status.count = MPI.ANY_SOURCE, MPI.ANY_TAG, 0
        status.cancelled = False
        task.describe(status)
    return 0


cdef int check_status(status) except -1:
    if status is not None and not isinstance(status, MPI.Status):
        raise TypeError(f"status must be an MPI.Status or None, not {type(status).__name__}")
    return 0


cdef bint poll(Task task) except -1:
    """Drive the lane once, and say whether the task is done."""
    cdef Sign sign
    if load_system(&task.job.done):
        return True
    with nogil:
        sign = task.look()
        if sign == STILL and task.lane.team.spins == 0:
            back_off()
    if sign == STILL:
        poke_mpi()
        if load_system(&task.lane.halted) or task.lane.team.refusal is not None:
            task.check()
    if load_system(&task.job.done):
        return True
    step_back(task.lane)
    return False


cdef class Methods:
    """The class has no fields, so it mixes with MPI.Request, whose size depends on the MPI."""

    def Wait(self, status=None):
        """Wait for the operation to complete, taking it further meanwhile."""
        cdef Task task = task_of(self)
        if task is None:
            return Base.Wait(self, status)
        check_status(status)
        habits.note_retirement(False)
        try:
            attend(task)
        except BaseException:
            step_back(task.lane)
            raise
        retire(self, task, status)
        return True

    def Test(self, status=None):
        """Take the operation further, and say whether it is complete."""
        cdef Task task = task_of(self)
        if task is None:
            return Base.Test(self, status)
        check_status(status)
        if not poll(task):
            return False
        habits.note_retirement(False)
        retire(self, task, status)
        return True

    def wait(self, status=None):
        """The same as Wait, but it returns None."""
        self.Wait(status)

    def test(self, status=None):
        """The same as Test, but it returns (flag, None)."""
        return self.Test(status), None

    def Cancel(self):
        """Take back a receive that has not been matched."""
        cdef Task task = task_of(self)
        if task is None:
            return Base.Cancel(self)
        task.cancel()
        step_back(task.lane)

    def cancel(self):
        """The same as Cancel."""
        self.Cancel()

    def Free(self):
        """Let go of the request. The operation goes on."""
        cdef Task task = task_of(self)
        if task is None or (<Ticket>task.ticket).is_claimed:
            return Base.Free(self)
        (<Ticket>task.ticket).is_freed = True
        memcpy(handle_of(self), handle_of(NULL_REQUEST), HANDLE_BYTES)


cdef object Request = type(
    "Request", (Methods, Base),
    {"__module__": "sdmacoll", "__slots__": ("_task",),
     "__doc__": "The request of a nonblocking call."})


def _before_finalize():
    global is_finalizing
    is_finalizing = True
    while completions_under_way:
        time.sleep(1e-4)


def _forget_parent():
    global completions_under_way, is_child
    completions_under_way, is_child = 0, True


finalize_hooks.append(_before_finalize)
os.register_at_fork(after_in_child=_forget_parent)
