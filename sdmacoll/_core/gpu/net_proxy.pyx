"""Sets up a team's way to other machines, for kernels. net_proxy.h says how it works."""

cimport cython
from libc.string cimport memset
from libcpp cimport bool

from ..._base.native cimport Bell, u64
from ..._gpu.device cimport Device
from ..._transport.net.native cimport NetRegion, Span
from ..._transport.net.transport cimport NetTransport
from ..runtime.team cimport Team

from ..._base.errors import Error
from ..._transport.net.connect import fresh_ids, share_window


cdef extern from "net_proxy.h" namespace "sdmacoll" nogil:
    const int kMostOffNodeRanks
    const u64 kRingBytes "sdmacoll::ProxyRing::kBytes"

    u64 off_node_address(int rank, u64 offset) noexcept

    cdef struct ProxyRing:
        u64 wptr, doorbell, rptr, quiets_done

    cdef struct NetProxyLayout:
        Span pinned
        u64 for_kernels
        const u64* closed

    cdef cppclass NativeNetProxy "sdmacoll::NetProxy":
        NativeNetProxy(NetRegion* region, int size, NetProxyLayout layout) except +
        @staticmethod
        void wake() noexcept
        @staticmethod
        Bell* wake_bell() noexcept
        @staticmethod
        void stop_thread() noexcept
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


cdef enum:
    PAGE = 4096

cdef u64 RING_ROOM = (sizeof(ProxyRing) // PAGE + 1) * PAGE


cdef void wake_net_proxies() noexcept nogil:
    NativeNetProxy.wake()


def stop_thread():
    with nogil:
        NativeNetProxy.stop_thread()


@cython.final
cdef class NetProxy:
    """It has `nbytes` of zeros in pinned memory, which the other ranks' kernels can reach."""

    cdef NativeNetProxy* native
    cdef NetTransport transport
    cdef int size
    cdef readonly object pinned
    cdef readonly u64 start                  # of those bytes in `pinned`
    cdef readonly u64 for_kernels, for_host  # their address
    cdef readonly u64 queue                  # it leads to all ranks on other machines

    def __init__(self, boot, Team team, context, lease, u64 nbytes, u64 closed):
        """Collective. `closed` is that of a NetProxyLayout."""
        cdef OwnQueue own
        if team.size > kMostOffNodeRanks:
            raise Error(
                f"GPU arrays reach at most {kMostOffNodeRanks} ranks, not {team.size}; Split the "
                "communicator, or pass host arrays")
        team.transport.renumber(fresh_ids(boot))
        self.size, self.transport, self.start = team.size, team.transport.sibling(), RING_ROOM
        taken = []

        def take():
            taken.append(context.gpu.take_pinned(RING_ROOM + nbytes))

        boot.attempt("pin host memory", take)
        self.pinned = taken[0]
        cdef Span pinned = Span(self.pinned.block.address, RING_ROOM + nbytes)
        cdef ProxyRing* ring = <ProxyRing*><u64>self.pinned.for_kernels
        self.for_kernels, self.for_host = <u64>ring + RING_ROOM, pinned.address + RING_ROOM
        block = context.gpu.allocate(sizeof(OwnQueue))
        lease.callback(self.dismantle, block)
        self.queue = block.address
        memset(&own, 0, sizeof(OwnQueue))
        own.queue = QueueFields(<u64*>ring, kRingBytes, &ring.rptr, &ring.wptr, &ring.doorbell,
                                &ring.quiets_done, &(<OwnQueue*>self.queue).producers)
        (<Device>context.gpu.device).copy(self.queue, <u64>&own, sizeof(OwnQueue))
        self.transport.open(sizeof(u64), 0, Span(0, 0), pinned, NativeNetProxy.wake_bell())
        share_window(boot, self.transport)
        self.native = new NativeNetProxy(
            self.transport.region, team.size, NetProxyLayout(pinned, <u64>ring, <u64*>closed))

    def address_on(self, int rank):
        """Of that rank's bytes, as packets name them."""
        return off_node_address(rank, RING_ROOM)

    def awaited(self):
        """The ranks that have yet to confirm a packet."""
        return [rank for rank in range(self.size)
                if self.native != NULL and self.native.awaits(rank)]

    def is_busy(self):
        return self.native != NULL and self.native.is_busy()

    def fault(self):
        if self.native == NULL or self.native.fault() == NULL:
            return None
        return self.native.fault().decode()

    def is_unused(self):
        """Whether all ranks have left, and nothing is on its way."""
        return self.native != NULL and self.native.is_dismissed() and self.fault() is None

    def dismantle(self, _queue):
        del self.native
        self.native = NULL
        self.transport.reap()
        self.pinned = None
