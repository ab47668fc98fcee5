"""Uses the GPU layer as another extension would: through its .pxd files, linking none of it."""

from sdmacoll._base.native cimport u64
from sdmacoll._gpu.proxy_thread cimport ProxyThread
from sdmacoll._gpu.runtime cimport Runtime, kNotReady


def run(Runtime runtime, ProxyThread proxy, u64 clear, u64 target, u64 source):
    """Copy 256 bytes on one stream, then clear the first two words on another."""
    cdef u64 first = runtime.stream_create(), second = runtime.stream_create()
    cdef u64 event = runtime.event_create()
    cdef u64[2] arguments = [target, 2]
    cdef int code, capturing = 1
    with nogil:
        code = (runtime.native.set_device(0)
                or runtime.native.stream_is_capturing(first, &capturing)
                or runtime.native.copy_async(target, source, 256, first)
                or runtime.native.event_record(event, first)
                or runtime.native.stream_wait_event(second, event)
                or runtime.native.launch(clear, 1, 1, second, arguments, sizeof(arguments)))
        while runtime.native.stream_query(second) == kNotReady:
            proxy.native.wake()
        code = code or runtime.native.event_query(event)
    runtime.check(code, "a call without the GIL")
    assert not capturing and proxy.native.fault() == NULL and proxy.native.progress_bell() != NULL
