"""Who drives queues: a thread that waits for a task, or else the progress thread, which has no
GIL."""

from libcpp.vector cimport vector

from ..._base.mpi_lock cimport yield_mpi_lock
from ..._base.native cimport (
    Bell, Lock, arm_bell, back_off, compare_swap_agent, is_armed, is_held, kMostBells, kWhole,
    load_system, lock_briefly, pause_cpu, ring_bell, sleep_on, sleep_on_any, store_system, try_lock,
    u64, unlock)
from . cimport progress_queue as queues, wake_heuristic
from .chain cimport is_empty
from .clock cimport now
from .fences cimport full_fence
from .progress_queue cimport Job, drive, drive_lightly, release
from .timer cimport restart, stalled_for
from .wait cimport rest, wait_patiently
from .wake_heuristic cimport WORTH_A_THREAD

from ..._base.errors import TimeoutError

cdef double BUSY_POLL = 200e-6   # more than it takes to wake both threads, or two ranks take turns
cdef double SPIN = 3e-6
cdef double WAITER_SPIN = 10e-6
cdef double TICK = 1e-3          # which also bounds the cost of a missed bell
cdef double BLIND_TICK = 50e-6   # where it cannot sleep on all the bells
cdef double DOZE_AFTER = 20e-3
cdef double INSPECT_EVERY = 0.1
cdef double FOR_EVER = 3600

cdef Lock registry_lock           # guards the next four
cdef vector[void*]* registry = new vector[void*]()  # never freed, as the thread outlives main()
cdef void* current = NULL         # the queue that the progress thread is in
cdef u64 activity = 0
cdef bint dozing = True           # it has stopped ticking
cdef Bell alarm
cdef bint must_poll = False       # a queue in the last sweep waits for a GPU

cdef Bell event_bell
cdef u64 events = 0, events_seen = 0


cdef int progress_inline(Task task) except -1:
    """Drive the task's queue until the task is done."""
    cdef ProgressQueue queue = task.queue
    cdef int spins = queue.team.spins
    _mapped = queue.team.segment  # another thread may finish the task and close the team
    store_system(&queue.pollers, queue.pollers + 1)
    try:
        while not load_system(&task.job.done):
            if drive_lightly(queue) or spins == 0:
                break
            spins -= 1
            pause_cpu()
        if not load_system(&task.job.done):
            wake_for_others(queue)
            restart(&task.timer)
            task.own_moves = task.progress()
            task.spin_seconds = WAITER_SPIN if queue.team.spins else 0
            wait_patiently(task, queue.team.timeout)
    except TimeoutError as error:
        if not queue.has_deadline:
            raise
        task.abort(error)
    finally:
        store_system(&queue.pollers, queue.pollers - 1)
    return 0


cdef bint progress_briefly(Task task, bint patiently) noexcept:
    """Drive the queue once, or for a tick, and return whether the task is done. It cannot raise, so
    it leaves any trouble to the completion thread, as the progress thread does."""
    cdef ProgressQueue queue = task.queue
    cdef double moved_at = now()
    cdef bint is_done
    _mapped = queue.team.segment
    task.spin_seconds = WAITER_SPIN if queue.team.spins else 0
    if patiently:
        wake_for_others(queue)
    store_system(&queue.pollers, queue.pollers + 1)
    with nogil:
        is_done = rest(task, &moved_at, moved_at + TICK * patiently)
        if not is_done and try_lock(&queue.lock):
            inspect(queue, now())
            release(queue)
    store_system(&queue.pollers, queue.pollers - 1)
    return is_done


cdef bint busy_poll(ProgressQueue queue) noexcept:
    """Drive the queue for a moment, and return whether that finished its work."""
    cdef double until = now() + BUSY_POLL, latest = now() + TICK
    cdef bint is_idle = False, is_long
    cdef u64 moves
    store_system(&queue.pollers, queue.pollers + 1)
    with nogil:
        while not is_idle and now() < until and try_lock(&queue.lock):
            moves = queue.moves
            drive(queue, WORTH_A_THREAD)
            if queue.moves != moves:
                until = min(now() + BUSY_POLL, latest)
            is_idle = queue.bell == NULL and not queue.has_more
            is_long = queue.has_more and queue.largest >= WORTH_A_THREAD
            release(queue)
            if is_long:
                break
            if queue.team.spins == 0 and not is_idle:
                back_off()
    store_system(&queue.pollers, queue.pollers - 1)
    return is_idle


