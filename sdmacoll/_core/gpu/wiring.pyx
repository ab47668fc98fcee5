"""The state of a communicator's exchanges: one for kernels, in GPU memory, and one for the host."""

cimport cython

from ..._base.native cimport Queue
from ..._gpu.native cimport Handshake, Status
from .watch cimport Watch


cdef enum:
    ROW = 128  # of counters, for each peer


cdef u64 post_bytes(int size) noexcept:
    """What one Wiring takes of a network proxy's post."""
    return size * (ROW + 4 * sizeof(Handshake))


@cython.final
cdef class Wiring:
    def __init__(self, boot, context, Watch watch, bint by_host):
        cdef int rank = boot.rank, size = boot.size, peer
        cdef u64 pair = 2 * sizeof(Handshake), inbox
        lease = watch.lease
        if by_host:
            signals = context.share_on_host(boot, lease, size * ROW)
            handshakes = context.share_on_host(boot, lease, size * pair).targets
        else:
            signals = context.share_signals(boot, lease, size * ROW)
            handshakes = context.share_on_gpus(boot, lease, size * pair)[1]
        inbox = signals.for_host if by_host else signals.for_kernels
        self.links.resize(size)
        self.neighbours.resize(size)
        for peer, queue in enumerate(context.queues(by_host)):
            self.links[peer].inbox = <u64*>(inbox + peer * ROW)
            self.links[peer].outbox = <u64*>(<u64>signals.targets[peer] + rank * ROW)
            self.links[peer].queue = <const Queue*><u64>queue
            self.neighbours[peer].incoming = <Handshake*>(<u64>handshakes[rank] + peer * pair)
            self.neighbours[peer].outgoing = <Handshake*>(<u64>handshakes[peer] + rank * pair)
        if context.spans_machines:
            self.connect_off_node(context, watch.net_proxy, rank, by_host)
        self.model.rank = rank
        self.model.links, self.model.neighbours = self.links.data(), self.neighbours.data()
        self.model.status = watch.status if by_host else <Status*>watch.for_kernels
        if not by_host:
            self.model.links = <Link*><u64>context.upload(
                lease, <u64>self.links.data(), size * sizeof(Link))
            self.model.neighbours = <Neighbour*><u64>context.upload(
                lease, <u64>self.neighbours.data(), size * sizeof(Neighbour))

    cdef int connect_off_node(self, context, net_proxy, int rank, bint by_host) except -1:
        cdef u64 pair = 2 * sizeof(Handshake), row = post_bytes(1), ours, theirs
        posts, for_kernels, for_host = net_proxy.reserve(post_bytes(self.links.size()))
        for peer in context.off_node_ranks:
            ours = (for_host if by_host else for_kernels) + peer * row
            theirs = posts[peer] + rank * row
            self.links[peer].inbox, self.links[peer].outbox = <u64*>ours, <u64*>theirs
            self.links[peer].queue = <const Queue*><u64>net_proxy.queue(by_host)
            self.neighbours[peer].incoming = <Handshake*>(ours + ROW)
            self.neighbours[peer].outgoing = <Handshake*>(ours + ROW + pair)
            self.neighbours[peer].off_node = theirs + ROW
        return 0
