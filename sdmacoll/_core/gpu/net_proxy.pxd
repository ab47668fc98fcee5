cimport cython
from libcpp cimport bool

from ..._base.native cimport u32, u64
from ..._gpu.device cimport arena_of, offset_of
from ..._gpu.proxy_thread cimport ProxyOp, RingControl
from ..._transport.net.native cimport NetRegion, Span
from ..._transport.net.transport cimport NetTransport


cdef extern from "net_proxy.h" namespace "sdmacoll" nogil:
    const int kMostOffNodeRanks

    u64 off_node_address(int rank, u64 region, u64 offset) noexcept

    cdef struct NetProxyLayout:
        Span post
        u64 post_for_kernels
        u64 inbox
        u64 outbox
        u64 buffer_bytes
        u64 mailboxes
        const u64* arena_bases
        const u64* arena_sizes
        u64 arenas
        const u64* closed
        bool stays_mapped
        bool is_direct

    # Its methods link only into this module.
    cdef cppclass NativeNetProxy "sdmacoll::NetProxy"(ProxyOp):
        @staticmethod
        u64 box_bytes() noexcept
        NativeNetProxy(NetRegion* net_region, int rank, int size, NetProxyLayout layout) except +
        void add_ring(const u32* words, u64 nbytes, RingControl* control, u64 quiets) except +
        bool awaits(int rank) noexcept
        bool is_busy() noexcept
        bool is_dismissed() noexcept
        const char* fault() noexcept

    cdef struct ProducerState:
        u64 reserved

    cdef struct QueueFields "sdmacoll::Queue":
        u64* ring
        u64 bytes
        const u64* rptr
        u64* wptr
        u64* doorbell
        u64* quiets_done
        ProducerState* state


cdef struct OwnQueue:
    QueueFields queue
    ProducerState producers


@cython.final
cdef class NetProxy:
    cdef NativeNetProxy* native
    cdef NetTransport transport
    cdef object pinned
    cdef int size
    cdef u64 reserved  # bytes of the post
    cdef OwnQueue host_queue
    cdef u64 kernel_queue

    cdef void add_ring(self, OwnQueue* own, u64 home, u64 offset, u64 base) except *


cdef inline u64 off_node_place(int rank, u64 place) noexcept nogil:
    return off_node_address(rank, arena_of(place) + 1, offset_of(place))