cdef int enrol(ProgressQueue queue, u64 nbytes) except -1:
    """Count a new request. The caller keeps the queue alive until it has withdrawn it."""
    queue.largest = max(queue.largest, nbytes) if queue.requests else nbytes
    queue.requests += 1
    if queue.requests == 1:
        lock_briefly(&registry_lock)
        if current != <void*>queue:  # where another thread may still be withdrawing it
            restart(&queue.background_timer)
            queue.inspected = 0
            queue.watched = NULL
        registry.push_back(<void*>queue)
        unlock(&registry_lock)
    return 0


cdef void withdraw(ProgressQueue queue) noexcept:
    cdef size_t index = 0
    cdef bint inside = True
    queue.requests -= 1
    if queue.requests:
        return
    lock_briefly(&registry_lock)
    while registry[0][index] != <void*>queue:
        index += 1
    registry.erase(registry.begin() + index)
    inside = current == <void*>queue
    unlock(&registry_lock)
    while inside:
        with nogil:
            back_off()
            yield_mpi_lock()
        lock_briefly(&registry_lock)
        inside = current == <void*>queue and queue.requests == 0
        unlock(&registry_lock)


cdef void wake(ProgressQueue queue) noexcept:
    """The caller is leaving a queue that has requests."""
    lock_briefly(&registry_lock)  # no thread without the GIL enters a queue meanwhile
    cdef bint is_needed = current == <void*>queue or queue.pollers or is_held(&queue.lock) or (
        queue.has_more or queue.polls
        or (queue.bell != NULL and not (queue.bell == queue.watched and is_armed(queue.bell))))
    cdef bint at_once = is_needed and wake_heuristic.is_worth_waking(queue.largest)
    queue.left_to_tick = is_needed and not at_once
    unlock_and_wake(at_once)
    wake_heuristic.note_return()  # after the wake, in which the thread may have had this CPU


cdef void wake_for_others(ProgressQueue attended) noexcept:
    """A long wait begins, and the peer may be waiting for us in another queue."""
    cdef void* queue
    for queue in registry[0]:
        if queue != <void*>attended and (<ProgressQueue>queue).left_to_tick:
            (<ProgressQueue>queue).left_to_tick = False
            lock_briefly(&registry_lock)
            unlock_and_wake(True)


cdef void unlock_and_wake(bint at_once) noexcept:
    """The progress thread arms its alarm before it takes the registry's lock, so this needs no
    fence."""
    global activity, dozing
    activity += 1
    at_once, dozing = at_once or dozing, False
    unlock(&registry_lock)
    if at_once:
        ring_bell(&alarm)


cdef void send_on_event() noexcept nogil:
    cdef u64 count = load_system(&events)
    while not compare_swap_agent(&events, count, count + 1):  # which releases the event's cause
        count = load_system(&events)
    full_fence()  # the count before the look at the bell: the completion thread's sleeps are long
    ring_bell(&event_bell)


cdef void await_event() noexcept nogil:
    """Sleep until the progress thread has something that needs the GIL."""
    global events_seen
    while True:
        arm_bell(&event_bell)
        if load_system(&events) != events_seen:
            events_seen = load_system(&events)
            return
        sleep_on(&event_bell, FOR_EVER)


