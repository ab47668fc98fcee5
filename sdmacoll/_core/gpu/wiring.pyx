"""The state of a communicator's exchanges: one for kernels, in GPU memory, and one for the host."""

cimport cython

from ..._base.native cimport Queue
from ..._gpu.native cimport Greeting, Status
from .watch cimport Watch


cdef enum:
    ROW = 128  # of counters, for each peer


cdef u64 post_bytes(int size) noexcept:
    """What one Wiring takes of a bridge's post."""
    return size * (ROW + 4 * sizeof(Greeting))


@cython.final
cdef class Wiring:
    def __init__(self, boot, crew, Watch watch, bint by_host):
        cdef int rank = boot.rank, size = boot.size, peer
        cdef u64 pair = 2 * sizeof(Greeting), inbox
        lease = watch.lease
        if by_host:
            signals = crew.spread_on_host(boot, lease, size * ROW)
            greetings = crew.spread_on_host(boot, lease, size * pair).targets
        else:
            signals = crew.spread_signals(boot, lease, size * ROW)
            greetings = crew.spread_on_gpus(boot, lease, size * pair)[1]
        inbox = signals.for_host if by_host else signals.for_kernels
        self.links.resize(size)
        self.neighbours.resize(size)
        for peer, queue in enumerate(crew.queues(by_host)):
            self.links[peer].inbox = <u64*>(inbox + peer * ROW)
            self.links[peer].outbox = <u64*>(<u64>signals.targets[peer] + rank * ROW)
            self.links[peer].queue = <const Queue*><u64>queue
            self.neighbours[peer].incoming = <Greeting*>(<u64>greetings[rank] + peer * pair)
            self.neighbours[peer].outgoing = <Greeting*>(<u64>greetings[peer] + rank * pair)
        if crew.spans_machines:
            self.connect_far(crew, watch.bridge, rank, by_host)
        self.model.rank = rank
        self.model.links, self.model.neighbours = self.links.data(), self.neighbours.data()
        self.model.status = watch.status if by_host else <Status*>watch.for_kernels
        if not by_host:
            self.model.links = <Link*><u64>crew.upload(
                lease, <u64>self.links.data(), size * sizeof(Link))
            self.model.neighbours = <Neighbour*><u64>crew.upload(
                lease, <u64>self.neighbours.data(), size * sizeof(Neighbour))

    cdef int connect_far(self, crew, bridge, int rank, bint by_host) except -1:
        cdef u64 pair = 2 * sizeof(Greeting), row = post_bytes(1), ours, theirs
        posts, for_kernels, for_host = bridge.reserve(post_bytes(self.links.size()))
        for peer in crew.far_ranks:
            ours = (for_host if by_host else for_kernels) + peer * row
            theirs = posts[peer] + rank * row
            self.links[peer].inbox, self.links[peer].outbox = <u64*>ours, <u64*>theirs
            self.links[peer].queue = <const Queue*><u64>bridge.queue(by_host)
            self.neighbours[peer].incoming = <Greeting*>(ours + ROW)
            self.neighbours[peer].outgoing = <Greeting*>(ours + ROW + pair)
            self.neighbours[peer].far = theirs + ROW
        return 0
