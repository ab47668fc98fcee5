"""Requests that MPI can wait for, and the thread that completes them."""

import logging
import sys
import threading
import time

from cpython.ref cimport Py_INCREF

from ..._base.native cimport back_off, load_system, lock_briefly, store_system, unlock
from . cimport progress_queue as lanes, request_pool as tickets, wake_heuristic as habits
from .chain cimport first, remove
from .clock cimport now
from .grequests cimport is_null, make_null
from .mpi_progress cimport drain_mpi, drain_mpi_if_due
from .progress_queue cimport Job, hold, release
from .progress_thread cimport attend, attend_briefly, await_errand, enrol, linger, rouse, withdraw
from .request_pool cimport Ticket, report_status, take_ticket
from .team cimport add_user, leave
from .timer cimport restart, stalled_for
from .wait cimport STILL, Sign, is_warning_due

from mpi4py import MPI

from ..._base import lifecycle
from ..._base.errors import Error
from ..._base.threads import is_exiting, start_thread
from . import wait
from .grequests import IS_POLLED
from .progress_thread import move_for_ever

LAST_SENDS_SECONDS = 10.0

cdef object Base = MPI.Request
cdef dict outstanding = {}  # the tasks that are not concluded, oldest first
Py_INCREF(outstanding)      # the mover goes on while the interpreter shuts down
cdef bint is_finalizing = False, is_child = False
cdef int completions_under_way = 0
cdef double last_warning = 0
cdef Ticket own_ticket = None  # the completer's, which has no task


cdef int open_request(Task task, u64 nbytes) except -1:
    """Call it before the task joins its lane, from a call that has entered the lane's team."""
    if unstarted and not sys.is_finalizing():
        start_threads()
    cdef Ticket ticket = take_ticket(task)
    task.job.has_request, task.job.task = True, <void*>task
    outstanding[task] = ticket
    add_user(task.lane.team)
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


cdef object deliver(Task task):
    """Unpack, even if a signal handler raises meanwhile. Returns what that raised."""
    interruption = None
    for _ in range(3):
        try:
            task.deliver()
            return interruption
        except BaseException as error:
            interruption = interruption or error
    task.error = interruption
    return None


cdef int conclude(Task task) except -1:
    cdef Lane lane = task.lane
    interruption = deliver(task)
    try:
        task.conclude()
    finally:
        withdraw(lane)
        del outstanding[task]
        leave(lane.team)
        if lane.closing is not None and not lane.requests:
            lane.team.close(lane.closing)
    if interruption is not None:
        raise interruption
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
                ticket.log_error("a call that nobody waits for")
                ticket.recycle()
    return 0


cdef int drive_for_mpi(Ticket ticket, bint patiently) except -1:
    """From inside MPI's own Wait or Test, which calls again until the request is complete."""
    cdef Task task = ticket.task
    if task is None:  # the completer's own
        return complete_finished()
    if ticket.is_claimed:
        with nogil:
            back_off()
        return 0
    habits.note_retirement(False)
    if attend_briefly(task, patiently):
        complete_finished()
    elif patiently:
        if load_system(&task.lane.suspect):  # MPI's lock may be keeping the completer from it
            examine_suspects()
        warn_if_stuck(task)
    return step_back(task.lane)


cdef int warn_if_stuck(Task task) except -1:
    """Nothing can be raised through MPI's wait, so it is logged, for one request of the many."""
    global last_warning
    if task.has_moved():
        restart(&task.timer)
    stalled_for(&task.timer, now())
    _mapped = task.lane.team.segment
    if (is_warning_due(&task.timer) and last_warning < task.timer.began
            and not load_system(&task.job.done)):
        last_warning = now()
        warning = wait.stall_warning(f"in one of MPI's waits, {task.explain()}",
                                     "with a timeout, the request's own Wait gives")
        logging.getLogger("sdmacoll").warning(f"{warning} {wait.RAW_CALLS}")
    return 0


