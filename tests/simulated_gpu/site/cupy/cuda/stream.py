import ctypes
import threading
from collections import defaultdict

from . import runtime


class _Current(threading.local):
    def __init__(self):
        self.stacks = defaultdict(lambda: [Stream.null])  # by device


_current = _Current()


def get_current_stream(device_id=-1):
    return _current.stacks[runtime.getDevice() if device_id == -1 else device_id][-1]


def _or_current(stream):
    return get_current_stream() if stream is None else stream


class Event:
    def __init__(self, block=False, disable_timing=False, interprocess=False):
        flags = block | disable_timing << 1 | interprocess << 2
        self.ptr = runtime._get("hipEventCreateWithFlags", flags)
        runtime._release_with(self, "hipEventDestroy", self.ptr)

    @property
    def done(self):
        return runtime._is_done("hipEventQuery", self.ptr)

    def record(self, stream=None):
        runtime._call("hipEventRecord", self.ptr, _or_current(stream).ptr)

    def synchronize(self):
        runtime._call("hipEventSynchronize", self.ptr)


class Graph:
    def __init__(self, graph):
        self.graph = graph
        self.graphExec = runtime._get("hipGraphInstantiate", graph, None, None, 0)
        runtime._release_with(self, "hipGraphDestroy", graph)
        runtime._release_with(self, "hipGraphExecDestroy", self.graphExec)

    def launch(self, stream=None):
        runtime._call("hipGraphLaunch", self.graphExec, _or_current(stream).ptr)


class _BaseStream:
    def __init__(self, ptr, device_id=-1):
        self.ptr, self.device_id = ptr, device_id

    def __eq__(self, other):
        return isinstance(other, _BaseStream) and self.ptr == other.ptr

    def __hash__(self):
        return self.ptr

    def __cuda_stream__(self):
        return 0, self.ptr

    def _stack(self):
        device = runtime.getDevice()
        if self.device_id not in (-1, device):
            raise RuntimeError(f"a stream of device {self.device_id} was used on device {device}")
        return _current.stacks[device]

    def __enter__(self):
        self._stack().append(self)
        return self

    def __exit__(self, *exception):
        self._stack().pop()

    def use(self):
        self._stack()[-1] = self
        return self

    @property
    def done(self):
        return runtime._is_done("hipStreamQuery", self.ptr)

    def synchronize(self):
        runtime._call("hipStreamSynchronize", self.ptr)

    def record(self, event=None):
        event = event or Event(disable_timing=True)
        event.record(self)
        return event

    def wait_event(self, event):
        runtime._call("hipStreamWaitEvent", self.ptr, event.ptr, 0)

    def begin_capture(self, mode=None):
        mode = runtime.streamCaptureModeRelaxed if mode is None else mode
        runtime._call("hipStreamBeginCapture", self.ptr, mode)

    def end_capture(self):
        graph = ctypes.c_int64()
        runtime._call("hipStreamEndCapture", self.ptr, ctypes.byref(graph))
        return Graph(graph.value)

    def is_capturing(self):
        status = ctypes.c_int()
        runtime._call("hipStreamIsCapturing", self.ptr, ctypes.byref(status))
        return status.value != 0


class Stream(_BaseStream):
    def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
        if null or ptds:
            super().__init__(0 if null else 2)
            return
        ptr = runtime._get("hipStreamCreateWithPriority", int(non_blocking), priority or 0)
        super().__init__(ptr, runtime.getDevice())
        runtime._release_with(self, "hipStreamDestroy", ptr)


Stream.null = Stream(null=True)
