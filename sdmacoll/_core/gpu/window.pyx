"""A window in GPU memory. Its puts and waits are kernels that call what users' kernels do.

Without a caller's stream, each call is complete when it returns. A window that spans machines is in
pinned host memory, where the network can write without the target's GPU or its runtime.
"""

cimport cython
from libc.math cimport INFINITY, ceil

from ..._base.native cimport Queue, kPut, load_system
from ..._gpu.native cimport (
    Status, WindowCall, kBounceBytes, kWindowOffNodeGet, kWindowPut, kWindowPutAndQuiet,
    kWindowQuiet, kWindowWait)
from ..call.buffers cimport READ, WRITE, overlap
from ..runtime.executor cimport TeamStall
from ..runtime.team cimport Team, is_off_node
from ..runtime.wait cimport OVER, STILL, Sign, wait_patiently
from .net_proxy cimport wake_net_proxies

from types import SimpleNamespace

import numpy as np

from ..._gpu.copies import GpuCopy
from ..call import gpu_packing as packing
from ..call.gpu_views import view_on_gpu


cdef enum:
    MOST_PENDING = 256  # beyond this we call quiet ourselves, so that held buffers are bounded
    LINE = 128
    COPYING_THREADS = 256
    BYTES_FOR_A_THREAD = 64
    LONGEST_FOR_A_BLOCK = 256 << 10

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
        cdef u64 row = (signals * sizeof(u64) // LINE + 1) * LINE
        self.context, self.device, self.pending = context, context.gpu.device, []
        self.watch = Watch(team, context)
        self.watch.lease.callback(self.pending.clear)  # a window may be dropped with puts under way
        if context.off_node_ranks:
            self.place_on_hosts(boot, sizes, row)
        else:
            self.place_on_gpus(boot, sizes, row)
        self.handle.peers = <WindowPeer*><u64>context.upload(
            self.watch.lease, <u64>self.peers.data(), team.size * sizeof(WindowPeer))
        self.handle.status = <Status*>self.watch.for_kernels
        self.handle.size, self.handle.signals = team.size, signals

    cdef int place_on_gpus(self, boot, list sizes, u64 row) except -1:
        self.block, arrays = self.context.share_on_gpus(boot, self.watch.lease, sizes[boot.rank])
        counters = self.context.share_on_gpus(boot, self.watch.lease, boot.size * row)[1]
        for peer, queue in enumerate(self.context.queues()):
            self.host_inboxes.push_back(0)
            self.peers.push_back(WindowPeer(
                data=arrays[peer], bytes=sizes[peer],
                inbox=<u64*><u64>(counters[boot.rank] + peer * row),
                outbox=<u64*><u64>(counters[peer] + boot.rank * row),
                queue=<const Queue*><u64>queue, bounce=0, bounce_lock=NULL))
        return 0

    cdef int place_on_hosts(self, boot, list sizes, u64 row) except -1:
        """A rank's memory has its bounce buffer, its counters and then its array."""
        cdef u64 counters = kBounceBytes, array = counters + (boot.size * row // 512 + 1) * 512
        cdef u64 start, lock = 0
        net_proxy = self.watch.open_net_proxy(boot, array + sizes[boot.rank])
        self.block = SimpleNamespace(
            address=net_proxy.for_kernels + array, nbytes=sizes[boot.rank], owner=net_proxy.pinned)
        lock = self.context.upload(self.watch.lease, <u64>&lock, sizeof(lock))
        for peer, mapped in enumerate(self.context.reach_pinned(boot, net_proxy.pinned)):
            start = mapped + net_proxy.start if mapped else net_proxy.address_on(peer)
            self.host_inboxes.push_back(net_proxy.for_host + counters + peer * row)
            self.peers.push_back(WindowPeer(
                data=start + array, bytes=sizes[peer],
                inbox=<u64*><u64>(net_proxy.for_kernels + counters + peer * row),
                outbox=<u64*><u64>(start + counters + boot.rank * row),
                queue=<const Queue*><u64>(0 if mapped else net_proxy.queue),
                bounce=0 if mapped else net_proxy.for_kernels, bounce_lock=<u64*>lock))
        return 0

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
        return self.get(buffer, peer, offset, there)

    cdef int put(self, Buffer buffer, int peer, u64 offset, int signal) except -1:
        cdef u64 left = buffer.nbytes
        order = buffer.order
        if len(self.pending) >= MOST_PENDING and not order.is_capturing():
            self.quiet(order)
        with self.context.gpu.current():
            captured = self.begin(order)
            if not captured:
                self.pending.append(buffer.owner)
            if self.peers[peer].queue == NULL and left > LONGEST_FOR_A_BLOCK:
                GpuCopy(self.context.gpu, self.peers[peer].data + offset, buffer.address,
                        [(left, 1)], True, None, True).enqueue(order.stream)
                left = 0
            self.has_puts = True
            self.launch(order, <u64>kWindowPut if order.is_callers else <u64>kWindowPutAndQuiet,
                        buffer.address, left, offset, peer, signal, INFINITY)
            self.end(order, captured, buffer.owner if captured else None)
        if not order.is_callers:
            self.pending.clear()
        return 0

    cdef int get(self, Buffer buffer, int peer, u64 offset, u64 source) except -1:
        """No packet does it, since they may not write to cached memory. Nor does the runtime, whose
        copy could queue behind one that waits for a kernel."""
        order = buffer.order
        with self.context.gpu.current():
            captured = self.begin(order)
            if is_off_node(self.watch.team, peer):
                self.launch(order, kWindowOffNodeGet, buffer.address, buffer.nbytes, offset, peer,
                            0, INFINITY)
            else:
                GpuCopy(self.context.gpu, buffer.address, source, [(buffer.nbytes, 1)], True, None,
                        True).enqueue(order.stream)
            for unpacking in buffer.copies or () if order.is_callers else ():
                unpacking.enqueue(order.stream)
            self.end(order, captured, (buffer.owner, buffer.copies))
        return 0 if order.is_callers else buffer.deliver()

    cdef int quiet(self, order) except -1:
        with self.context.gpu.current():
            captured = self.begin(order)
            self.launch(order, kWindowQuiet, 0, 0, 0, 0, 0, INFINITY)
            self.end(order, captured, self.pending[:])
            if not captured:
                self.pending.clear()
        return 0

    cdef int wait_signal(self, int peer, u64 count, int signal, double timeout, order) except -1:
        cdef Team team = self.watch.team
        if order.is_callers:  # not in sequence, or it would hold up puts
            with self.context.gpu.current():
                if order.is_capturing():
                    self.watch.exposed[:] = [True]
                self.launch(order, kWindowWait, 0, count, 0, peer, signal, timeout)
                self.watch.sequence.hold(order, None if order.is_capturing() else self)
            return 0
        cdef CounterStall stall = CounterStall.__new__(CounterStall)
        stall.team, stall.watch, stall.polls = team, self.watch, True
        stall.peer, stall.signal, stall.count = peer, signal, count
        stall.bell = team.bell_of(peer)
        stall.address = self.host_inboxes[peer] + signal * sizeof(u64)
        if not self.host_inboxes[peer]:
            stall.device, stall.address = self.device, <u64>(self.peers[peer].inbox + signal)
        return wait_patiently(stall, timeout)

    cdef object device_handle(self):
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
        self.watch.sequence.end(order, captured)
        self.watch.sequence.hold(order, (self, objects))
        if not order.is_callers:
            order.finish("")
            self.watch.check()
        return 0

    cdef int launch(self, order, u64 verb, u64 source, u64 amount, u64 offset, int peer,
                    int signal, double timeout) except -1:
        cdef u64 threads = 1
        if verb not in (kWindowWait, kWindowQuiet) and (
                self.peers[peer].queue == NULL or self.peers[peer].bounce):
            threads = min(amount // BYTES_FOR_A_THREAD + 1, <u64>COPYING_THREADS)
        cdef WindowCall call = WindowCall(
            self.handle, verb, source, amount, offset, threads, peer, signal)
        if timeout != INFINITY:
            call.window.milliseconds = <u64>ceil(min(max(timeout, 1e-3), 1e12) * 1e3)
        self.device.runtime.launch(self.context.gpu.kernels["sdmacoll_window_call"], 1, threads,
                                   order.stream, (<char*>&call)[:sizeof(call)])
        if self.watch.net_proxy is not None:
            wake_net_proxies()
        return 0
