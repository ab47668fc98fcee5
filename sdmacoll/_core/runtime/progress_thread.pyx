"""Who drives lanes: a thread that waits for a task, or else the mover, which has no GIL."""

from libcpp.vector cimport vector

from ..._base.mpi_lock cimport yield_mpi_lock
from ..._base.native cimport (
    Bell, Lock, arm_bell, back_off, compare_swap_agent, is_armed, is_held, kMostBells, kWhole,
    load_system, lock_briefly, pause_cpu, ring_bell, sleep_on, sleep_on_any, store_system, try_lock,
    u64, unlock)
from . cimport progress_queue as lanes, wake_heuristic as habits
from .chain cimport is_empty
from .clock cimport now
from .fences cimport full_fence
from .progress_queue cimport Job, drive, drive_lightly, release
from .timer cimport restart, stalled_for
from .wait cimport rest, wait_patiently
from .wake_heuristic cimport WORTH_A_THREAD

from ..._base.errors import TimeoutError

cdef double LINGER = 200e-6      # more than it takes to wake both threads, or two ranks take turns
cdef double SPIN = 3e-6
cdef double WAITER_SPIN = 10e-6
cdef double TICK = 1e-3          # which also bounds the cost of a missed bell
cdef double BLIND_TICK = 50e-6   # where it cannot sleep on all the bells
cdef double DOZE_AFTER = 20e-3
cdef double INSPECT_EVERY = 0.1
cdef double FOR_EVER = 3600

cdef Lock registry_lock           # guards the next four
cdef vector[void*]* registry = new vector[void*]()  # never freed, as the mover outlives main()
cdef void* current = NULL         # the lane that the mover is in
cdef u64 activity = 0
cdef bint dozing = True           # it has stopped ticking
cdef Bell alarm
cdef bint must_poll = False       # a lane in the last sweep waits for a GPU

cdef Bell errand_bell
cdef u64 errands = 0, errands_seen = 0


cdef int attend(Task task) except -1:
    """Drive the task's lane until the task is done."""
    cdef Lane lane = task.lane
    cdef int spins = lane.team.spins
    _mapped = lane.team.segment  # another thread may finish the task and close the team
    store_system(&lane.attendants, lane.attendants + 1)
    try:
        while not load_system(&task.job.done):
            if drive_lightly(lane) or spins == 0:
                break
            spins -= 1
            pause_cpu()
        if not load_system(&task.job.done):
            wake_for_others(lane)
            restart(&task.timer)
            task.own_moves = task.progress()
            task.spin_seconds = WAITER_SPIN if lane.team.spins else 0
            wait_patiently(task, lane.team.timeout)
    except TimeoutError as error:
        if not lane.has_deadline:
            raise
        task.abort(error)
    finally:
        store_system(&lane.attendants, lane.attendants - 1)
    return 0


cdef bint attend_briefly(Task task, bint patiently) noexcept:
    """Drive the lane once, or for a tick, and return whether the task is done. It cannot raise, so
    it leaves any trouble to the completer, as the mover does."""
    cdef Lane lane = task.lane
    cdef double moved_at = now()
    cdef bint is_done
    _mapped = lane.team.segment
    task.spin_seconds = WAITER_SPIN if lane.team.spins else 0
    if patiently:
        wake_for_others(lane)
    store_system(&lane.attendants, lane.attendants + 1)
    with nogil:
        is_done = rest(task, &moved_at, moved_at + TICK * patiently)
        if not is_done and try_lock(&lane.lock):
            inspect(lane, now())
            release(lane)
    store_system(&lane.attendants, lane.attendants - 1)
    return is_done


cdef bint linger(Lane lane) noexcept:
    """Drive the lane for a moment, and return whether that finished its work."""
    cdef double until = now() + LINGER, latest = now() + TICK
    cdef bint is_idle = False, is_long
    cdef u64 moves
    store_system(&lane.attendants, lane.attendants + 1)
    with nogil:
        while not is_idle and now() < until and try_lock(&lane.lock):
            moves = lane.moves
            drive(lane, WORTH_A_THREAD)
            if lane.moves != moves:
                until = min(now() + LINGER, latest)
            is_idle = lane.bell == NULL and not lane.has_more
            is_long = lane.has_more and lane.largest >= WORTH_A_THREAD
            release(lane)
            if is_long:
                break
            if lane.team.spins == 0 and not is_idle:
                back_off()
    store_system(&lane.attendants, lane.attendants - 1)
    return is_idle


cdef int enrol(Lane lane, u64 nbytes) except -1:
    """Count a new request. The caller keeps the lane alive until it has withdrawn it."""
    lane.largest = max(lane.largest, nbytes) if lane.requests else nbytes
    lane.requests += 1
    if lane.requests == 1:
        lock_briefly(&registry_lock)
        if current != <void*>lane:  # where another thread may still be withdrawing it
            restart(&lane.background_timer)
            lane.inspected = 0
            lane.watched = NULL
        registry.push_back(<void*>lane)
        unlock(&registry_lock)
    return 0


