"""Collectives on GPU memory: their set-up, and the program for each call."""

import time

cimport cython

from ..._gpu.copies cimport GpuCopy
from ..._gpu.proxy_thread cimport ProxyThread
from ..call.operation cimport ON_GPU_NONBLOCKING, PUSH, STAGED
from ..runtime.clock cimport now
from ..runtime.team cimport Team
from .multi_node_reductions cimport least_staging
from .program cimport AWAIT, FOLLOW
from .rounds cimport PIECE_ALIGNMENT, Rounds
from .schedules cimport fills_buffer_by_puts, write_call
from .wiring cimport post_bytes

from ..._base import settings
from .watch import PERIOD

cdef double MAPPING_SECONDS = 1.0


@cython.final
cdef class GpuCollectives:
    def __init__(self, boot, Team team, context):
        self.context, self.device, self.why = context, context.gpu.device, context.why
        self.uses_kernels = context.name != "host"
        self.watch = Watch(team, context)
        self.placement = Schedule(context.machine_of)
        self.staging_bytes = max(
            min(boot.share(settings.GPU_STAGING.get())), team.size * PIECE_ALIGNMENT)
        if context.spans_machines:
            self.watch.open_net_proxy(boot, 2 * post_bytes(team.size), stays_mapped=False)
            self.staging_bytes = max(self.staging_bytes, least_staging(&self.placement.topology))
        self.staging = context.share_on_gpus(
            boot, self.watch.lease, self.staging_bytes, zeroed=False)[0].address
        self.for_host = Wiring(boot, context, self.watch, True)
        if self.uses_kernels:
            self.for_kernels = Wiring(boot, context, self.watch, False)
        self.mappings = Mappings(boot, team, context, self.watch.lease)
        self.watch.mappings = self.mappings

    def finish(self):
        """Wait for the calls that are on streams."""
        self.watch.finish()

    cdef Program prepare(self, Arguments arguments, u64 call_number):
        """The program of a call that ends when its data is there. The queue runs it.

        The host drives a nonblocking one. Streams share a few hardware queues, so a kernel that
        waited there for a peer could hold up what that peer needs first.
        """
        self.call_number = call_number
        cdef bint nonblocking = arguments.call.memory_type == ON_GPU_NONBLOCKING
        cdef u64 place = self.direct_place(arguments, not nonblocking)
        cdef Program program = self.write(arguments, nonblocking or not self.uses_kernels, place)
        gpu, order = self.context.gpu, arguments.recv.order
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

    cdef Route put_on_stream(self, Arguments arguments, u64 call_number) except *:
        self.call_number = call_number
        gpu, order = self.context.gpu, arguments.recv.order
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
        if not (arguments.recv.nbytes
                and fills_buffer_by_puts(&arguments.call, &self.placement.topology)):
            return 0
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
        cdef Program program = Program.__new__(Program)
        cdef GpuCopy unpacking
        program.device, program.watch = self.device, self.watch
        program.reduce_kernel = self.context.gpu.kernels["sdmacoll_reduce"]
        program.route = PUSH if place else STAGED
        program.owners = arguments.send.owner, arguments.recv.owner, arguments.recv.copies
        if by_host or self.context.uses_proxy:
            program.proxy = (<ProxyThread>self.context.proxy.thread).native
        if by_host:
            program.stream, program.call_stream = self.device.stream, arguments.recv.order.stream
            if arguments.call.memory_type != ON_GPU_NONBLOCKING:
                program.add(FOLLOW)
            program.add(AWAIT)
        else:
            program.stream = arguments.recv.order.stream
            program.kernel = self.context.gpu.kernels["sdmacoll_run_plan"]
        write_call(self.rounds_for(program, arguments, place))
        for unpacking in arguments.recv.copies or ():
            program.add_copy(unpacking.copy)
        return program

    cdef Rounds rounds_for(self, Program program, Arguments arguments, u64 place):
        cdef Rounds rounds = Rounds.__new__(Rounds)
        cdef Wiring wiring = self.for_kernels if program.kernel else self.for_host
        rounds.program, rounds.mappings, rounds.model = program, self.mappings, &wiring.model
        rounds.call, rounds.call_number = &arguments.call, self.call_number
        rounds.recv_place = place
        rounds.topology = &self.placement.topology
        rounds.send, rounds.recv = arguments.send.address, arguments.recv.address
        rounds.staging, rounds.staging_bytes = self.staging, self.staging_bytes
        rounds.staging_place = self.device.place_of(self.staging, 0)
        rounds.traffic.resize(arguments.call.size)
        return rounds
