# Where the ranks are, and the one tree that joins the machines.
#
# With M machines, and P the largest power of two up to M, level 0 pairs off the first 2 (M - P) of
# them, if M > P. That leaves P nodes, which the other levels join as neighbours 1, 2, 4, ... apart.
# A piece of data has an owner, the machine at the tree's root. Of two that meet, the one that is
# nearer to the owner is the parent. So all trees add up in the same order, over the same links.

cdef enum:
    NOBODY = -1


cdef struct Topology:
    int size
    int machines
    int rails   # the fewest ranks on a machine; that many of each use the network at once
    int widest  # and the most
    int pairs   # M - P
    int levels
    const int* machine_of  # machines are numbered in the order of their lowest ranks
    const int* local_rank_of     # a rank's place among those of its machine
    const int* members     # all ranks, machine by machine
    const int* starts      # of each machine in `members`, and the end


# What a machine does at one level, on the way up.
cdef struct Edge:
    int partner  # or NOBODY
    bint is_parent


cdef inline int population(const Topology* topology, int machine) noexcept nogil:
    return topology.starts[machine + 1] - topology.starts[machine]


cdef inline int member(const Topology* topology, int machine, int local_rank) noexcept nogil:
    return topology.members[topology.starts[machine] + local_rank]


cdef inline int node_of(const Topology* topology, int machine) noexcept nogil:
    return machine // 2 if machine < 2 * topology.pairs else machine - topology.pairs


cdef inline int machine_at(const Topology* topology, int node, int owner) noexcept nogil:
    return 2 * node + (owner & 1) if node < topology.pairs else node + topology.pairs


cdef inline int span_of(const Topology* topology, int level) noexcept nogil:
    """How many nodes apart partners are, or 0 at the level of the pairs."""
    return 1 << level >> (topology.pairs > 0)


cdef inline Edge edge_of(const Topology* topology, int machine, int level, int owner,
                         bint exchanges) noexcept nogil:
    """With `exchanges`, both partners are parents above the pairs, so every node is a root."""
    cdef int span = span_of(topology, level), node = node_of(topology, machine)
    cdef int apart = 0 if exchanges else node ^ node_of(topology, owner)
    cdef bint leads = machine_at(topology, node, owner) == machine
    if span == 0:
        return Edge(machine ^ 1 if node < topology.pairs else NOBODY, leads)
    if not leads or apart & (span - 1):
        return Edge(NOBODY, False)
    return Edge(machine_at(topology, node ^ span, owner), not apart & span)