cdef void inspect(ProgressQueue queue, double time) noexcept nogil:
    """Decide whether the queue's tasks need examining. That takes the GIL, so it must be rare."""
    if queue.moves != queue.moves_seen or queue.bell == NULL:
        queue.moves_seen = queue.moves
        restart(&queue.background_timer)
    cdef double stalled = stalled_for(&queue.background_timer, time)
    if queue.inspected == 0:
        queue.inspected = time
    cdef bint is_due = time - queue.inspected >= INSPECT_EVERY
    if is_due:
        queue.inspected = time
    if not load_system(&queue.suspect) and (
            queue.halted or load_system(&queue.team.stopped)
            or (queue.has_deadline and stalled >= queue.team.timeout)
            or (is_due and queue.bell != NULL and queue.team.is_anyone_gone())):
        store_system(&queue.suspect, True)
        send_on_event()


cdef bint visit(ProgressQueue queue, Bell** bells, int* count) noexcept nogil:
    """Returns whether the queue moved. With `bells`, adds the one to sleep on."""
    global must_poll
    cdef u64 moves = queue.moves
    cdef bint more = drive(queue, kWhole)
    if bells != NULL and not more and queue.bell != NULL:
        queue.watched = queue.bell
        arm_bell(queue.bell)
        if count[0] < kMostBells:
            bells[count[0]] = queue.bell
            count[0] += 1
        else:
            must_poll = True
        more = drive(queue, kWhole)
    must_poll |= queue.polls
    inspect(queue, now())
    return more or queue.moves != moves


cdef bint sweep(Bell** bells, int* count) noexcept nogil:
    global current
    cdef size_t index = 0
    cdef bint moved = False
    cdef void* queue
    lock_briefly(&registry_lock)
    while index < registry.size():
        queue = registry[0][index]
        index += 1
        if load_system(&(<ProgressQueue>queue).pollers) or not try_lock(
                &(<ProgressQueue>queue).lock):
            continue
        if load_system(&(<ProgressQueue>queue).pollers):  # a blocking call has begun since
            release(<ProgressQueue>queue)
            continue
        current = queue
        unlock(&registry_lock)
        moved |= visit(<ProgressQueue>queue, bells, count)
        release(<ProgressQueue>queue)
        lock_briefly(&registry_lock)
        current = NULL
    unlock(&registry_lock)
    return moved


cdef void pass_on_finished() noexcept nogil:
    """A request's own Wait is cheapest before the completion thread has run, so that gets a
    tick."""
    lock_briefly(&queues.finished_lock)
    cdef bint is_due = not is_empty(&queues.finished) and (
        wake_heuristic.mpi_retires() or (<Job*>queues.finished.after).finished_in + 1 < queues.tick)
    unlock(&queues.finished_lock)
    if is_due:
        send_on_event()


def move_for_ever():
    global dozing, must_poll
    cdef Bell* bells[kMostBells]
    cdef int count
    cdef u64 seen = 0
    cdef double time, moved_at = 0, active_at = 0, ticked_at = 0, length
    cdef bint is_stale
    with nogil:
        while True:
            time = now()
            if time - ticked_at >= TICK / 2:
                ticked_at = time
                store_system(&queues.tick, queues.tick + 1)
            bells[0], count, must_poll = &alarm, 1, False
            if time - moved_at >= SPIN:
                arm_bell(&alarm)
            lock_briefly(&registry_lock)
            if activity != seen:
                seen, active_at = activity, time
            unlock(&registry_lock)
            if sweep(<Bell**>NULL if time - moved_at < SPIN else &bells[0], &count):
                moved_at = active_at = now()
            pass_on_finished()
            if time - moved_at < SPIN:
                pause_cpu()
                continue

            lock_briefly(&registry_lock)
            is_stale = dozing = activity == seen and time - active_at >= DOZE_AFTER
            length = TICK if not dozing else FOR_EVER if registry.empty() else INSPECT_EVERY
            unlock(&registry_lock)
            if must_poll:
                sleep_on(&alarm, TICK if is_stale else BLIND_TICK)
            elif count == 1:
                sleep_on(&alarm, length)
            elif not sleep_on_any(bells, count, length):
                sleep_on(&alarm, 2 * TICK if is_stale else BLIND_TICK)
            elif now() - time < length:
                active_at = now()  # a bell rang, and may be missed as it is armed again
