"""The stream on which a call's GPU work is put in order."""

cimport cython

from ..._gpu.device cimport Visit

from numbers import Integral
from operator import index

from ..._gpu.context import this_gpu
from ..runtime.wait import wait_until


cdef enum:
    PER_THREAD_STREAM = 2  # the same handle means another stream in each thread

# Unfinished requests on GPU arrays, of any communicator. The host has yet to start some of their
# work, which a waiting kernel could hold up.
gpu_requests = set()


@cython.final
cdef class Order:
    """The caller's stream for one call, or else one of our own, which is made when it is needed."""

    def __init__(self, timeout, stream=None):
        self.timeout, self.callers = timeout, stream
        self.is_callers = self.has_handle = stream is not None
        if self.is_callers:
            self.handle, self.captures = handle_of(stream), -1

    def __del__(self):
        if self.gpu is not None:
            self.gpu.spare_streams.append(self.handle)

    @property
    def stream(self):
        return self.resolve()

    @property
    def ptr(self):
        return self.handle

    def orders_memory(self):
        """Whether a block may be reused in this stream's order. A bare handle may be destroyed."""
        return (self.is_callers and not isinstance(self.callers, Integral)
                and self.handle != PER_THREAD_STREAM and not self.is_capturing())

    cdef u64 resolve(self) except? 0:
        if not self.has_handle:
            gpu = this_gpu()
            self.handle = gpu.take_stream()
            self.gpu, self.has_handle = gpu, True
        return self.handle

    cpdef bint is_capturing(self) except -1:
        cdef Device device
        cdef Visit visit
        cdef int code, status = 0
        if self.captures < 0:
            device = this_gpu().device
            with nogil:  # the runtime may be locked until the watchdog ends a kernel
                visit = device.arrive()
                code = device.runtime.native.stream_is_capturing(self.handle, &status)
                device.depart(visit)
            device.runtime.check(code, "asking whether a stream is being captured")
            self.captures = status != 0
        return self.captures

    cdef int follow(self, gpu, u64 producer) except -1:
        """Come after the work that is now on an array's stream. A capture cannot."""
        cdef u64 stream = self.resolve(), event
        if producer == stream:
            return 0
        self.is_foreign = True
        if self.is_capturing():
            return 0
        cdef Device device = gpu.device
        event = gpu.take_event()
        with nogil:
            visit = device.arrive()
            code = device.runtime.native.event_record(event, producer)
            code = code or device.runtime.native.stream_wait_event(stream, event)
            device.depart(visit)
        gpu.spare_events.append(event)
        return device.runtime.check(code, "ordering a call after its array's stream")

    def refuse_capture(self, reason):
        if self.is_capturing():
            raise ValueError(f"this call cannot be captured in a graph: {reason}")

    def finish(self, reason):
        """Wait for the work that is on the stream now, because of `reason`."""
        self.refuse_capture(reason)
        gpu = this_gpu()
        event = gpu.take_event()
        with gpu.current():
            gpu.runtime.event_record(event, self.stream)
            what = "a call is waiting for the GPU work that comes before it"
            wait_until(lambda: gpu.runtime.event_query(event), what, self.timeout)
        gpu.spare_events.append(event)


@cython.final
cdef class Sequence:
    """Keeps calls in their order, though they are put on different streams. Use it with the device
    current."""

    def __init__(self, gpu):
        self.device, self.marks, self.last, self.latest = gpu.device, gpu.marks, [None, None], {}
        self.events = [gpu.take_event(), gpu.take_event()]
        self.gpu = gpu

    def __del__(self):
        if self.gpu is not None:
            self.gpu.spare_events.extend(self.events)

    cdef int begin(self, Order order, bint captured) except -1:
        cdef Order last = self.last[captured]
        cdef u64 stream = order.resolve()
        if captured:
            self.finish()  # a graph cannot wait for what came before it
        if last is None or last.handle == stream != PER_THREAD_STREAM:
            return 0
        if self.device.runtime.stream_is_capturing(last.handle) if captured else self.is_busy():
            if captured:  # the last call may have been in an earlier capture
                self.device.runtime.event_record(self.events[captured], last.handle)
            self.device.runtime.stream_wait_event(stream, self.events[captured])
        return 0

    cdef int end(self, Order order, bint captured) except -1:
        cdef int code = 0
        if not captured:
            with nogil:
                code = self.device.runtime.native.event_record(self.events[captured], order.handle)
        self.last[captured] = order
        return self.device.runtime.check(code, "recording an event")

    cdef int keep(self, Order order, Mark mark, objects) except -1:
        """Keep `objects` until the stream passes the mark, which `finish` will wait for."""
        self.marks.keep(order.handle, mark, objects)
        if order.handle not in self.latest:
            self.latest = {key: old for key, old in self.latest.items() if not old.is_passed()}
        self.latest[order.handle] = mark
        return 0

    cdef int hold(self, Order order, objects) except -1:
        """Likewise for the work that is now on the stream, which takes a launch."""
        mark = self.gpu.hold(order.handle, objects)
        return 0 if mark is None else self.keep(order, mark, None)

    cpdef bint is_busy(self) except -1:
        """Whether any call is still on a stream."""
        for mark in list(self.latest.values()):
            if not (<Mark>mark).is_passed():
                return True
        return False

    cdef int finish(self) except -1:
        """It needs no timeout of its own, since the watchdog ends kernels that outlast theirs."""
        what = "a rank is waiting for the calls that it put on streams"
        wait_until(lambda: not self.is_busy(), what, None)
        return 0


cdef u64 handle_of(stream) except? 0:
    handle = getattr(stream, "ptr", None)  # CuPy's
    if handle is None:
        handle = getattr(stream, "cuda_stream", stream)  # torch's
    if handle is stream and hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    try:
        if not isinstance(handle, bool) and index(handle) >= 0:
            return index(handle)
    except TypeError:
        pass
    raise TypeError(f"stream must be a CuPy or torch stream, or its handle, not {handle!r}")
