from libcpp cimport bool

from sdmacoll._base.native cimport Bell, Queue, u32, u64
from sdmacoll._gpu.runtime cimport GpuRuntime, Runtime


cdef extern from "proxy_engine.h" namespace "sdmacoll" nogil:
    cdef struct RingControl:
        u64 wptr
        u64 doorbell
        u64 rptr
        u64 quiets_done

    cdef cppclass ProxyOp:
        pass

    cdef cppclass NativeProxy "sdmacoll::ProxyThread":
        # Any module may call these five. The rest link only into proxy_thread.
        void wake() noexcept
        Bell* wake_bell() noexcept
        Bell* progress_bell() noexcept
        const char* fault() noexcept
        bool stopped() noexcept

        NativeProxy(GpuRuntime* runtime, int device, u64 stream) except +
        void add_ring(const u32* words, u64 nbytes, RingControl* control) except +
        const Queue* create_host_queue(u64 nbytes) except +
        void register_signals(
            u64 owner, u64 device_address, u64 host_address, u64 nbytes, Bell* bell) except +
        void add_proxy_op(ProxyOp* proxy_op) except +
        void unregister(u64 owner) noexcept
        bool idle() noexcept
        void request_stop() noexcept


cdef class ProxyThread:
    cdef NativeProxy* native  # valid for the life of the process
    cdef Runtime runtime