cdef bint is_overdue(Lane lane) noexcept:
    hold(lane)
    cdef bint answer = load_system(&lane.moves) == lane.moves_seen and (
        stalled_for(&lane.background_timer, now()) >= lane.team.timeout)
    release(lane)
    return answer


cdef int examine_suspects() except -1:
    cdef Task task
    cdef Lane lane
    suspects = [task for task in outstanding if load_system(&task.lane.suspect)]
    for task in suspects:
        lane = task.lane
        if load_system(&task.job.done):
            continue
        _mapped = lane.team.segment
        task.check()
        if lane.has_deadline and not load_system(&task.job.done) and is_overdue(lane):
            task.abort(task.timeout_error(lane.team.timeout))
    for task in suspects:
        store_system(&task.lane.suspect, False)
    return 0


cdef int complete_from_a_poll() except -1:
    """grequests.pyx says why."""
    global completions_under_way, own_ticket
    if is_finalizing:
        return 0
    completions_under_way += 1
    try:
        own_ticket = own_ticket or Ticket()
        own_ticket.handle.Test()
    finally:
        completions_under_way -= 1
    return 0


def complete_for_ever():
    while True:
        with nogil:
            await_errand()
        try:
            examine_suspects()
            complete_from_a_poll() if IS_POLLED else complete_finished()
        except BaseException:
            logging.getLogger("sdmacoll").exception("completing a request failed")


cdef int start_threads() except -1:
    with starting:
        while unstarted:
            try:
                start_thread(*unstarted[-1])
            except Error:
                if not is_exiting():  # or else the program's own waits must do
                    raise
            unstarted.pop()
    return 0


cdef object starting = threading.Lock()
cdef list unstarted = [(complete_for_ever, "completer"), (move_for_ever, "mover")]


cdef Task task_of(request):
    """None for a request that is null by now, or that was made from a handle."""
    if is_null(request):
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
        make_null(request)
        if status is not None:
            report_status(task, status)
        if not ticket.is_claimed:
            claim(task)
            try:
                conclude(task)
            finally:
                ticket.recycle()
            step_back(task.lane)
            drain_mpi_if_due()
    if task.error is not None:
        raise task.error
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
    _mapped = task.lane.team.segment  # another thread may finish the task and close the team
    with nogil:
        sign = task.look()
        if sign == STILL and task.lane.team.spins == 0:
            back_off()
    if sign == STILL:
        drain_mpi()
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

    def Get_status(self, status=None):
        """Like Test, but the request stays."""
        cdef Task task = task_of(self)
        if task is not None and poll(task):
            complete_from_a_poll() if IS_POLLED else complete_finished()
        return Base.Get_status(self, status)

    def get_status(self, status=None):
        """The same as Get_status."""
        return self.Get_status(status)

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
        if task is None:
            return Base.Free(self)
        if (<Ticket>task.ticket).is_claimed:
            (<Ticket>task.ticket).log_error("a request that was freed")
            return Base.Free(self)
        (<Ticket>task.ticket).is_freed = True
        make_null(self)


Request = type(
    "Request", (Methods, Base),
    {"__module__": "sdmacoll", "__slots__": ("_task",),
     "__doc__": "The request of a nonblocking call."})


def _finish_freed_sends():
    """MPI delivers a send whose request was freed, even if the program ends at once."""
    cdef Task task
    deadline = now() + LAST_SENDS_SECONDS
    if is_child or lifecycle.failure():
        return
    for task, ticket in list(outstanding.items()):
        while (task.is_send and (<Ticket>ticket).is_freed and task.ticket is ticket
               and not load_system(&task.job.done) and now() < deadline):
            time.sleep(1e-3)


def _before_finalize():
    global is_finalizing
    _finish_freed_sends()
    is_finalizing = True
    while completions_under_way:
        time.sleep(1e-4)


def _forget_parent():
    global completions_under_way, is_child
    completions_under_way, is_child = 0, True


tickets.drive = drive_for_mpi
lifecycle.at_exit(_finish_freed_sends)
lifecycle.at_finalize(_before_finalize)
lifecycle.after_fork(_forget_parent)
