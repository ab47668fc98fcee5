"""Collectives on GPU memory: their set-up, and the program for each call.

A call is a series of rounds, each of which is the planner's push of one piece of every block. A
receiver grants its own buffer if peers can map that, and otherwise its staging, which it then
copies out. Rounds depend on the sizes alone, so each rank makes that choice for itself.
"""

import time

cimport cython

from ..._base.native cimport Queue, kAwait, kNoSignal, kPost, kQuiet
from ..._gpu.copies cimport GpuCopy, plain_copy
from ..._gpu.native cimport Greeting, Status, kMostSteps
from ..._gpu.proxy_thread cimport ProxyThread
from ..._transport.contract cimport Abilities
from ..board cimport digest_counts, mix
from ..planner cimport (
    ALLGATHERV, ON_GPU_NONBLOCKING, PUSH, STAGED, block_bytes, block_offset, most_steps, plan_body)
from ..steps cimport add, begin
from ..team cimport Team
from ..wait cimport now
from .program cimport AWAIT, FOLLOW

from ..._base import settings
from .watch import PERIOD


cdef enum:
    PIECE_ALIGNMENT = 256
    ROW = 128  # of counters, for each peer

cdef double MAPPING_SECONDS = 1.0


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
        self.model.rank = rank
        self.model.links, self.model.neighbours = self.links.data(), self.neighbours.data()
        self.model.status = watch.status if by_host else <Status*>watch.for_kernels
        if not by_host:
            self.model.links = <Link*><u64>crew.upload(
                lease, <u64>self.links.data(), size * sizeof(Link))
            self.model.neighbours = <Neighbour*><u64>crew.upload(
                lease, <u64>self.neighbours.data(), size * sizeof(Neighbour))


