"""A window in GPU memory. Its puts and waits are kernels that call what users' kernels do.

Without a caller's stream, each call is complete when it returns.
"""

cimport cython
from libc.math cimport INFINITY, ceil

from ..._base.native cimport Queue, kPut, load_system, store_system
from ..._gpu.native cimport (
    Status, WindowCall, kWindowOffNodeGet, kWindowPut, kWindowPutAndQuiet, kWindowQuiet,
    kWindowWait, perform)
from ..._gpu.proxy_thread cimport ProxyThread
from ..call.buffers cimport READ, WRITE, overlap
from ..runtime.executor cimport TeamStall
from ..runtime.team cimport Team, is_off_node
from ..runtime.wait cimport OVER, STILL, Sign, wait_patiently

import numpy as np

from ..._base.errors import Error
from ..._gpu.copies import GpuCopy
from ..call import gpu_packing as packing
from ..call.gpu_views import private_view, view_on_gpu
from .context import Signals


cdef enum:
    MOST_PENDING = 256  # beyond this we call quiet ourselves, so that held buffers are bounded

HANDLE = np.dtype([("peers", "u8"), ("status", "u8"), ("milliseconds", "u8"), ("size", "i4"),
                   ("signals", "i4")])


@cython.final
cdef class CounterStall(TeamStall):
    """The host reads the counter itself, so that a timeout leaves no kernel behind."""

    cdef Device device  # if the counter is in GPU memory
    cdef Watch watch
    cdef u64 address, count, seen
    cdef int peer, signal, code

    cdef Sign look(self) noexcept nogil:
        if self.device is None:
            self.seen = load_system(<u64*>self.address)
        else:
            self.code = self.device.copy_now(<u64>&self.seen, self.address, sizeof(u64))
        return OVER if self.seen >= self.count and not self.code else STILL

    cdef object trouble(self):
        if self.code:
            return self.device.error(self.code, self.doing())
        return self.watch.take_error() or TeamStall.trouble(self)

    cdef str doing(self):
        return (f"wait_signal for count {self.count} of signal {self.signal} on rank "
                f"{self.team.rank}")

    cdef list lacking(self):
        with nogil:
            sign = self.look()
        return [] if sign == OVER else [self.peer]

    cdef str whereabouts(self, int peer):
        return f", whose count is {self.seen}"


