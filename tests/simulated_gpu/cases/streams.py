import ctypes
import threading

import cupy
import numpy as np
from cupy.cuda import Stream

from .common import DEFAULT, call, get, held, kernel, pinned, status


def clear(array, stream):
    call("hipMemsetAsync", array.data.ptr, 0, array.nbytes, stream.ptr)


def null_stream_orders_only_blocking_streams():
    data, blocking, free = cupy.empty(1), Stream(), Stream(non_blocking=True)
    with held(Stream.null):
        clear(data, blocking)
        clear(data, free)
        free.synchronize()
        assert not blocking.done
    with held(blocking):
        assert not Stream.null.done


def events_and_dlpack_order_streams():
    data, first, second = cupy.empty(1), Stream(non_blocking=True), Stream(non_blocking=True)
    with held(first), first:
        event = first.record()
        data.__dlpack__(stream=-1)
        assert second.done
        data.__dlpack__(stream=second.ptr)
        assert not event.done
        assert not second.done
    second.synchronize()
    assert event.done


def some_calls_wait_for_the_device():
    host, word = np.zeros(1), cupy.empty(1)
    stream = Stream(non_blocking=True)
    for waiter in [
        ("hipFree", get("hipMalloc", 8)),
        ("hipHostFree", get("hipHostMalloc", 8, 0)),
        ("hipDeviceSynchronize",),
        ("hipMemcpyAsync", word.data.ptr, host.ctypes.data, 8, DEFAULT, stream.ptr),
    ]:
        with held(stream) as gate:
            threading.Timer(0.02, setattr, (gate, "value", 1)).start()
            call(*waiter)
            assert gate.value == 1, waiter


def graphs_replay_with_the_arguments_of_the_capture():
    data, stream, side = cupy.zeros(2, "uint64"), Stream(), Stream(non_blocking=True)
    kernel("store").compile()
    stream.begin_capture()
    kernel("store")((1,), (1,), (data, 7), stream=stream)
    side.wait_event(stream.record())
    call("hipMemcpyAsync", data[1:].data.ptr, data.data.ptr, 8, DEFAULT, side.ptr)
    stream.wait_event(side.record())
    graph = stream.end_capture()
    for _ in range(2):
        assert data.tolist() == [0, 0]
        graph.launch(stream)
        assert data.tolist() == [7, 7]
        data.fill(0)


def illegal_calls_invalidate_a_capture():
    stream, data, out = Stream(), cupy.empty(1), ctypes.byref(ctypes.c_void_p())
    for error, *illegal in [
        (900, "hipMalloc", out, 8),
        (900, "hipStreamSynchronize", stream.ptr),
        (900, "hipDeviceSynchronize"),
        (906, "hipMemsetAsync", data.data.ptr, 0, 8, 0),
    ]:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        assert status(*illegal) == error
        assert status("hipStreamEndCapture", stream.ptr, out) == 901
    side = Stream(non_blocking=True)
    stream.begin_capture()
    side.wait_event(stream.record())
    clear(data, side)
    assert status("hipStreamEndCapture", stream.ptr, out) == 904


def one_queue_is_shared_within_a_priority():
    word, data = pinned(), cupy.empty(1)
    same, higher = Stream(non_blocking=True), Stream(non_blocking=True, priority=-1)
    with held(Stream(non_blocking=True)):
        call("hipMemcpyAsync", ctypes.addressof(word), data.data.ptr, 8, DEFAULT, same.ptr)
        clear(data, higher)
        higher.synchronize()
        assert not same.done
    same.synchronize()
    assert word.value == 0


CASES = [
    null_stream_orders_only_blocking_streams,
    events_and_dlpack_order_streams,
    some_calls_wait_for_the_device,
    graphs_replay_with_the_arguments_of_the_capture,
    illegal_calls_invalidate_a_capture,
]
