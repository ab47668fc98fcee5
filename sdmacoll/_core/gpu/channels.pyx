"""Lays out a communicator's channels between GPUs. channel.h says how they work."""

cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport Queue
from ..._gpu.native cimport (
    Handshake, kBySdma, kByStores, kChannelKinds, kHandshakes, kMaxCopyBytes, kSlots)


cdef enum:
    LINE = 128
    LONGEST_SHORT = 256 << 10  # by AMD's figures, SDMA loses to stores well beyond here
    SHORTEST_SLOT = 2 << 10
    SHORTEST_OFF_NODE_SLOT = 16 << 10
    LONGEST_OFF_NODE_SLOT = 512 << 10
    SHORTEST_PIECE = 16 << 10
    SHORTEST_STEP = 16 << 20   # so that an SDMA engine gets megabytes at a time

cdef enum:  # a rank's counters for one peer, a line for each
    HANDSHAKES_ARRIVED
    STORES_ARRIVED
    STORES_FREED
    SDMA_FREED
    SDMA_ARRIVED  # engines write these two
    SDMA_LANDED
    COUNTERS


cdef Sizes sizes_for(u64 staging_bytes, const Topology* topology) noexcept:
    """The staging holds each on-node peer's long slots, short ones of an eighth of their size, and
    the schedule's work space. Pinned memory holds an eighth of it in each direction."""
    cdef u64 work_slots = topology.widest + 3 * topology.levels + 3
    cdef u64 slot = 8 * staging_bytes // (9 * kSlots * (topology.widest - 1) + 8 * work_slots)
    slot = min(max(slot - slot % SHORTEST_SLOT, <u64>SHORTEST_SLOT), kMaxCopyBytes)
    cdef u64 off_node = staging_bytes // (8 * kSlots * topology.size) // LINE * LINE
    return Sizes(
        longest_short=min(slot // 8, <u64>LONGEST_SHORT), long_slot=slot,
        off_node_slot=min(max(off_node, <u64>SHORTEST_OFF_NODE_SLOT), <u64>LONGEST_OFF_NODE_SLOT),
        limits=Limits(work_bytes=work_slots * slot, shortest_piece=min(<u64>SHORTEST_PIECE, slot),
                      longest_piece=slot, shortest_step=SHORTEST_STEP, uses_all_rails=True,
                      transposes=False, group_size=0))


cdef inline void point_at_counters(Channel* channel, u64 ours, u64 theirs, int arrived,
                                   int freed) noexcept:
    channel.arrived, channel.freed = <u64*>(ours + arrived * LINE), <u64*>(ours + freed * LINE)
    channel.peers_arrived = <u64*>(theirs + arrived * LINE)
    channel.peers_freed = <u64*>(theirs + freed * LINE)


@cython.final
cdef class Channels:
    def __init__(self, boot, context, watch, Sizes sizes):
        """Collective."""
        cdef vector[Channel] table = vector[Channel](<size_t>(boot.size * kChannelKinds))
        self.sizes = sizes
        self.has_sdma = context.name == "hardware"
        self.connect_on_node(boot, context, watch.lease, table.data())
        if context.off_node_ranks:
            self.connect_off_node(boot, context, watch, table.data())
        self.table = <Channel*><u64>context.upload(
            watch.lease, <u64>table.data(), table.size() * sizeof(Channel))

    cdef int connect_on_node(self, boot, context, lease, Channel* table) except -1:
        cdef u64 peers = len(context.on_node_ranks) - 1, here, there
        cdef u64 row = COUNTERS * LINE + kSlots * sizeof(Handshake)
        cdef u64 short_slot = self.sizes.longest_short if self.has_sdma else self.sizes.long_slot
        cdef u64 slots = kSlots * (short_slot + self.sizes.long_slot * self.has_sdma)
        cdef u64 grid_bytes = (sizeof(GridState) // LINE + 1) * LINE
        cdef Channel* channels
        cdef int rank = boot.rank, own = context.on_node_ranks.index(rank), index, peer
        rows = context.share_on_gpus(boot, lease, grid_bytes + peers * row)[1]
        staging = context.share_on_gpus(
            boot, lease, peers * slots + self.sizes.limits.work_bytes, zeroed=False)[1]
        self.grid, self.work = <GridState*><u64>rows[rank], staging[rank] + peers * slots
        queues = context.queues()
        for index, peer in enumerate(context.on_node_ranks):
            if peer == rank:
                continue
            channels = table + peer * kChannelKinds
            here = rows[rank] + grid_bytes + (index - (index > own)) * row
            there = rows[peer] + grid_bytes + (own - (own > index)) * row
            point_at_counters(channels + kHandshakes, here, there, HANDSHAKES_ARRIVED, 0)
            point_at_counters(channels + kByStores, here, there, STORES_ARRIVED, STORES_FREED)
            point_at_counters(channels + kBySdma, here, there, SDMA_ARRIVED, SDMA_FREED)
            channels[kBySdma].landed = <u64*>(here + SDMA_LANDED * LINE)
            channels[kBySdma].queue = <const Queue*><u64>queues[peer]
            place_slots(channels + kHandshakes, here + COUNTERS * LINE, there + COUNTERS * LINE,
                        sizeof(Handshake))
            here = staging[rank] + (index - (index > own)) * slots
            there = staging[peer] + (own - (own > index)) * slots
            place_slots(channels + kByStores, here, there, short_slot)
            place_slots(channels + kBySdma, here + kSlots * short_slot, there + kSlots * short_slot,
                        self.sizes.long_slot)
        return 0

    cdef int connect_off_node(self, boot, context, watch, Channel* table) except -1:
        """A rank's row has its counters, then the slots that it fills, then our copy of its own."""
        cdef u64 handshakes = kSlots * sizeof(Handshake), here, there
        cdef u64 slots = handshakes + kSlots * self.sizes.off_node_slot
        cdef u64 row = COUNTERS * LINE + 2 * slots
        cdef Channel* channels
        cdef int peer, kind
        net_proxy = watch.open_net_proxy(boot, boot.size * row)
        for peer in context.off_node_ranks:
            channels = table + peer * kChannelKinds
            here = net_proxy.for_kernels + peer * row
            there = net_proxy.address_on(peer) + boot.rank * row
            point_at_counters(channels + kHandshakes, here, there, HANDSHAKES_ARRIVED, 0)
            point_at_counters(channels + kByStores, here, there, STORES_ARRIVED, STORES_FREED)
            here, there = here + COUNTERS * LINE, there + COUNTERS * LINE
            place_slots(channels + kHandshakes, here, here + slots, sizeof(Handshake))
            place_slots(channels + kByStores, here + handshakes, here + slots + handshakes,
                        self.sizes.off_node_slot)
            channels[kHandshakes].off_node, channels[kByStores].off_node = there, there + handshakes
            for kind in (kHandshakes, kByStores):
                channels[kind].queue = <const Queue*><u64>net_proxy.queue
        return 0


cdef inline void place_slots(Channel* channel, u64 incoming, u64 outgoing, u64 nbytes) noexcept:
    channel.incoming, channel.outgoing, channel.slot_bytes = incoming, outgoing, nbytes
