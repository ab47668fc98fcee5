"""Requests that MPI can wait for, and the thread that completes them."""

import logging
import sys
import threading
import time

from cpython.ref cimport Py_INCREF

from ..._base.native cimport back_off, load_system, lock_briefly, store_system, unlock
from . cimport progress_queue as queues, request_pool, wake_heuristic
from .chain cimport first, remove
from .clock cimport now
from .grequests cimport is_null, make_null
from .mpi_progress cimport drain_mpi, drain_mpi_if_due
from .progress_queue cimport Job, hold, release
from .progress_thread cimport (
    await_event, busy_poll, enrol, progress_briefly, progress_inline, wake, withdraw)
from .request_pool cimport PooledRequest, report_status, take_grequest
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
Py_INCREF(outstanding)      # the progress thread goes on while the interpreter shuts down
cdef bint is_finalizing = False, is_child = False
cdef int completions_under_way = 0
cdef double last_warning = 0
cdef PooledRequest own_grequest = None  # the completion thread's, which has no task


cdef int open_request(Task task, u64 nbytes) except -1:
    """Call it before the task joins its queue, from a call that has entered the queue's team."""
    if unstarted and not sys.is_finalizing():
        start_threads()
    cdef PooledRequest grequest = take_grequest(task)
    task.job.has_request, task.job.task = True, <void*>task
    outstanding[task] = grequest
    add_user(task.queue.team)
    return enrol(task.queue, nbytes)


cdef object hand_over(Task task):
    """The request of a task that has joined its queue."""
    request = Request((<PooledRequest>task.grequest).handle)
    request._task = task
    wake_heuristic.note_start()
    if wake_heuristic.should_busy_poll():
        wake_heuristic.note_busy_poll(busy_poll(task.queue))
    step_back(task.queue)
    return request


cdef int detach(Task task) except -1:
    """In place of hand_over, for a task that nobody will wait for."""
    (<PooledRequest>task.grequest).is_freed = True
    return step_back(task.queue)


cdef int step_back(ProgressQueue queue) except -1:
    """The caller has driven the queue, and returns to the program."""
    if wake_heuristic.mpi_retires():
        complete_finished()
    if queue.requests:
        wake(queue)
    return 0


cdef void claim(Task task) noexcept:
    (<PooledRequest>outstanding[task]).is_claimed = True
    lock_briefly(&queues.finished_lock)
    remove(&task.job.node)
    unlock(&queues.finished_lock)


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
    cdef ProgressQueue queue = task.queue
    interruption = deliver(task)
    try:
        task.conclude()
    finally:
        withdraw(queue)
        del outstanding[task]
        leave(queue.team)
        if queue.closing is not None and not queue.requests:
            queue.team.close(queue.closing)
    if interruption is not None:
        raise interruption
    return 0


cdef int complete_finished() except -1:
    global completions_under_way
    cdef Task task
    cdef PooledRequest grequest
    cdef Job* job
    while not is_finalizing:
        lock_briefly(&queues.finished_lock)
        job = <Job*>first(&queues.finished)
        unlock(&queues.finished_lock)
        if job == NULL:
            break
        task = <Task>job.task
        grequest = outstanding[task]
        claim(task)
        completions_under_way += 1
        try:
            conclude(task)
        finally:
            if not grequest.is_freed:
                grequest.handle.Complete()
            completions_under_way -= 1
            if grequest.is_freed:
                grequest.log_error("a call that nobody waits for")
                grequest.recycle()
    return 0


cdef int drive_for_mpi(PooledRequest grequest, bint patiently) except -1:
    """From inside MPI's own Wait or Test, which calls again until the request is complete."""
    cdef Task task = grequest.task
    if task is None:  # the completion thread's own
        return complete_finished()
    if grequest.is_claimed:
        with nogil:
            back_off()
        return 0
    wake_heuristic.note_retirement(False)
    if progress_briefly(task, patiently):
        complete_finished()
    elif patiently:
        if load_system(&task.queue.suspect):  # MPI's lock may be holding the completion thread up
            examine_suspects()
        warn_if_stuck(task)
    return step_back(task.queue)


cdef int warn_if_stuck(Task task) except -1:
    """Nothing can be raised through MPI's wait, so it is logged, for one request of the many."""
    global last_warning
    if task.has_moved():
        restart(&task.timer)
    stalled_for(&task.timer, now())
    _mapped = task.queue.team.segment
    if (is_warning_due(&task.timer) and last_warning < task.timer.began
            and not load_system(&task.job.done)):
        last_warning = now()
        warning = wait.stall_warning(f"in one of MPI's waits, {task.explain()}",
                                     "with a timeout, the request's own Wait gives")
        logging.getLogger("sdmacoll").warning(f"{warning} {wait.RAW_CALLS}")
    return 0


