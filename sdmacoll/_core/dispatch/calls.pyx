"""The choice of who carries each call out."""

cimport cython

from ..._base.native cimport load_system, lock_briefly, store_system, unlock
from ..._base.reduction cimport kReduceOps
from ..call.arguments cimport deliver_buffers, drop_buffers, main_buffer, new_arguments
from ..call.buffers cimport READ
from ..call.fingerprint cimport fingerprint_of
from ..call.gpu_order cimport Order
from ..call.operation cimport (
    ALLGATHER, ALLREDUCE, BARRIER, DEVICE_CALL, GATHER, MPI_REDUCTION, ON_GPU, ON_GPU_NONBLOCKING,
    ON_HOST, Call, is_reduction, result_bytes)
from ..runtime cimport progress_queue as queues
from ..runtime.chain cimport remove
from ..runtime.mpi_progress cimport drain_mpi, drain_mpi_if_due
from ..runtime.progress_queue cimport admit, drive_lightly, finish
from ..runtime.progress_thread cimport progress_inline
from ..runtime.requests cimport detach, hand_over, open_request, step_back
from ..runtime.team cimport is_off_node, leave
from ..runtime.wake_heuristic cimport WORTH_A_THREAD
from .own_ops cimport combine, spread_out
from .passthrough.handoff cimport assume_usual, hand_to, messages_for_mpi

from mpi4py import MPI

from ..._base import lifecycle, log
from ..._base.errors import Error, MismatchError
from ..call import explain as words
from ..call.arguments import ConversionError
from ..call.gpu_order import gpu_requests
from ..call.operation import Route as Routes
from .passthrough.collectives import MpiStarter

cdef object OWN_OP = words.LABELS.index("a reduction with a program's own op")


@cython.final
cdef class CollectiveTask(Task):
    cdef object trouble(self):
        return self.queue.trouble()

    cdef str explain(self):
        return self.queue.explain()

    cdef bint is_writing(self) noexcept:
        return self.queue.is_writing()

    cdef int fail_queue(self, error) except -1:
        if self.program is not None:
            lifecycle.keep(self.program)
        elif self.arguments.call.memory_type != ON_HOST:  # nobody waits for a call on a stream
            self.calls.gpu.watch.give_up(error)
        return self.calls.executor.abandon(error, self.arguments)

    cdef void unlink(self) noexcept:
        lock_briefly(&self.calls.executor.queue_lock)
        remove(&self.job.node)
        unlock(&self.calls.executor.queue_lock)
        finish(self.job)

    def wait(self):
        """For a task that is detached, as is `test`."""
        if not load_system(&self.job.done):
            try:
                progress_inline(self)
            finally:
                step_back(self.queue)
        self.test()

    def test(self):
        if self.error is not None:
            raise self.error

    cdef int cancel(self) except -1:
        raise Error("a collective cannot be cancelled, here or in MPI; wait for it")

    cdef int deliver(self) except -1:
        if self.error is None and self.arguments.call.memory_type == ON_HOST:
            deliver_buffers(self.arguments)
        return 0

    cdef int conclude(self) except -1:
        if self.calls.last is self:
            self.calls.last = None
        if self.calls.last_on_gpu is self:
            self.calls.last_on_gpu = None
        if self.program is not None:
            gpu_requests.discard(self)
        try:
            if self.error is not None or self.arguments.call.operation == MPI_REDUCTION:
                pass
            elif self.program is not None:
                self.calls.count_on_gpu(self.program.route)
                if self.calls.is_logged:
                    self.calls.write_log(self.arguments, self.sequence, self.program.route)
            elif self.arguments.call.memory_type == ON_HOST:
                self.calls.by_route[<int>self.queued.route] += 1
                if self.calls.is_logged:
                    self.calls.write_log(self.arguments, self.sequence, self.queued.route)
        finally:
            self.program = None
            drop_buffers(self.arguments)
        return 0


cdef int run_without_progress_thread(CollectiveQueue queue, Arguments arguments) except -1:
    """A blocking call takes no lock, and the progress thread visits a queue until its requests are
    retired."""
    store_system(&queue.pollers, queue.pollers + 1)
    queues.hold(queue)  # so that any visit is over
    queues.release(queue)
    try:
        return queue.run(arguments)
    finally:
        store_system(&queue.pollers, queue.pollers - 1)


