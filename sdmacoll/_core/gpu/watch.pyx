"""The host's eye on a team's kernels. It ends those that can never finish, and finds the words.

A thread does this, since kernels may come from a graph or from the user, while the program sits in
the runtime's own wait.
"""

import threading
import time
import warnings
import weakref
from contextlib import ExitStack
from functools import partial

from libc.math cimport INFINITY

from ..._base.native cimport kOwnEngine, load_system, store_system
from ..._gpu.device cimport Device
from ..._gpu.native cimport (
    kDisagreement, kNoSuchPeer, kNoSuchSignal, kOtherCounts, kStallPeerBits, kStallSignalBits,
    kStallSlots)
from ..runtime.clock cimport now
from ..runtime.team cimport FAILED, MISMATCHED
from ..runtime.timer cimport stalled_for
from ..runtime.wait cimport is_warning_due

from ..._base import lifecycle
from ..._base.errors import Error, MismatchError, TimeoutError
from ..._base.threads import start_thread
from ..._gpu import hardware
from ..call import explain
from ..runtime import wait
from .net_proxy import NetProxy, stop_thread

PERIOD = 0.05
EXIT_SECONDS = 2.0

cdef object watches = weakref.WeakSet()
cdef object lock = threading.Lock()  # guards that set and the threads' start and end
cdef set running = set()


cdef class Watch:
    """What the team takes from `lease` is given back once all its ranks have left."""

    def __init__(self, Team team, context):
        gpu = context.gpu
        pinned = gpu.take_pinned(sizeof(Status))
        self.team, self.context, self.sequence = team, context, Sequence(gpu)
        self.status, self.for_kernels = <Status*><u64>pinned.block.address, pinned.for_kernels
        self.lease, self.exposed = ExitStack(), []
        self.lease.callback(_let_go, pinned, self.exposed)
        self.net_proxies, self.unanswered, self.last_stalls, self.suspected = [], {}, [], {}
        gpu.when(partial(_is_unused, team.departures(), self.net_proxies), self.lease.close)
        team.abort = &self.status.abort
        with lock:
            watches.add(self)
            for job in {"watchdog", "housekeeping"} - running:
                start_thread(_repeat, job, job, gpu)
                running.add(job)

    def open_net_proxy(self, boot, nbytes):
        """Collective."""
        self.net_proxies.append(NetProxy.__new__(NetProxy))  # so a half-made one is never reused
        self.net_proxies[0].__init__(
            boot, self.team, self.context, self.lease, nbytes, <u64>&self.status.abort)
        self.net_proxy = self.net_proxies[0]
        return self.net_proxy

    cdef int check(self) except -1:
        """At the start of a call: raise what went wrong in earlier ones."""
        if self.team.refusal is None:
            if load_system(&self.status.failure):
                self.give_up(self.failure())
            elif load_system(&self.status.abort):
                raise Error("the process is exiting, and has stopped using its GPU")
        if self.error is not None:
            raise self.take_error()
        return 0

    cdef int examine(self) except -1:
        if self.team.refusal is not None:
            return 0
        if load_system(&self.status.failure):
            return self.give_up(self.failure())
        if self.net_proxy is not None:
            self.examine_net_proxy()
        stalls = self.current_stalls()
        self.last_stalls = stalls or self.last_stalls
        for stall in stalls:
            self.examine_stall(stall)
        return 0

    cdef list current_stalls(self):
        words = [load_system(self.status.stalls + slot) for slot in range(kStallSlots)]
        return [word for word in words if word]

    cdef int examine_net_proxy(self) except -1:
        """A rank that has left the team still answers, for as long as its process runs."""
        cdef int peer
        if (fault := self.net_proxy.fault()) is not None:
            return self.give_up(Error(f"the GPU's network proxy has stopped: {fault}"))
        before, self.unanswered = self.unanswered, {}
        for peer in self.net_proxy.awaited():
            if (not self.team.is_running(peer)
                    or load_system(&self.team.presences[peer].state) in (FAILED, MISMATCHED)):
                self.unanswered[peer] = before.get(peer, 0) + 1
                if self.unanswered[peer] == 3:  # its last acks may have been on their way
                    return self.give_up(self.team.loss_of(
                        peer, f"a GPU transfer of the {self.team.noun} on rank {self.team.rank}"))
        return 0

    cdef int examine_stall(self, u64 stall) except -1:
        cdef u64 milliseconds = load_system(&self.status.stall_milliseconds)
        cdef double timeout = milliseconds * 1e-3 if milliseconds else self.team.timeout
        cdef int peer = peer_of(stall)
        doing = self.doing(stall)
        if self.stalls.size() > 1024:
            self.stalls.clear()
        cdef double waited = stalled_for(&self.stalls[stall], now())
        if peer != kOwnEngine and self.team.is_gone(peer):
            self.suspected[stall] = self.suspected.get(stall, -1) + 1
            if self.suspected[stall] == 2:  # the first report may have been on its way already
                return self.give_up(self.team.loss_of(peer, doing))
        store_system(self.status.stalls + <unsigned>peer % kStallSlots, 0)
        if waited >= timeout:
            return self.give_up(TimeoutError(
                f"timed out after {timeout:g} s: {doing} is waiting for {self.awaited()}. Check "
                "that every rank makes the matching call, and that its stream gets that far."))
        if timeout == INFINITY and is_warning_due(&self.stalls[stall]):
            warnings.warn(
                wait.stall_warning(f"{doing} is waiting for {self.awaited()}"), RuntimeWarning)
        return 0

    cdef str doing(self, u64 stall):
        cdef u64 signal = (stall >> kStallPeerBits) % (<u64>1 << kStallSignalBits)
        if load_system(&self.status.call_number):
            call = explain.describe_numbered(self.own_call())
        else:
            call = f"wait_signal for signal {signal - 1}" if signal else "a put, get or quiet"
        return f"{call} in a kernel on rank {self.team.rank}"

    cdef dict own_call(self):
        return fingerprint(self.status.call, load_system(&self.status.call_number))

    cdef int give_up(self, error) except -1:
        if self.team.refusal is None:
            self.error = error
            self.team.fail(error)
        return 0

    cdef object take_error(self):
        error, self.error = self.error, None
        return error

    cdef object failure(self):
        """What a kernel has reported."""
        cdef u64 failure = load_system(&self.status.failure)
        cdef const u64* detail = self.status.detail
        cdef int peer = <int>self.status.peer, rank = self.team.rank
        processes = self.team.processes
        if failure == kDisagreement:
            ours, theirs = self.own_call(), fingerprint(detail, 0)
            return MismatchError(explain.mismatch(processes, rank, ours, peer, theirs, []))
        if failure == kOtherCounts:
            sides = ((rank, detail[0], peer, detail[3]) if detail[0] != detail[3]
                     else (peer, detail[2], rank, detail[1]))
            return MismatchError(explain.count_mismatch(processes, self.own_call(), *sides))
        if failure == kNoSuchPeer:
            what = f"named rank {peer}, but the window has ranks 0 to {self.team.size - 1}"
        elif failure == kNoSuchSignal:
            what = f"named signal {<long long>detail[0]}, which the window lacks; see signals="
        else:
            what = (f"put {detail[1]} bytes at byte offset {detail[0]}, which do not fit rank "
                    f"{peer}'s window of {detail[2]} bytes")
        return Error(f"a kernel on rank {rank} {what}")

    cdef object fault_error(self, str doing):
        """Why a program has stopped."""
        if self.gpu_error:
            return (<Device>self.context.gpu.device).error(self.gpu_error, doing)
        if load_system(&self.status.failure):
            return self.failure()
        return Error(f"{doing} failed: the process is exiting")

    cdef str awaited(self):
        peers = {peer_of(stall) for stall in self.current_stalls() + self.last_stalls}
        if ranks := sorted(peers - {kOwnEngine}):
            return " and ".join([f"the GPU of {self.team.name(peer)}" for peer in ranks])
        for peer in self.net_proxy.awaited() if self.net_proxy is not None else ():
            return f"an ack from {self.team.name(peer)}"
        return "its own copy engine" if peers else "the GPU work that comes before it"

    cdef int finish(self) except -1:
        """Wait for the team's kernels, before it closes and so ends them."""
        if self.team.closed:
            return 0
        if self.team.refusal is None:
            self.sequence.finish()
            if self.exposed:
                with self.context.gpu.current():
                    self.context.gpu.runtime.synchronize()
            if load_system(&self.status.failure):
                self.give_up(self.failure())
        if self.error is not None:
            raise self.take_error()
        return 0


