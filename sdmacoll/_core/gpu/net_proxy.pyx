"""Sets up a team's way to the GPUs of other machines. net_proxy.h says how it works."""

cimport cython
from libc.string cimport memset

from ..._gpu.device cimport MOST_ARENAS, Device
from ..._gpu.proxy_thread cimport ProxyThread
from ..runtime.team cimport Team

from ..._base import settings
from ..._base.errors import Error
from ..._transport.net.connect import fresh_ids, reaches_gpu_memory, share_window


cdef enum:
    PAGE = 4096
    RING_BYTES = 16 << 10
    RING_ROOM = RING_BYTES + PAGE  # with its control block
    SHORTEST_BUFFER = 64 << 10
    LONGEST_BUFFER = 2 << 20
    STAGING_OVER_INBOX = 8


def address_on(int rank, u64 place):
    """What packets call a place in the GPU heap of a rank on another machine."""
    return off_node_place(rank, place)


@cython.final
cdef class NetProxy:
    def __init__(self, boot, Team team, context, lease, u64 post_bytes, u64 closed,
                 bint stays_mapped):
        """Collective. `closed` and `stays_mapped` are those of a NetProxyLayout."""
        cdef Device device = context.gpu.device
        cdef OwnQueue for_kernels
        cdef u64 buffer = min(boot.share(settings.GPU_STAGING.get())) // STAGING_OVER_INBOX
        buffer = min(max(buffer // team.size // PAGE * PAGE, <u64>SHORTEST_BUFFER),
                     <u64>LONGEST_BUFFER)
        post_bytes = (post_bytes // PAGE + 1) * PAGE
        if team.size > kMostOffNodeRanks:
            raise Error(
                f"GPU arrays reach at most {kMostOffNodeRanks} ranks, not {team.size}; Split the "
                "communicator, or pass host arrays")
        is_direct = all(boot.share(
            settings.GPU_DIRECT.get()
            and reaches_gpu_memory(team.transport, context.gpu.runtime.vendor)))
        team.transport.renumber(fresh_ids(boot))
        self.size, self.transport = team.size, team.transport.sibling()
        taken = []

        def take():
            taken.append(context.gpu.allocate(sizeof(OwnQueue)))
            taken.append(context.gpu.take_pinned(post_bytes + 2 * (RING_ROOM + team.size * buffer)))

        boot.attempt("pin host memory", take)
        block, self.pinned = taken
        lease.callback(self.dismantle, context.gpu, block)
        cdef u64 start = self.pinned.block.address, inbox = start + post_bytes + 2 * RING_ROOM
        cdef u64 mailboxes = self.transport.open(
            NativeNetProxy.box_bytes(), 0, Span(0, 0), Span(inbox, team.size * buffer),
            (<ProxyThread>context.proxy.thread).native.wake_bell())
        share_window(boot, self.transport)
        cdef NetProxyLayout layout = NetProxyLayout(
            post=Span(start, post_bytes), post_for_kernels=self.pinned.for_kernels, inbox=inbox,
            outbox=inbox + team.size * buffer, buffer_bytes=buffer, mailboxes=mailboxes,
            arena_bases=&device.bases[0], arena_sizes=&device.sizes[0], arenas=MOST_ARENAS,
            closed=<u64*>closed, stays_mapped=stays_mapped, is_direct=is_direct)
        self.native = new NativeNetProxy(self.transport.region, team.rank, team.size, layout)
        self.add_ring(&self.host_queue, <u64>&self.host_queue, post_bytes, start)
        self.kernel_queue = block.address
        self.add_ring(&for_kernels, block.address, post_bytes + RING_ROOM, self.pinned.for_kernels)
        device.copy(block.address, <u64>&for_kernels, sizeof(OwnQueue))
        context.proxy.thread.add_proxy_op(<u64><ProxyOp*>self.native)

    cdef void add_ring(self, OwnQueue* own, u64 home, u64 offset, u64 base) except *:
        """Its producers will find `own` at `home`, and the pinned memory at `base`."""
        cdef RingControl* control = <RingControl*>(base + offset + RING_BYTES)
        cdef u64 ring = self.pinned.block.address + offset
        memset(own, 0, sizeof(OwnQueue))
        own.queue = QueueFields(
            <u64*>(base + offset), RING_BYTES, &control.rptr, &control.wptr, &control.doorbell,
            &control.quiets_done, &(<OwnQueue*>home).producers)
        self.native.add_ring(
            <u32*>ring, RING_BYTES, <RingControl*>(ring + RING_BYTES), <u64>&control.quiets_done)

    def queue(self, bint for_host):
        """It leads to all ranks on other machines."""
        return <u64>&self.host_queue.queue if for_host else self.kernel_queue

    def reserve(self, u64 nbytes):
        """Take zero-filled bytes of the post, as every rank does. Returns each rank's as packets
        name them, and then ours for kernels and for the host."""
        cdef u64 offset = self.reserved
        self.reserved += nbytes
        return ([off_node_address(rank, 0, offset) for rank in range(self.size)],
                self.pinned.for_kernels + offset, self.pinned.block.address + offset)

    def awaited(self):
        """The ranks that have yet to confirm or answer a packet."""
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

    def dismantle(self, gpu, _queue):
        del self.native
        self.native = NULL
        self.transport.reap()
        gpu.give_back(self.pinned)
