"""Writes a call's program as rounds: ranks put ranges to each other, and then copy or reduce.

The two ends of a range must name it in the same round, with the same length. All ranks shake
hands in the first round, and afterwards only those with a range between them. So a pair needs to
know nothing of how many rounds other pairs take.
"""

cimport cython

from ..._base.native cimport (
    Plan, kAwait, kData, kNoSignal, kPost, kPut, kQuiet, kRecv, kSend, kWait)
from ..._gpu.copies cimport plain_copy
from ..._gpu.native cimport kMostSteps, kReduceBlock
from ..call.fingerprint cimport digest_counts, kind_of, mix
from ..call.operation cimport block_bytes, has_own_counts, received_bytes, sent_bytes
from ..runtime.steps cimport add, add_copy, begin


cdef enum:
    STEPS_FOR_A_PEER = 5
    ELEMENTS_FOR_A_THREAD = 16
    MOST_BLOCKS = 256  # enough to keep up with the links, and it leaves compute units free


@cython.final
cdef class Rounds:
    cdef void put(self, int peer, u64 source, u64 nbytes) noexcept:
        """To this rank itself only if `recv_place` is set."""
        self.traffic[peer].source, self.traffic[peer].sent = source, nbytes

    cdef void receive(self, int peer, u64 offset, u64 nbytes) noexcept:
        """Into the receive buffer. Call it in rank order, which lets staged copies merge."""
        if self.recv_place:
            self.traffic[peer].place, self.traffic[peer].received = self.recv_place + offset, nbytes
        else:
            self.stage(peer, self.filled, nbytes)
            self.filled += nbytes
        self.traffic[peer].target = self.recv + offset

    cdef void stage(self, int peer, u64 spot, u64 nbytes) noexcept:
        """Receive at an offset in the staging, and leave the bytes there."""
        self.traffic[peer].place, self.traffic[peer].received = self.staging_place + spot, nbytes

    cdef void exchange(self) noexcept:
        """End the round. After it, all its ranges have arrived, and their sources may change."""
        cdef const Call* call = self.call
        cdef vector[Step] steps = vector[Step](STEPS_FOR_A_PEER * call.size)
        cdef vector[int] peers
        cdef Plan plan
        cdef Step* step
        cdef int distance, peer, kind
        for distance in range(1, call.size):
            peer = (call.rank + distance) % call.size
            if self.index == 0 or self.traffic[peer].sent or self.traffic[peer].received:
                peers.push_back(peer)
        plan.steps = steps.data()
        begin(&plan, 0)
        for kind in (kPost, kAwait):
            for peer in peers:
                step = add(&plan, kind, peer, kNoSignal)
                if self.traffic[peer].received:
                    step.target_offset = self.mappings.address_for(peer, self.traffic[peer].place)
                if has_own_counts(call.operation):
                    step.source_offset = sent_bytes(call, peer)
                    step.bytes = received_bytes(call, peer)
        peers.push_back(call.rank)
        for peer in peers:  # a grant is the very spot for its sender
            if self.traffic[peer].sent:
                step = add_copy(&plan, kPut, peer, kSend, self.traffic[peer].source, kRecv, 0,
                                self.traffic[peer].sent)
                step.signal = kNoSignal if peer == call.rank else kData
        for peer in peers:
            if self.traffic[peer].received and peer != call.rank:
                add(&plan, kWait, peer, kData)
        for peer in peers:
            if self.traffic[peer].sent or self.is_off_node(peer):  # its handshake is a packet too
                add(&plan, kQuiet, peer, kNoSignal)
        steps.resize(plan.count)
        self.add_steps(steps)
        if not self.recv_place:
            self.copy_out()
        self.traffic.assign(call.size, Traffic(0, 0, 0, 0, 0))
        self.filled = 0
        self.index += 1

    cdef void copy(self, Copy copy) noexcept:
        self.program.add_copy(copy)
        self.has_work_behind = True

    cdef void local_reduce(self, GpuReduce work) noexcept:
        if work.elements:
            work.blocks = min((work.elements - 1) // (ELEMENTS_FOR_A_THREAD * kReduceBlock) + 1,
                              <u64>MOST_BLOCKS)
            self.program.add_reduce(work)
            self.has_work_behind = True

    cdef bint is_off_node(self, int peer) noexcept:
        return self.topology.machine_of[peer] != self.topology.machine_of[self.call.rank]

    cdef void add_steps(self, vector[Step]& steps) noexcept:
        cdef const Call* call = self.call
        cdef Exchange* exchange = NULL
        cdef size_t index
        if self.has_work_behind and not self.program.kernel:  # it uses the staging, or a source
            self.program.add_fence()
        self.has_work_behind = False
        for index in range(steps.size()):
            if index % kMostSteps == 0:
                exchange = self.program.add_exchange(self.model)
                exchange.call = [kind_of(call), call.total, mix(digest_counts(call), self.index),
                                 block_bytes(call, call.rank)]
                exchange.call_number = self.call_number
                exchange.own_target = self.traffic[call.rank].target
            exchange.steps[exchange.count] = steps[index]
            exchange.count += 1

    cdef void copy_out(self) noexcept:
        cdef u64 source, run_target = 0, run_source = 0, run = 0
        cdef Traffic traffic
        for traffic in self.traffic:
            if not (traffic.target and traffic.received):
                continue
            source = self.staging + (traffic.place - self.staging_place)
            if traffic.target != run_target + run or source != run_source + run:
                if run:
                    self.copy(plain_copy(run_target, run_source, run))
                run_target, run_source, run = traffic.target, source, 0
            run += traffic.received
        if run:
            self.copy(plain_copy(run_target, run_source, run))