cdef void withdraw(Lane lane) noexcept:
    cdef size_t index = 0
    cdef bint inside = True
    lane.requests -= 1
    if lane.requests:
        return
    lock_briefly(&registry_lock)
    while registry[0][index] != <void*>lane:
        index += 1
    registry.erase(registry.begin() + index)
    inside = current == <void*>lane
    unlock(&registry_lock)
    while inside:
        with nogil:
            back_off()
            yield_mpi_lock()
        lock_briefly(&registry_lock)
        inside = current == <void*>lane and lane.requests == 0
        unlock(&registry_lock)


cdef void rouse(Lane lane) noexcept:
    """The caller is leaving a lane that has requests."""
    lock_briefly(&registry_lock)  # the mover enters no lane meanwhile, nor do others with no GIL
    cdef bint is_needed = current == <void*>lane or lane.attendants or is_held(&lane.lock) or (
        lane.has_more or lane.polls
        or (lane.bell != NULL and not (lane.bell == lane.watched and is_armed(lane.bell))))
    cdef bint at_once = is_needed and habits.is_worth_waking(lane.largest)
    lane.left_to_tick = is_needed and not at_once
    unlock_and_wake(at_once)
    habits.note_return()  # after the wake, in which the mover may have had this CPU


cdef void wake_for_others(Lane attended) noexcept:
    """A long wait begins, and the peer may be waiting for us in another lane."""
    cdef void* lane
    for lane in registry[0]:
        if lane != <void*>attended and (<Lane>lane).left_to_tick:
            (<Lane>lane).left_to_tick = False
            lock_briefly(&registry_lock)
            unlock_and_wake(True)


cdef void unlock_and_wake(bint at_once) noexcept:
    """The mover arms its alarm before it takes the registry's lock, so this needs no fence."""
    global activity, dozing
    activity += 1
    at_once, dozing = at_once or dozing, False
    unlock(&registry_lock)
    if at_once:
        ring_bell(&alarm)


cdef void send_on_errand() noexcept nogil:
    cdef u64 count = load_system(&errands)
    while not compare_swap_agent(&errands, count, count + 1):  # which releases the errand's cause
        count = load_system(&errands)
    full_fence()  # the count before the look at the bell: the completer's sleeps are long
    ring_bell(&errand_bell)


cdef void await_errand() noexcept nogil:
    """Sleep until the mover has something that needs the GIL."""
    global errands_seen
    while True:
        arm_bell(&errand_bell)
        if load_system(&errands) != errands_seen:
            errands_seen = load_system(&errands)
            return
        sleep_on(&errand_bell, FOR_EVER)


cdef void inspect(Lane lane, double time) noexcept nogil:
    """Decide whether the lane's tasks need examining. That takes the GIL, so it must be rare."""
    if lane.moves != lane.moves_seen or lane.bell == NULL:
        lane.moves_seen = lane.moves
        restart(&lane.background_timer)
    cdef double stalled = stalled_for(&lane.background_timer, time)
    if lane.inspected == 0:
        lane.inspected = time
    cdef bint is_due = time - lane.inspected >= INSPECT_EVERY
    if is_due:
        lane.inspected = time
    if not load_system(&lane.suspect) and (
            lane.halted or load_system(&lane.team.stopped)
            or (lane.has_deadline and stalled >= lane.team.timeout)
            or (is_due and lane.bell != NULL and lane.team.is_anyone_gone())):
        store_system(&lane.suspect, True)
        send_on_errand()


cdef bint visit(Lane lane, Bell** bells, int* count) noexcept nogil:
    """Returns whether the lane moved. With `bells`, adds the one to sleep on."""
    global must_poll
    cdef u64 moves = lane.moves
    cdef bint more = drive(lane, kWhole)
    if bells != NULL and not more and lane.bell != NULL:
        lane.watched = lane.bell
        arm_bell(lane.bell)
        if count[0] < kMostBells:
            bells[count[0]] = lane.bell
            count[0] += 1
        else:
            must_poll = True
        more = drive(lane, kWhole)
    must_poll |= lane.polls
    inspect(lane, now())
    return more or lane.moves != moves


cdef bint sweep(Bell** bells, int* count) noexcept nogil:
    global current
    cdef size_t index = 0
    cdef bint moved = False
    cdef void* lane
    lock_briefly(&registry_lock)
    while index < registry.size():
        lane = registry[0][index]
        index += 1
        if load_system(&(<Lane>lane).attendants) or not try_lock(&(<Lane>lane).lock):
            continue
        if load_system(&(<Lane>lane).attendants):  # a blocking call has begun since
            release(<Lane>lane)
            continue
        current = lane
        unlock(&registry_lock)
        moved |= visit(<Lane>lane, bells, count)
        release(<Lane>lane)
        lock_briefly(&registry_lock)
        current = NULL
    unlock(&registry_lock)
    return moved


cdef void pass_on_finished() noexcept nogil:
    """A request's own Wait is cheapest before the completer has been, so that gets a tick."""
    lock_briefly(&lanes.finished_lock)
    cdef bint is_due = not is_empty(&lanes.finished) and (
        habits.mpi_retires() or (<Job*>lanes.finished.after).finished_in + 1 < lanes.tick)
    unlock(&lanes.finished_lock)
    if is_due:
        send_on_errand()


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
                store_system(&lanes.tick, lanes.tick + 1)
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