cdef int peer_of(u64 stall) noexcept:
    return <int>(stall % (<u64>1 << kStallPeerBits)) - 2


cdef dict fingerprint(const u64* words, u64 number):
    """From the words of a handshake. The first is the control block's `kind_of`."""
    cdef u64 kind = words[0]
    return {"sequence": number, "op": kind >> 56, "memory_type": kind >> 48 & 255,
            "type": kind >> 40 & 255, "operation": kind >> 32 & 255, "root": kind & 0xFFFFFFFFu,
            "total": words[1], "counts_digest": words[2], "own_bytes": words[3]}


def _is_unused(have_all_left, net_proxies):
    return have_all_left() and all([net_proxy.is_unused() for net_proxy in net_proxies])


def _let_go(pinned, exposed):
    """A graph or a handle can outlive its team, and must then find the status still aborted."""
    if exposed:
        lifecycle.keep(pinned)


cdef list current_watches():
    with lock:
        return list(watches)


cdef bint visit_all(str job, gpu) except -1:
    """The watchdog must never call the runtime, which may be held up by a kernel that it is to end.
    Housekeeping does."""
    cdef Watch watch
    for watch in current_watches():
        try:
            if job == "watchdog":
                watch.examine()
            elif watch.mappings is not None and watch.team.refusal is None:
                watch.mappings.refresh()
        except Exception as error:
            watch.give_up(error)
    if job != "watchdog":
        gpu.reclaim()
    with lock:
        if not watches:
            running.discard(job)
        return job in running


def _repeat(job, gpu):
    while visit_all(job, gpu):
        time.sleep(PERIOD)


def _stop_kernels():
    """Calls that are on streams get a moment to end by themselves."""
    cdef Watch watch
    deadline = now() + EXIT_SECONDS
    for watch in current_watches():
        while watch.team.refusal is None and now() < deadline and (
                watch.sequence.is_busy()
                or watch.net_proxy is not None and watch.net_proxy.is_busy()):
            if not watch.team.transport.progress_inline():  # MPI's thread may have ended
                time.sleep(PERIOD / 100)
        if watch.team.abort != NULL:
            store_system(watch.team.abort, True)


def _stop_using_gpu():
    _stop_kernels()
    with lock:
        watches.clear()
    stop_thread()
    hardware.close_all()


def _forget_parent():
    global lock
    lock = threading.Lock()
    watches.clear()


lifecycle.after_fork(_forget_parent)
lifecycle.at_finalize(_stop_kernels)
lifecycle.at_exit(_stop_using_gpu)
