"""Collectives on GPU memory: their set-up, and the program for each call."""

cimport cython
from libcpp.vector cimport vector

from ..._gpu.copies cimport GpuCopy
from ..._gpu.marks cimport Mark
from ..._gpu.native cimport Channel, Status, kChannelKinds, kMostOperands
from ..call.fingerprint cimport digest_counts, kind_of
from ..call.operation cimport EAGER, ON_GPU_NONBLOCKING, PUSH, STAGED, Call, block_bytes
from ..runtime.clock cimport now
from ..runtime.team cimport Team
from ..schedule.schedule cimport INPUT, KEPT, OUTPUT, WORK, Schedule
from .channels cimport sizes_for

import time

from ..._base import settings
from ..._base.errors import Error
from .watch import PERIOD

cdef double MAPPING_SECONDS = 1.0


def limits_of(machine_of, u64 staging_bytes):
    """Those of the schedule for so much staging."""
    cdef Schedule placement = Schedule(machine_of)
    return sizes_for(staging_bytes, &placement.topology).limits


@cython.final
cdef class GpuCollectives:
    def __init__(self, boot, Team team, context):
        cdef Schedule schedule = Schedule(context.machine_of)
        if schedule.topology.widest > <int>kMostOperands:
            raise Error(
                f"GPU collectives take at most {kMostOperands} ranks on a machine, not "
                f"{schedule.topology.widest}; Split the communicator, or pass host arrays")
        self.context, self.device, self.side = context, context.gpu.device, Order(None)
        self.kernel = context.gpu.kernels["sdmacoll_collective"]
        self.watch = Watch(team, context)
        sizes = sizes_for(min(boot.share(settings.GPU_STAGING.get())), &schedule.topology)
        self.channels = Channels(boot, context, self.watch, sizes)
        schedule.limits = sizes.limits
        self.lowering = Lowering.__new__(Lowering)
        self.lowering.schedule, self.lowering.sizes = schedule, sizes
        self.lowering.has_sdma = self.channels.has_sdma
        self.lowering.areas[<int>WORK] = self.channels.work
        self.mappings = Mappings(boot, team, context, self.watch.lease)
        self.watch.mappings = self.mappings

    def finish(self):
        """Wait for the calls that are on streams."""
        self.watch.finish()

    def check(self):
        """Raise what went wrong in those, as far as it is known."""
        self.watch.check()

    def longest_short(self):
        """The bytes of the longest message that goes by stores where there are SDMA queues."""
        return self.lowering.sizes.longest_short

    def handshakes(self):
        """How many this rank's kernels have sent to each rank."""
        cdef vector[Channel] table = vector[Channel](self.watch.team.size * <size_t>kChannelKinds)
        self.device.copy(
            <u64>table.data(), <u64>self.channels.table, table.size() * sizeof(Channel))
        return [table[index].sent for index in range(0, table.size(), <size_t>kChannelKinds)]

    cdef Program prepare(self, Arguments arguments, u64 call_number):
        """The program of a call that ends when its data is there. The queue runs it."""
        cdef Order order = arguments.recv.order
        cdef bint nonblocking = arguments.call.memory_type == ON_GPU_NONBLOCKING
        cdef Program program = self.write(arguments, call_number, not nonblocking)
        program.owners = program.owners, arguments.send.owner, arguments.recv.owner
        program.header.yields, program.event = True, self.context.gpu.take_event()
        with nogil:
            visit = self.device.arrive()
        try:
            self.watch.sequence.begin(order, False)
            if nonblocking:  # now, as later calls will put their work on the same stream
                self.device.runtime.event_record(program.event, program.stream)
                program.stream, program.follows_event = self.side.resolve(), True
        finally:
            with nogil:
                self.device.depart(visit)
        return program

    cdef Program prepare_for_stream(self, Arguments arguments, u64 call_number):
        """It owns only what could otherwise be reused before it has run."""
        cdef Order order = arguments.recv.order
        cdef Program program = self.write(arguments, call_number, order.is_capturing())
        cdef bint has_private = (
            arguments.send.is_private or arguments.recv.is_private or any(program.owners))
        if order.is_foreign or (has_private and not order.orders_memory()):
            program.owners = self, program.owners, arguments.send.owner, arguments.recv.owner
        else:
            program.owners = None if order.is_capturing() else self
        return program

    cdef int put_on_stream(self, Program program, Order order) except -1:
        cdef bint captured = order.is_capturing()
        cdef Mark mark = None
        if captured:
            self.watch.exposed[:] = [True]
        elif program.copies.empty():
            mark = self.watch.sequence.marks.take()
            program.header.mark = <u64*>mark.word.for_kernels
        with nogil:
            visit = self.device.arrive()
        try:
            self.watch.sequence.begin(order, captured)
            with nogil:
                code = program.launch_from(0) or program.unpack()
            if code:
                self.watch.give_up(self.device.error(code, "putting a collective on a stream"))
                self.watch.check()
            self.watch.sequence.end(order, captured)
            if mark is None:
                self.watch.sequence.hold(order, program.owners)
            else:
                self.watch.sequence.keep(order, mark, program.owners)
        finally:
            with nogil:
                self.device.depart(visit)
        return 0

    cdef u64 direct_place(self, Arguments arguments, bint may_wait) except? 0:
        """The place of the receive buffer, or 0 if peers cannot write there. They map a new arena
        in a moment, which is worth waiting for unless the call is not to wait."""
        if arguments.recv.nbytes <= self.lowering.sizes.longest_short:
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

    cdef Program write(self, Arguments arguments, u64 call_number, bint may_wait):
        cdef const Call* call = &arguments.call
        cdef Lowering lowering = self.lowering
        cdef Program program = Program.__new__(Program)
        cdef u64 place = self.direct_place(arguments, may_wait)
        cdef GpuCopy unpacking
        cdef size_t index
        cdef Order order = arguments.recv.order
        kept = None
        lowering.schedule.begin(call)
        if lowering.schedule.kept_bytes:
            kept = self.context.gpu.allocate(
                lowering.schedule.kept_bytes, order if order.orders_memory() else None)
            lowering.areas[<int>KEPT] = kept.address
        lowering.areas[<int>INPUT] = arguments.send.address
        lowering.areas[<int>OUTPUT], lowering.may_grant = arguments.recv.address, place != 0
        lowering.lower()
        program.ops = lowering.ops
        for index in range(lowering.peers.size()):
            peer = lowering.peers[index]
            if lowering.contacts[peer].has_grant:
                program.ops[index].bytes = self.mappings.address_for(peer, place) + (
                    lowering.contacts[peer].grant - arguments.recv.address)
        program.route = EAGER if not lowering.has_long else PUSH if place else STAGED
        program.device, program.watch, program.kernel = self.device, self.watch, self.kernel
        program.stream = order.resolve()
        program.owners = kept, arguments.recv.copies
        for unpacking in arguments.recv.copies or ():
            program.copies.push_back(unpacking.copy)
        program.header.channels, program.header.grid = self.channels.table, self.channels.grid
        program.header.status = <Status*>self.watch.for_kernels
        program.header.call = [
            kind_of(call), call.total, digest_counts(call), block_bytes(call, call.rank)]
        program.header.call_number, program.header.ranks = call_number, call.size
        program.header.reduction = call.reduction
        return program
