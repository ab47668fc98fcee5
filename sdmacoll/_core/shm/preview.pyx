"""One rank's plans for a call as Python data, made by the functions that real calls use."""

from libcpp.vector cimport vector

from ..._base.native cimport Plan, Step, u32, u64
from ..._transport.contract cimport Abilities
from ..call.operation cimport (
    EAGER, Call, Operation, Route, has_own_counts, is_personalized, is_reduction)
from .personalized_plans cimport (
    implied_extents, outgoing_bytes, personalized_offer, personalized_route,
    plan_eager_personalized, plan_personalized, plan_personalized_handshake, write_extents)
from .planner cimport (
    Extents, choose_route, make_offer, most_steps, plan_body, plan_handshake, staging_bytes)
from .reduction_plans cimport (
    plan_reduction, plan_reduction_handshake, reduction_offer, reduction_route)
from .tree_plans cimport (
    is_packed, is_worth_granting, plan_tree_body, plan_tree_handshake, takes_tree, tree_route)


cdef class Preview:
    """The arguments are the fields of a Call."""

    cdef Call call
    cdef Abilities can
    cdef Plan plan
    cdef vector[Step] steps
    cdef vector[u64] counts, offsets, send_counts, send_offsets

    def __init__(self, Abilities can, Operation operation, int rank, int root, *, u64 total,
                 u64 largest, counts, offsets, send_counts=(), send_offsets=(), bint packed=False,
                 bint in_place=False):
        self.can, self.counts, self.offsets = can, counts, offsets
        self.send_counts, self.send_offsets = send_counts, send_offsets
        self.call.operation, self.call.root = operation, root
        self.call.rank, self.call.size = rank, len(counts)
        self.call.total, self.call.largest = total, largest
        self.call.counts, self.call.offsets = self.counts.data(), self.offsets.data()
        self.call.send_counts = self.send_counts.data()
        self.call.send_offsets = self.send_offsets.data()
        self.call.packed, self.call.in_place = packed, in_place
        self.steps.resize(2 * most_steps(len(counts)))
        self.plan.steps = self.steps.data()

    def staging_bytes(self):
        return staging_bytes(&self.can, self.call.size)

    def offer(self, bint send_mapped, bint recv_mapped):
        cdef const Call* call = &self.call
        if is_personalized(call.operation):
            return personalized_offer(call, &self.can, outgoing_bytes(call), send_mapped,
                                      recv_mapped)
        if is_reduction(call.operation):
            send_mapped &= is_worth_granting(call, &self.can)
            return reduction_offer(call, &self.can, send_mapped, recv_mapped)
        return make_offer(call, &self.can, send_mapped, recv_mapped)

    def handshake(self, u32 offer, u32 unchecked):
        cdef const Call* call = &self.call
        if is_personalized(call.operation):
            unchecked = plan_personalized_handshake(
                &self.plan, call, offer, outgoing_bytes(call), unchecked)
        elif is_reduction(call.operation):
            unchecked = plan_reduction_handshake(&self.plan, call, offer, unchecked)
        else:
            unchecked = plan_handshake(&self.plan, call, offer, unchecked)
        return self.export(), unchecked

    def tree_handshake(self, u32 offer):
        """None if the call does not take the tree."""
        if not takes_tree(&self.call, &self.can):
            return None
        plan_tree_handshake(&self.plan, &self.call, &self.can, offer)
        return self.export()

    def is_packed(self, u32 offer):
        return takes_tree(&self.call, &self.can) and is_packed(&self.call, &self.can, offer)

    def tree_body(self, u32 common):
        plan_tree_body(&self.plan, &self.call, &self.can, common)
        return self.export(), tree_route(&self.call, common)

    def extents(self, Preview peer, u32 offer):
        """What a personalized call learns from the header in which `peer` made that offer."""
        if not has_own_counts(self.call.operation):
            return implied_extents(&self.call, peer.call.rank, offer)
        cdef vector[Extents] table = vector[Extents](self.call.size)
        write_extents(&peer.call, offer, table.data())
        return table[self.call.rank]

    def body(self, dict seen):
        """`seen` has the offer of each rank whose header the handshake awaited, and our own."""
        cdef const Call* call = &self.call
        cdef vector[u32] offers = [seen.get(rank, 0) for rank in range(call.size)]
        cdef u32 common = offers[call.rank], offer
        cdef Route route
        for offer in seen.values():
            common &= offer
        if is_reduction(call.operation):
            route = reduction_route(common)
            plan_reduction(&self.plan, call, &self.can, route)
        elif not is_personalized(call.operation):
            route = choose_route(call, &self.can, common)
            plan_body(&self.plan, call, &self.can, route)
        elif (route := personalized_route(call, &self.can, offers.data())) == EAGER:
            plan_eager_personalized(&self.plan, call)
        else:
            plan_personalized(&self.plan, call, &self.can, offers.data())
        return self.export(), route

    cdef dict export(self):
        assert self.plan.count <= most_steps(self.call.size)
        return {"steps": [self.steps[i] for i in range(self.plan.count)],
                "rounds": self.plan.rounds, "depth": self.plan.depth, "chunk": self.plan.chunk}