@cython.final
cdef class GpuCollectives:
    def __init__(self, boot, Team team, crew):
        self.crew, self.device, self.why = crew, crew.gpu.device, crew.why
        self.uses_kernels = crew.name != "host"
        self.watch = Watch(team, crew)
        self.staging_bytes = max(
            min(boot.share(settings.GPU_STAGING.get())), team.size * PIECE_ALIGNMENT)
        self.staging = crew.spread_on_gpus(
            boot, self.watch.lease, self.staging_bytes, zeroed=False)[0].address
        self.for_host = Wiring(boot, crew, self.watch, True)
        if self.uses_kernels:
            self.for_kernels = Wiring(boot, crew, self.watch, False)
        self.mappings = Mappings(boot, team, crew, self.watch.lease)
        self.watch.mappings = self.mappings
        self.steps.resize(most_steps(team.size))
        self.plan.steps = self.steps.data()

    def finish(self):
        """Wait for the calls that are on streams."""
        self.watch.finish()

    cdef Program prepare(self, Arguments arguments):
        """The program of a call that ends when its data is there. The lane runs it.

        The host drives a nonblocking one. Streams share a few hardware queues, so a kernel that
        waited there for a peer could hold up what that peer needs first.
        """
        cdef bint nonblocking = arguments.call.residence == ON_GPU_NONBLOCKING
        cdef u64 place = self.direct_place(arguments, not nonblocking)
        cdef Program program = self.write(arguments, nonblocking or not self.uses_kernels, place)
        gpu, order = self.crew.gpu, arguments.recv.order
        program.event = gpu.take_event()
        with gpu.current():
            self.watch.sequence.begin(order, False)
            if nonblocking:  # now, as later calls will put their work on the same stream
                gpu.runtime.event_record(program.event, order.stream)
        program.add_fence()
        if program.kernel:
            program.stand_in = self.write(arguments, True, place)
            program.stand_in.event = gpu.take_event()
            program.stand_in.add_fence()
            program.claim_spin()
        return program

    cdef Route put_on_stream(self, Arguments arguments) except *:
        gpu, order = self.crew.gpu, arguments.recv.order
        cdef bint captured = order.is_capturing()
        cdef Program program = self.write(arguments, False, self.direct_place(arguments, captured))
        with gpu.current():
            self.watch.sequence.begin(order, captured)
            if captured:
                self.watch.exposed[:] = [True]
            with nogil:
                program.advance()
            if self.watch.gpu_error:  # what a kernel reports is for the next call to raise
                self.watch.give_up(self.watch.fault_error("putting a collective on a stream"))
            self.watch.sequence.end(order, captured, (self, program.owners))
        if self.watch.gpu_error:
            self.watch.check()
        return program.route

    cdef u64 direct_place(self, Arguments arguments, bint may_wait) except? 0:
        """The place of the receive buffer, or 0 if the call must be staged. A peer's watchdog maps
        a new arena in a moment, which is worth waiting for unless the call is not to wait."""
        cdef u64 place = self.device.place_of(arguments.recv.address, arguments.recv.nbytes)
        cdef double deadline = now() + MAPPING_SECONDS * may_wait
        self.mappings.refresh()
        while place and not self.mappings.is_mapped_by_all(place):
            if now() >= deadline:
                return 0
            time.sleep(PERIOD / 50)
            self.mappings.refresh()
        return place

    cdef Program write(self, Arguments arguments, bint by_host, u64 place):
        cdef const Call* call = &arguments.call
        cdef Program program = Program.__new__(Program)
        cdef u64 senders = 0, piece, done = 0
        cdef GpuCopy unpacking
        cdef int rank
        program.device, program.watch = self.device, self.watch
        program.route = PUSH if place else STAGED
        program.owners = arguments.send.owner, arguments.recv.owner, arguments.recv.copies
        if by_host or self.crew.name == "proxy":
            program.proxy = (<ProxyThread>self.crew.proxy.thread).native
        if by_host:
            program.stream, program.call_stream = self.device.stream, arguments.recv.order.stream
            if call.residence != ON_GPU_NONBLOCKING:
                program.add(FOLLOW)
            program.add(AWAIT)
        else:
            program.stream = arguments.recv.order.stream
            program.kernel = self.crew.gpu.kernels["sdmacoll_run_plan"]

        for rank in range(call.size):
            senders += block_bytes(call, rank) != 0
        piece = self.staging_bytes // max(senders, <u64>1) // PIECE_ALIGNMENT * PIECE_ALIGNMENT
        while True:
            self.write_round(program, arguments, place, done, piece)
            done += piece
            if done >= call.largest:
                break
            if by_host and not place:  # the next greeting grants the staging again
                program.add_fence()
        if not place and not call.in_place:
            program.add_copy(plain_copy(arguments.recv.address + block_offset(call, call.rank),
                                        arguments.send.address, block_bytes(call, call.rank)))
        for unpacking in arguments.recv.copies or ():
            program.add_copy(unpacking.copy)
        return program

    cdef void write_round(self, Program program, Arguments arguments, u64 place, u64 done,
                          u64 piece) noexcept:
        cdef const Call* call = &arguments.call
        cdef Exchange model = (self.for_kernels if program.kernel else self.for_host).model
        cdef u64 staging = self.device.place_of(self.staging, 0), total = 0
        cdef vector[u64] counts, spots, zeros = vector[u64](call.size)
        cdef vector[Step] steps
        cdef int peer, distance
        for peer in range(call.size):
            counts.push_back(min(max(block_bytes(call, peer), done) - done, piece))
            spots.push_back(total)
            total += counts[peer]
        model.call = [<u64>call.operation << 32 | <unsigned>call.root, call.total,
                      mix(digest_counts(call), done), block_bytes(call, call.rank)]
        model.source = arguments.send.address + done
        model.own_target = arguments.recv.address + block_offset(call, call.rank) + done

        begin(&self.plan, 0)
        for distance in range(1, call.size):
            peer = (call.rank + distance) % call.size
            add(&self.plan, kPost, peer, kNoSignal).target_offset = (
                self.mappings.address_for(peer, place) + block_offset(call, peer) + done if place
                else self.mappings.address_for(peer, staging) + spots[peer])
        for distance in range(1, call.size):
            add(&self.plan, kAwait, (call.rank + distance) % call.size, kNoSignal)
        steps.assign(self.plan.steps, self.plan.steps + self.plan.count)

        # Each grant is the very spot for its sender, so all the offsets are 0.
        cdef Call round = call[0]
        cdef Abilities can
        can.queued = counts[call.rank] != 0  # or else there is nothing to quiet
        round.operation, round.total, round.in_place = ALLGATHERV, total, call.in_place or not place
        round.counts, round.offsets = counts.data(), zeros.data()
        plan_body(&self.plan, &round, &can, PUSH)
        for step in self.plan.steps[:self.plan.count]:
            if not (step.kind == kQuiet and step.peer == call.rank and round.in_place):
                steps.push_back(step)
        self.write_steps(program, &model, steps)

        cdef u64 target, run_target = 0, run_source = 0, run = 0
        for peer in range(0 if place else call.size):
            if peer == call.rank or not counts[peer]:
                continue
            target = arguments.recv.address + block_offset(call, peer) + done
            if target != run_target + run or self.staging + spots[peer] != run_source + run:
                if run:
                    program.add_copy(plain_copy(run_target, run_source, run))
                run_target, run_source, run = target, self.staging + spots[peer], 0
            run += counts[peer]
        if run:
            program.add_copy(plain_copy(run_target, run_source, run))

    cdef void write_steps(self, Program program, Exchange* model, vector[Step]& steps) noexcept:
        cdef Exchange* exchange = NULL
        cdef size_t index
        for index in range(steps.size()):
            if index % kMostSteps == 0:
                exchange = program.add_exchange(model)
            exchange.steps[exchange.count] = steps[index]
            exchange.count += 1