cdef bint is_overdue(ProgressQueue queue) noexcept:
    hold(queue)
    cdef bint answer = load_system(&queue.moves) == queue.moves_seen and (
        stalled_for(&queue.background_timer, now()) >= queue.team.timeout)
    release(queue)
    return answer


cdef int examine_suspects() except -1:
    cdef Task task
    cdef ProgressQueue queue
    suspects = [task for task in outstanding if load_system(&task.queue.suspect)]
    for task in suspects:
        queue = task.queue
        if load_system(&task.job.done):
            continue
        _mapped = queue.team.segment
        task.check()
        if queue.has_deadline and not load_system(&task.job.done) and is_overdue(queue):
            task.abort(task.timeout_error(queue.team.timeout))
    for task in suspects:
        store_system(&task.queue.suspect, False)
    return 0


cdef int complete_from_a_poll() except -1:
    """grequests.pyx says why."""
    global completions_under_way, own_grequest
    if is_finalizing:
        return 0
    completions_under_way += 1
    try:
        own_grequest = own_grequest or PooledRequest()
        own_grequest.handle.Test()
    finally:
        completions_under_way -= 1
    return 0


def complete_for_ever():
    while True:
        with nogil:
            await_event()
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
cdef list unstarted = [(complete_for_ever, "completion"), (move_for_ever, "progress")]


cdef Task task_of(request):
    """None for a request that is null by now, or that was made from a handle."""
    if is_null(request):
        return None
    cdef Task task = getattr(request, "_task", None)
    if task is not None and is_child:
        task.queue.team.refuse()
    return task


cdef int retire(request, Task task, status) except -1:
    """The task is done."""
    cdef PooledRequest grequest = task.grequest
    if grequest is None:
        raise Error("another thread has finished this request; only one may wait for it")
    if grequest.is_claimed and not is_finalizing:
        grequest.is_explained = True
        Base.Wait(request, status)
    else:
        make_null(request)
        if status is not None:
            report_status(task, status)
        if not grequest.is_claimed:
            claim(task)
            try:
                conclude(task)
            finally:
                grequest.recycle()
            step_back(task.queue)
            drain_mpi_if_due()
    if task.error is not None:
        raise task.error
    return 0


cdef int check_status(status) except -1:
    if status is not None and not isinstance(status, MPI.Status):
        raise TypeError(f"status must be an MPI.Status or None, not {type(status).__name__}")
    return 0


cdef bint poll(Task task) except -1:
    """Drive the queue once, and say whether the task is done."""
    cdef Sign sign
    if load_system(&task.job.done):
        return True
    _mapped = task.queue.team.segment  # another thread may finish the task and close the team
    with nogil:
        sign = task.look()
        if sign == STILL and task.queue.team.spins == 0:
            back_off()
    if sign == STILL:
        drain_mpi()
        if load_system(&task.queue.halted) or task.queue.team.refusal is not None:
            task.check()
    if load_system(&task.job.done):
        return True
    step_back(task.queue)
    return False


cdef class Methods:
    """The class has no fields, so it mixes with MPI.Request, whose size depends on the MPI."""

    def Wait(self, status=None):
        """Wait for the operation to complete, taking it further meanwhile."""
        cdef Task task = task_of(self)
        if task is None:
            return Base.Wait(self, status)
        check_status(status)
        wake_heuristic.note_retirement(False)
        try:
            progress_inline(task)
        except BaseException:
            step_back(task.queue)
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
        wake_heuristic.note_retirement(False)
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
        step_back(task.queue)

    def cancel(self):
        """The same as Cancel."""
        self.Cancel()

    def Free(self):
        """Let go of the request. The operation goes on."""
        cdef Task task = task_of(self)
        if task is None:
            return Base.Free(self)
        if (<PooledRequest>task.grequest).is_claimed:
            (<PooledRequest>task.grequest).log_error("a request that was freed")
            return Base.Free(self)
        (<PooledRequest>task.grequest).is_freed = True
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
    for task, grequest in list(outstanding.items()):
        while (task.is_send and (<PooledRequest>grequest).is_freed and task.grequest is grequest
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


request_pool.drive = drive_for_mpi
lifecycle.at_exit(_finish_freed_sends)
lifecycle.at_finalize(_before_finalize)
lifecycle.after_fork(_forget_parent)
