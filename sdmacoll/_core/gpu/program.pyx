"""All that one collective does on the GPU, as a list that can be run without the GIL.

With a kernel, running it only puts work on a stream. Otherwise the host runs the exchanges itself,
through the proxy engine, and no kernel waits.
"""

cimport cython

from ..._base.native cimport holds, kOwnEngine, u32
from ..._gpu.copies cimport enqueue_copy
from ..._gpu.device cimport Visit
from ..._gpu.native cimport (
    Reach, advance_exchange, is_stopped, kAllSteps, kBlockedStep, kReduceBlock)
from ..._gpu.runtime cimport kNotReady
from ..._transport.contract cimport BLOCKED, FAULTED, FINISHED

cdef Watch spinner = None  # of the program that may spin


cdef u32 offer_of(void* program) noexcept nogil:
    """A call without a program has put its kernel on a stream already."""
    if program == NULL:
        return BY_KERNEL
    return BY_HOST | (BY_KERNEL if (<Program>program).may_spin else 0)


cdef void* agreed_program(void* program, u32 common) noexcept nogil:
    if program == NULL or common != BY_HOST or (<Program>program).stand_in is None:
        return program
    return <void*>(<Program>program).stand_in


@cython.final
cdef class Program:
    def __del__(self):
        global spinner
        if self.may_spin and spinner is self.watch:
            spinner = None
        if self.event:
            self.watch.context.gpu.spare_events.append(self.event)

    cdef void claim_spin(self) noexcept:
        """Two threads' kernels could land on one hardware queue, in opposite orders on two ranks.
        So only one blocking call at a time offers its kernel."""
        global spinner
        if spinner is None or spinner.team.refusal is not None:
            spinner, self.may_spin = self.watch, True

    cdef void add(self, ActionKind kind, size_t index=0) noexcept:
        self.instructions.push_back(Instruction(kind, index))

    cdef void add_copy(self, Copy copy) noexcept:
        self.add(COPY, self.copies.size())
        self.copies.push_back(copy)

    cdef void add_reduce(self, GpuReduce local_reduce) noexcept:
        self.add(LOCAL_REDUCE, self.reductions.size())
        self.reductions.push_back(local_reduce)

    cdef void add_fence(self) noexcept:
        """The host waits here for what is on the stream."""
        self.add(RECORD)
        self.add(AWAIT)

    cdef Exchange* add_exchange(self, const Exchange* model) noexcept:
        self.add(EXCHANGE, self.exchanges.size())
        self.exchanges.push_back(model[0])
        return &self.exchanges.back()

    cdef Progress advance(self) noexcept nogil:
        cdef Progress progress = FINISHED
        cdef Visit visit = self.device.arrive()
        while self.next < self.instructions.size():
            progress = self.run(self.instructions[self.next])
            if progress != FINISHED:
                break
            self.next += 1
            self.moves += 1
            self.cursor.index = self.cursor.partial = 0
            self.cursor.need.word = NULL
        self.device.depart(visit)
        return FAULTED if is_stopped(self.watch.status) else progress

    cdef Progress run(self, Instruction instruction) noexcept nogil:
        cdef int code
        cdef Reach reach
        cdef u32 index = self.cursor.index
        cdef u64 partial = self.cursor.partial
        if instruction.kind == COPY:
            code = enqueue_copy(self.device, &self.copies[instruction.index], self.stream)
        elif instruction.kind == LOCAL_REDUCE:
            code = self.device.runtime.native.launch(
                self.reduce_kernel, self.reductions[instruction.index].blocks, kReduceBlock,
                self.stream,
                &self.reductions[instruction.index], sizeof(GpuReduce))
        elif instruction.kind == RECORD:
            code = self.device.runtime.native.event_record(self.event, self.stream)
        elif instruction.kind == FOLLOW:
            code = self.device.runtime.native.event_record(self.event, self.call_stream)
        elif instruction.kind == AWAIT:
            code = self.device.runtime.native.event_query(self.event)
            if code == kNotReady:
                return BLOCKED
        elif self.kernel:
            code = self.device.runtime.native.launch(
                self.kernel, 1, 1, self.stream, &self.exchanges[instruction.index],
                sizeof(Exchange))
            if self.proxy != NULL:
                self.proxy.wake()
        else:
            reach = advance_exchange(self.exchanges[instruction.index], self.cursor)
            if self.cursor.index != index or self.cursor.partial != partial:
                self.moves += 1
                self.proxy.wake()
            if self.proxy.fault() != NULL:
                return FAULTED
            return FINISHED if reach == kAllSteps else BLOCKED if reach == kBlockedStep else FAULTED
        if code:
            self.watch.gpu_error = code
        return FAULTED if code else FINISHED

    cdef void find_lacking(self, vector[int]& ranks) noexcept nogil:
        """Of the host's own exchanges. The watch minds the kernels'."""
        if (self.cursor.need.word != NULL and self.cursor.needed_from != kOwnEngine
                and not holds(self.cursor.need)):
            ranks.push_back(self.cursor.needed_from)