@cython.final
cdef class Calls:
    """One communicator's collectives. Until it is set up it has no `executor`, and only nonblocking
    ones. Those go to MPI unless they `may_overlap`. GPU arrays pass through host memory unless it
    `serves_gpus`."""

    def __init__(self, int rank, int size, timeout, CollectiveQueue executor=None,
                 bint may_overlap=False, bint serves_gpus=False):
        self.executor, self.timeout = executor, timeout
        self.may_overlap, self.serves_gpus = may_overlap, serves_gpus
        self.maps = executor is not None and executor.team.transport.maps
        self.is_over_mpi = executor is not None and executor.team.transport.name == "mpi"
        self.arguments = new_arguments(rank, size, Order(timeout), self.maps)
        self.arguments.applies_ops = True
        self.inner = new_arguments(rank, size, None)

    def finish_on_gpu(self):
        """Wait for the calls that are on streams, and for their headers."""
        self.gpu.finish()
        team, last = self.executor.team, self.last
        if (last is not None and last.program is None and last.arguments.call.memory_type != ON_HOST
                and team.refusal is None and not team.closed):
            self.finish_queue(last)
        self.gpu.finish()

    def set_timeout(self, seconds):
        self.timeout = (<Order>self.arguments.recv.order).timeout = seconds

    def routes(self):
        """Calls finished on our own transport, by route."""
        return {route.name.lower(): self.by_route[<int>route] for route in Routes}

    def whereabouts(self, int peer):
        """Of a rank on this machine. What we have of an off-node one may be old."""
        if self.executor is None or self.executor.team.closed or is_off_node(self.executor.team,
                                                                             peer):
            return ""
        return self.executor.whereabouts(peer)

    def explain_pending(self):
        """For whom this rank's oldest nonblocking call waits."""
        cdef CollectiveQueue queue = self.executor
        if queue is None or queue.team.closed or not queue.requests or not queue.lacking():
            return ""
        return queue.explain()

    def note_refusal(self, error):
        """This rank stays in step, but its peers may be waiting in the call that it refused."""
        if self.executor is None:
            return
        if isinstance(error, ConversionError):
            self.executor.team.fail(MismatchError(f"its {error}."))
        elif self.executor.team.refusal is None:
            self.executor.team.remark(
                f"{self.whereabouts(self.executor.team.rank)}, and whose next call raised "
                + lifecycle.cause_of(error).rstrip("."))

    def share(self, str label, sendbuf, recvbuf):
        """An Allgather for sdmacoll's own ends, which `label` names."""
        self.perform_uncounted(None, ALLGATHER, sendbuf, recvbuf, 0, words.LABELS.index(label))

    cdef int perform_uncounted(self, comm, Operation operation, sendbuf, recvbuf, int root,
                               op) except -1:
        cdef u64[5] by_route = self.by_route
        cdef u64 by_mpi = self.by_mpi
        try:
            return self.perform(comm, operation, sendbuf, recvbuf, root, None, op)
        finally:
            self.by_route, self.by_mpi = by_route, by_mpi

    def meet(self, Operation operation, call=None):
        """Check that all ranks are about to enter the same MPI call, where MPI would hang. If that
        `call` is given, and is compiled, no signal handler can raise before it is entered."""
        self.begin()
        try:
            self.gather(operation)
        finally:
            self.end()
        return None if call is None else call()

    cdef int gather(self, Operation operation, u64 signature=0) except -1:
        cdef Arguments arguments = self.inner
        arguments.read(operation, None, None, 0)
        arguments.call.signature = arguments.wanted = signature
        try:
            # A header may be from a rank that has since given up. A second one shows it has not.
            for _ in range(2):
                self.run(arguments)
        except BaseException as error:
            self.give_up(error, arguments)
            raise
        return 0

    cdef int perform(self, comm, Operation operation, sendbuf, recvbuf, int root, stream, op=None,
                     counts=None) except -1:
        if stream is not None:
            return self.perform_on_stream(
                comm, operation, sendbuf, recvbuf, root, stream, op, counts)
        self.begin()
        try:
            self.arguments.read(operation, sendbuf, recvbuf, root, op, counts)
            if self.arguments.call.operation == MPI_REDUCTION:
                self.reduce_by_mpi(comm, operation, sendbuf, recvbuf, root, op, counts,
                                   self.arguments.recv.order, True)
                return 0
            if self.arguments.call.reduction.op == kReduceOps and is_reduction(operation):
                return self.apply_op(self.arguments, op)
            if (self.arguments.recv.on_gpu or self.arguments.send.on_gpu) and self.stays_on_gpu(
                    comm, self.arguments, ON_GPU):
                return self.run_on_gpu(self.arguments)
            return self.run_on_host(self.arguments)
        except BaseException as error:
            self.give_up(error, self.arguments)
            raise
        finally:
            self.end()

    cdef int apply_op(self, Arguments arguments, op) except -1:
        """A program's own, to inputs that a gather brings together."""
        cdef const Call* call = &arguments.call
        arguments.move_to_host()
        inputs = spread_out(arguments)
        try:
            self.inner.read(
                ALLGATHER if call.operation == ALLREDUCE else GATHER,
                None if result_bytes(call, call.rank) else inputs, inputs, call.root, OWN_OP)
            self.inner.call.signature = self.inner.wanted = call.signature
            self.run_on_host(self.inner)
        except BaseException as error:
            self.give_up(error, self.inner)
            raise
        finally:
            drop_buffers(self.inner)
        if result_bytes(call, call.rank):
            combine(arguments, inputs, op)
        return arguments.recv.deliver()

    cdef int perform_on_stream(self, comm, Operation operation, sendbuf, recvbuf, int root,
                               stream, op, counts) except -1:
        cdef Order order = Order(self.timeout, stream)
        cdef Arguments arguments = self.fresh_arguments(order)
        self.begin()
        try:
            arguments.read(operation, sendbuf, recvbuf, root, op, counts)
            if arguments.call.operation == MPI_REDUCTION:
                self.reduce_by_mpi(
                    comm, operation, sendbuf, recvbuf, root, op, counts, arguments.recv.order, True)
                return 0
            main = main_buffer(arguments)
            if operation == BARRIER:
                arguments.recv.on_gpu = True
            elif not main.on_gpu:
                raise ValueError(
                    f"stream= orders work on a GPU, but {main.role} is in host memory; "
                    "leave stream= out")
            if not self.stays_on_gpu(comm, arguments, ON_GPU):
                return self.run_on_host(arguments)
            if self.last_on_gpu is not None:  # they share the staging
                self.finish_queue(self.last_on_gpu)
            program = self.gpu.prepare_for_stream(arguments, self.sequence + 1)
            drop_buffers(arguments)
            # Its header still goes out, so that a peer in another call hears of it.
            detach(header := self.enqueue(arguments, None, True))
            if gpu_requests and not order.is_capturing():
                self.finish_queue(header)  # a peer may need one of those before it comes
            self.gpu.put_on_stream(program, order)
            self.count_on_gpu(program.route)
            if self.is_logged:
                self.write_log(arguments, self.sequence, program.route)
            return 0
        except BaseException as error:
            self.give_up(error, arguments)
            raise
        finally:
            self.end()

    cdef object start(self, comm, Operation operation, sendbuf, recvbuf, int root, op=None,
                      counts=None):
        cdef Arguments arguments = self.fresh_arguments(self.arguments.recv.order)
        arguments.send.maps = arguments.recv.maps = self.maps and self.may_overlap
        cdef Program program = None
        self.begin()
        try:
            arguments.read(operation, sendbuf, recvbuf, root, op, counts)
            if arguments.call.operation == MPI_REDUCTION:
                return self.reduce_by_mpi(comm, operation, sendbuf, recvbuf, root, op, counts,
                                          arguments.recv.order, False)
            arguments.recv.refuse_overreach()
            if not self.may_overlap:
                return self.start_in_mpi(comm, arguments)
            if (arguments.recv.on_gpu or arguments.send.on_gpu) and self.stays_on_gpu(
                    comm, arguments, ON_GPU_NONBLOCKING):
                program = self.gpu.prepare(arguments, self.sequence + 1)
            return hand_over(self.enqueue(arguments, program, True))
        except BaseException as error:
            self.note_refusal(error)
            raise
        finally:
            self.end()

    cdef object start_in_mpi(self, comm, Arguments arguments):
        arguments.move_to_host()
        assume_usual(arguments)
        request = hand_to(self.starter(comm, arguments), arguments)
        self.by_mpi += 1
        if self.is_logged:
            self.write_log(arguments, 0, (
                "the result of Idup is set up only by its first blocking collective"
                if self.executor is None else "a rank's MPI lacks MPI_THREAD_MULTIPLE"))
        return request

    cdef bint stays_on_gpu(self, comm, Arguments arguments, MemoryType memory_type) except -1:
        """A call is made where it receives, or where it sends if that is all it does. The first on
        the GPU sets that up, on all ranks."""
        if not (self.serves_gpus and (arguments.recv.on_gpu or main_buffer(arguments).on_gpu)):
            arguments.move_to_host()
            return False
        if self.gpu is None:
            arguments.recv.order.refuse_capture(
                "it is the communicator's first on the GPU, which sets that up; make one before")
            self.gather(DEVICE_CALL)
            self.gpu = comm._set_up_gpu()
            self.executor.watch = self.gpu.watch
        if arguments.send.owner is not None:
            arguments.send.move_to_gpu(READ)
        arguments.call.memory_type = memory_type
        return True

    cdef inline int run_on_host(self, Arguments arguments) except -1:
        cdef int route = self.run(arguments)
        self.by_route[route] += 1
        if arguments.call.operation == BARRIER:  # programs expect earlier messages to be in
            drain_mpi()
        elif not self.is_over_mpi:
            drain_mpi_if_due()
        if self.is_logged:
            self.write_log(arguments, self.sequence, route)
        return deliver_buffers(arguments)

    cdef object starter(self, comm, Arguments arguments):
        arguments.plan_turns()
        return MpiStarter(
            comm, words.through_mpi(fingerprint_of(&arguments.call, 0), arguments.call.rank),
            self.timeout, arguments.recv.copies,
            arguments.send.is_private or arguments.recv.is_private)

    cdef int run_on_gpu(self, Arguments arguments) except -1:
        cdef Program program = self.gpu.prepare(arguments, self.sequence + 1)
        cdef CollectiveTask task = self.enqueue(arguments, program, False)
        try:
            progress_inline(task)
        except BaseException as error:
            task.abort(error)
            raise
        finally:
            step_back(self.executor)
        task.conclude()
        drain_mpi_if_due()
        if task.error is not None:
            raise task.error
        return 0

    cdef void count_on_gpu(self, Route route) noexcept:
        self.by_route[<int>route] += 1
        self.by_gpu += 1

    cdef inline int run(self, Arguments arguments) except -1:
        if self.last is not None:
            self.finish_queue(self.last)
        self.sequence += 1
        if self.executor.requests:
            return run_without_progress_thread(self.executor, arguments)
        return self.executor.run(arguments)

    cdef int write_log(self, Arguments arguments, u64 sequence, how) except -1:
        """`how` is the route, or the reason that the call went to MPI."""
        if isinstance(how, str):
            how = f"through MPI, since {how}"
        else:
            on_host = arguments.call.memory_type == ON_HOST
            way = self.executor.team.transport.name if on_host else (
                f"engine {self.gpu.context.name}")
            how = f"route {Routes(how).name.lower()} by {way}"
        call = words.describe_numbered(fingerprint_of(&arguments.call, sequence))
        log.write(arguments.call.rank, f"{call}: {how}")
        return 0

    cdef int give_up(self, error, Arguments arguments) except -1:
        if arguments.call.memory_type == ON_HOST and self.executor.is_in(arguments):
            self.executor.abandon(error, arguments)
        self.note_refusal(error)
        return 0

    cdef int finish_queue(self, CollectiveTask last) except -1:
        try:
            progress_inline(last)
        finally:
            step_back(self.executor)
        if self.executor.team.refusal is not None:
            if self.gpu is not None:
                self.gpu.watch.check()
            self.executor.team.refuse()
        return 0

    cdef CollectiveTask enqueue(self, Arguments arguments, Program program, bint in_background):
        cdef CollectiveTask task = CollectiveTask.__new__(CollectiveTask)
        task.queue, task.job, task.calls = self.executor, &task.queued.job, self
        task.arguments, task.queued.arguments = arguments, <void*>arguments
        if program is not None:
            task.program, task.queued.program = program, <void*>program
        if in_background:
            if program is not None:
                open_request(task, WORTH_A_THREAD)
                self.last_on_gpu = task
                gpu_requests.add(task)
            else:
                open_request(task, max(arguments.call.total, arguments.call.largest)
                             * (arguments.call.memory_type == ON_HOST))
            self.last = task
        self.sequence += 1
        task.sequence = self.sequence
        self.executor.enqueue(&task.queued)
        drive_lightly(self.executor)
        return task

    cdef Arguments fresh_arguments(self, order):
        return new_arguments(self.arguments.call.rank, self.arguments.call.size, order)

    cdef inline int begin(self) except -1:
        if self.busy:
            raise Error(
                "this communicator is already in a collective call, on another thread or under a "
                "signal handler; give each thread its own, from Dup()")
        if self.executor is not None:
            if self.gpu is not None:
                self.gpu.watch.check()
            admit(self.executor)
        self.busy = True
        return 0

    cdef inline void end(self) noexcept:
        drop_buffers(self.arguments)
        self.busy = False
        if self.executor is not None:
            leave(self.executor.team)

    cdef object reduce_by_mpi(self, comm, Operation operation, sendbuf, recvbuf, int root, op,
                              counts, order, bint blocks):
        """For an op or datatype that only MPI has. Headers show that all ranks are doing so."""
        cdef Arguments arguments = self.fresh_arguments(order), header
        name, rest = messages_for_mpi(
            arguments, operation, sendbuf, recvbuf, root, op, counts, blocks)
        posted = None
        if blocks:
            self.gather(MPI_REDUCTION, arguments.call.signature)
        else:
            header = self.fresh_arguments(None)
            header.read(MPI_REDUCTION, None, None, 0)
            if self.may_overlap:
                posted = self.enqueue(header, None, True)
                detach(posted)
        self.by_mpi += 1
        if self.is_logged:
            log.write(arguments.call.rank, f"{name}: through MPI, which alone has its op or type")
        if not blocks:
            request = self.starter(comm, header).start(name, rest)
            request.header = posted
            return request
        getattr(MPI.Intracomm, name)(comm, *rest)
        arguments.recv.deliver()