@cython.final
cdef class GpuWindow:
    def __init__(self, boot, Team team, context, list sizes, int signals):
        cdef int peer
        cdef u64 row = (signals * sizeof(u64) // 128 + 1) * 128
        self.context, self.device, self.pending = context, context.gpu.device, []
        self.uses_kernels = context.name != "host"
        self.watch = Watch(team, context)
        self.watch.lease.callback(self.pending.clear)  # a window may be dropped with puts under way
        self.block, arrays = context.share_on_gpus(boot, self.watch.lease, sizes[team.rank])
        on_node = context.share_signals(boot, self.watch.lease, team.size * row)
        if context.spans_machines:
            self.watch.open_net_proxy(boot, team.size * row, stays_mapped=True)
            off_node = Signals(*self.watch.net_proxy.reserve(team.size * row))
        for peer, queue in enumerate(context.queues(not self.uses_kernels)):
            counters = off_node if is_off_node(team, peer) else on_node
            inbox = counters.for_host and counters.for_host + peer * row
            self.host_inboxes.push_back(inbox)
            self.peers.push_back(WindowPeer(
                data=arrays[peer], bytes=sizes[peer],
                inbox=<u64*>(<u64>counters.for_kernels + peer * row),
                outbox=<u64*>(<u64>counters.targets[peer] + team.rank * row),
                queue=<const Queue*><u64>(
                    queue or self.watch.net_proxy.queue(not self.uses_kernels))))
        self.handle.peers = <WindowPeer*><u64>context.upload(
            self.watch.lease, <u64>self.peers.data(), team.size * sizeof(WindowPeer))
        self.handle.status = <Status*>self.watch.for_kernels
        self.handle.size, self.handle.signals = team.size, signals

    cdef object adopt(self, local, order):
        """Take the user's array over `block`, and return its description."""
        self.local = local
        return view_on_gpu(local, "the window", order)

    cdef int transfer(self, u8 kind, Buffer buffer, int peer, u64 offset, int signal) except -1:
        cdef u64 there = self.peers[peer].data + offset
        order = buffer.order
        if buffer.nbytes and not buffer.on_gpu:
            if kind != kPut and order.is_callers:
                raise ValueError("with stream=, dst must be in GPU memory; leave stream= out")
            buffer.move_to_gpu(READ if kind == kPut else WRITE)
        if overlap(buffer.address, buffer.nbytes, there, buffer.nbytes):  # no engine defines that
            self.quiet(order)
            copy = packing.duplicate(
                buffer.owner, buffer.address if kind == kPut else there, buffer.nbytes, order)
            if kind == kPut:
                buffer.address = copy.ctypes.data
            else:
                there = copy.ctypes.data
            buffer.owner = buffer.owner, copy
        if kind == kPut:
            return self.put(buffer, peer, offset, signal)
        if is_off_node(self.watch.team, peer):
            return self.get_off_node(buffer, peer, offset)
        return self.get(buffer, there)

    cdef int put(self, Buffer buffer, int peer, u64 offset, int signal) except -1:
        cdef u64* counter = self.peers[peer].outbox + signal
        order = buffer.order
        cdef bint stays_under_way = order.is_callers and self.uses_kernels
        if len(self.pending) >= MOST_PENDING and not order.is_capturing():
            self.quiet(order)
        with self.context.gpu.current():
            captured = self.begin(order)
            if not (self.uses_kernels or is_off_node(self.watch.team, peer)):
                order.finish(f"the host issues the copies, as {self.context.why}")
                self.device.copy(self.peers[peer].data + offset, buffer.address, buffer.nbytes)
                if signal >= 0:
                    store_system(counter, load_system(counter) + 1)
                return 0
            if not captured:
                self.pending.append(buffer.owner)
            self.has_puts = True
            self.launch(order, <u64>kWindowPut if stays_under_way else <u64>kWindowPutAndQuiet,
                        buffer.address, buffer.nbytes, offset, peer, signal, INFINITY)
            self.end(order, captured, None)
        if not stays_under_way:
            self.pending.clear()
        return 0

    cdef int get(self, Buffer buffer, u64 source) except -1:
        """No packet does it, since they may not write to cached memory. Nor does the runtime under
        the proxy: its copy would wait in the very engine that earlier puts have yet to pass."""
        order = buffer.order
        copy = GpuCopy(self.context.gpu, buffer.address, source, [(buffer.nbytes, 1)], True, None,
                       self.context.uses_proxy)
        with self.context.gpu.current():
            captured = self.begin(order)
            copy.enqueue(order.stream)
            for unpacking in buffer.copies or () if order.is_callers else ():
                unpacking.enqueue(order.stream)
            self.end(order, captured, (buffer.owner, buffer.copies))
        return 0 if order.is_callers else buffer.deliver()

    cdef int get_off_node(self, Buffer buffer, int peer, u64 offset) except -1:
        """The peer puts the bytes into uncached memory here."""
        cdef bint captured = False
        order, landing = buffer.order, private_view([buffer.nbytes], np.dtype("u1"))
        with self.context.gpu.current():
            captured = self.begin(order)
            if captured:
                self.context.gpu.hold(order.stream, landing)
            else:
                self.pending.append(landing)  # an answer may come after a failure
            self.launch(order, kWindowOffNodeGet, landing.ctypes.data, buffer.nbytes, offset,
                        peer, 0,
                        INFINITY)
            self.end(order, captured, landing)
        buffer.owner = buffer.owner, landing
        self.get(buffer, landing.ctypes.data)
        if not order.is_callers:
            self.pending.clear()
        elif len(self.pending) >= MOST_PENDING and not captured:
            self.quiet(order)
        return 0

    cdef int quiet(self, order) except -1:
        with self.context.gpu.current():
            captured = self.begin(order)
            if self.uses_kernels:
                self.launch(order, kWindowQuiet, 0, 0, 0, 0, 0, INFINITY)
            self.end(order, captured, self.pending[:])
            if not captured:
                self.pending.clear()
        return 0

    cdef int wait_signal(self, int peer, u64 count, int signal, double timeout, order) except -1:
        cdef Team team = self.watch.team
        if order.is_callers and self.uses_kernels:  # not in sequence, or it would hold up puts
            with self.context.gpu.current():
                if order.is_capturing():
                    self.watch.exposed[:] = [True]
                self.launch(order, kWindowWait, 0, count, 0, peer, signal, timeout)
                self.watch.sequence.hold(order, None if order.is_capturing() else self)
            return 0
        order.refuse_capture(f"the host issues the copies, as {self.context.why}")
        cdef CounterStall stall = CounterStall.__new__(CounterStall)
        stall.team, stall.watch, stall.polls = team, self.watch, True
        stall.peer, stall.signal, stall.count = peer, signal, count
        stall.bell = team.bell_of(peer)
        stall.address = self.host_inboxes[peer] + signal * sizeof(u64)
        if not self.host_inboxes[peer]:
            stall.device, stall.address = self.device, <u64>(self.peers[peer].inbox + signal)
        return wait_patiently(stall, timeout)

    cdef object device_handle(self):
        if not self.uses_kernels:
            raise Error(f"kernels cannot communicate here, since {self.context.why}")
        self.watch.exposed[:] = [True]
        self.has_puts = True
        return np.frombuffer((<char*>&self.handle)[:sizeof(Handle)], HANDLE).copy()

    cdef int finish(self, order) except -1:
        """Complete all that was put on streams, before the window closes."""
        self.watch.finish()
        if self.has_puts and self.watch.team.refusal is None:
            self.quiet(order)
        return 0

    cdef bint begin(self, order) except -1:
        """Returns whether the call is being captured."""
        cdef bint captured = order.is_capturing()
        if captured:
            self.watch.exposed[:] = [True]
        elif not order.is_callers:  # a signal may say that earlier work is done with the array
            view_on_gpu(self.local, "the window", order)
        self.watch.sequence.begin(order, captured)
        return captured

    cdef int end(self, order, bint captured, objects) except -1:
        self.watch.sequence.end(order, captured, (self, objects))
        if not order.is_callers:
            order.finish("")
            self.watch.check()
        return 0

    cdef int launch(self, order, u64 verb, u64 source, u64 amount, u64 offset, int peer,
                    int signal, double timeout) except -1:
        cdef WindowCall call = WindowCall(self.handle, verb, source, amount, offset, peer, signal)
        if timeout != INFINITY:
            call.window.milliseconds = <u64>ceil(min(max(timeout, 1e-3), 1e12) * 1e3)
        if not self.uses_kernels:  # the host writes off-node packets, and waits for them
            order.finish(f"the host issues the copies, as {self.context.why}")
            call.window.peers, call.window.status = self.peers.data(), self.watch.status
            (<ProxyThread>self.context.proxy.thread).native.wake()
            with nogil:
                perform(call)
            return self.watch.check()
        self.device.runtime.launch(self.context.gpu.kernels["sdmacoll_window_call"], 1, 1,
                                   order.stream, (<char*>&call)[:sizeof(call)])
        if self.context.uses_proxy:
            (<ProxyThread>self.context.proxy.thread).native.wake()
        return 0
