"""The stream on which a call's GPU work is put in order."""

import operator
from typing import Any

from ..._gpu.context import Gpu, Mark, this_gpu
from ..runtime.wait import wait_until


class Order:
    """The caller's stream, or else one of our own, which is made when it is first needed."""

    def __init__(self, timeout: float | None, stream: Any = None) -> None:
        self.is_callers = stream is not None
        self._callers = stream  # keeps its handle valid
        self._timeout = timeout
        self._gpu: Gpu | None = None
        self._handle = _handle_of(stream) if self.is_callers else None

    def __del__(self) -> None:
        if self._gpu and self._handle:
            self._gpu.spare_streams.append(self._handle)

    @property
    def stream(self) -> int:
        if self._handle is None:
            self._gpu = this_gpu()
            self._handle = self._gpu.take_stream()
        return self._handle

    def is_capturing(self) -> bool:
        if not self.is_callers:
            return False
        gpu = this_gpu()
        with gpu.current():
            return gpu.runtime.stream_is_capturing(self.stream)

    def refuse_capture(self, reason: str) -> None:
        if self.is_capturing():
            raise ValueError(f"this call cannot be captured in a graph: {reason}")

    def finish(self, reason: str) -> None:
        """Wait for the work that is on the stream now, because of `reason`."""
        self.refuse_capture(reason)
        gpu = this_gpu()
        event = gpu.take_event()
        with gpu.current():
            gpu.runtime.event_record(event, self.stream)
            what = "a call is waiting for the GPU work that comes before it"
            wait_until(lambda: gpu.runtime.event_query(event), what, self._timeout)
        gpu.spare_events.append(event)


class Sequence:
    """Keeps calls in their order, though they are put on different streams.

    Call `begin` and `end` with the device current.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        gpu.stock_marks()
        # An event that was last recorded in a capture cannot be used outside it.
        self._events = {captured: gpu.take_event() for captured in (False, True)}
        self._last: dict[bool, Order] = {}  # where each was last recorded
        self._marks: dict[int, Mark] = {}  # the last on each stream

    def __del__(self) -> None:
        self._gpu.spare_events.extend(self._events.values())

    def begin(self, order: Order, captured: bool) -> None:
        runtime, last = self._gpu.runtime, self._last.get(captured, order).stream
        if captured:
            self.finish()  # a graph cannot wait for what came before it
        if last != order.stream and (runtime.stream_is_capturing(last) if captured else self):
            runtime.stream_wait_event(order.stream, self._events[captured])

    def end(self, order: Order, captured: bool, objects: Any) -> None:
        self._gpu.runtime.event_record(self._events[captured], order.stream)
        self._last[captured] = order
        if not captured:
            self.hold(order, objects)

    def hold(self, order: Order, objects: Any) -> None:
        """Keep `objects` for the work now on the stream, which `finish` will wait for."""
        if mark := self._gpu.hold(order.stream, objects):
            self._marks = {key: old for key, old in self._marks.items() if not old.is_passed()}
            self._marks[order.stream] = mark

    def __bool__(self) -> bool:
        """Whether any call is still on a stream."""
        return not all(mark.is_passed() for mark in list(self._marks.values()))

    def finish(self) -> None:
        """It needs no timeout of its own, since the watchdog ends kernels that outlast theirs."""
        wait_until(lambda: not self, "a rank is waiting for the calls that it put on streams", None)


def _handle_of(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    stream = getattr(stream, "ptr", getattr(stream, "cuda_stream", stream))
    try:
        if not isinstance(stream, bool) and operator.index(stream) >= 0:
            return operator.index(stream)
    except TypeError:
        pass
    raise TypeError(f"stream must be a CuPy or torch stream, or its handle, not {stream!r}")
