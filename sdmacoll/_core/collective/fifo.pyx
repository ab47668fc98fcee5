"""A communicator's collective calls take turns.

A call is a series of steps that never wait and need no GIL. A blocking call takes them itself.
Nonblocking ones queue up, and whoever drives the queue takes the steps of the first.
"""

from ..._base.native cimport holds, kWhole, load_system, lock_briefly, store_system, unlock
from ..._transport.contract cimport BLOCKED, FINISHED, Progress
from ..call.operation cimport needs_one_layout, sends_to
from ..gpu.program cimport Program, Stage
from ..runtime.chain cimport append, clear, first, remove
from ..runtime.executor cimport Executor
from ..runtime.fences cimport finish_loads
from ..runtime.progress_queue cimport finish, hold, release
from ..runtime.team cimport FAILED, Presence, is_off_node

from ..._base import lifecycle
from ..._base.errors import MismatchError
from ..call import explain as words


cdef class CollectiveQueue(ProgressQueue):
    def __cinit__(self):
        self.has_deadline = True
        clear(&self.queue)

    cdef int run(self, Arguments arguments) except -1:
        """Make a blocking call, and return its route. The caller has entered the team, has seen
        the queue empty, and reports any failure."""
        raise NotImplementedError

    cdef void open(self, Arguments arguments) noexcept nogil:
        """Make this the current call."""

    cdef Outcome step(self, u64 most) noexcept nogil:
        """Take the current call as far as it goes, but for copies of `most` bytes or more."""
        return FAULT

    cdef Outcome check_grants(self) noexcept nogil:
        """A rank that gives up on a call takes its buffers back, and may be changing them.

        An off-node one then sends nothing more, so it needs no check.
        """
        cdef const Presence* presence
        cdef int peer
        finish_loads()  # of their buffers, or those could be later than the state that we see
        for peer in range(self.team.size):
            presence = self.team.presences[peer]
            if (load_system(&presence.state) >= FAILED and not is_off_node(self.team, peer)
                    and presence.finished < self.log.sequence):
                self.culprit = peer
                return TAKEN_BACK
        return DONE

    cdef Outcome complete(self) noexcept nogil:
        self.phase, self.team.finished = IDLE, self.log.sequence
        return DONE

    cdef object mismatch_error(self, int peer):
        raise NotImplementedError

    cdef str doing(self):
        call = self.log.last_fingerprint_of(self.team.rank)
        return f"{words.describe_numbered(call) if call else 'a call'} on rank {self.team.rank}"

    cdef str whereabouts(self, int peer):
        return words.whereabouts(self.log.last_fingerprint_of(peer))

    cdef object trouble_with(self, int peer):
        """The exception to raise if the last call goes on in messages, but lacks that peer."""
        if (difference := self.log.first_difference(peer)) is not None:
            ours, theirs = difference
            return MismatchError(
                words.mismatch(self.team.processes, self.team.rank, ours, peer, theirs, []))
        return self.team.failure_of(peer, self.doing())

    cdef bint is_writing(self) noexcept:
        hold(self)
        cdef bint answer = self.phase == BODY or self.phase == ON_THE_GPU
        release(self)
        return answer

    cdef bint is_in(self, Arguments arguments) noexcept:
        """Whether that call has posted its header, and has not finished."""
        return self.phase != IDLE and self.call == &arguments.call

    cdef bint has_granted_buffers(self) noexcept:
        """Whether peers may use those of the current call."""
        return True

    cdef int abandon(self, error, Arguments arguments) except -1:
        """A call ends with an error. That is fatal to the communicator."""
        if self.is_in(arguments) and self.has_granted_buffers():
            lifecycle.keep(arguments.send.owner, arguments.recv.owner)
        return self.team.fail(error)

    cdef void enqueue(self, Queued* queued) noexcept:
        lock_briefly(&self.queue_lock)
        append(&self.queue, &queued.job.node)
        unlock(&self.queue_lock)

    cdef Queued* first_queued(self) noexcept nogil:
        lock_briefly(&self.queue_lock)
        cdef Queued* queued = <Queued*>first(&self.queue)
        unlock(&self.queue_lock)
        return queued

    cdef bint advance(self, u64 most) noexcept nogil:
        cdef Queued* queued
        cdef Outcome outcome
        while not self.halted and not load_system(&self.team.stopped):
            queued = self.first_queued()
            if queued == NULL:
                return False
            if self.phase == IDLE:
                self.program = queued.program
                self.open(<Arguments>queued.arguments)
            elif self.need.word != NULL and not holds(self.need):
                return False
            store_system(&self.moves, self.moves + (self.phase < IN_SCHEDULE))
            self.need.word = NULL
            outcome = self.step(most)
            self.polls = outcome == WAITING and self.phase == ON_THE_GPU
            if outcome == WAITING or outcome == LONG_COPY:
                if outcome == LONG_COPY:
                    self.need.word = NULL
                return outcome == LONG_COPY
            self.bell = NULL
            if outcome != DONE:
                self.failure = outcome
                store_system(&self.halted, True)
                return False
            queued.route = self.route
            lock_briefly(&self.queue_lock)
            remove(&queued.job.node)
            unlock(&self.queue_lock)
            finish(&queued.job)
            if most == kWhole:  # so that the caller sees to it before the next long copy
                return self.first_queued() != NULL
        return False

    cdef Outcome begin_program(self, u64 most) noexcept nogil:
        """All ranks have opened the call."""
        self.phase = ON_THE_GPU
        return self.run_program(most)

    cdef Outcome run_program(self, u64 most) noexcept nogil:
        cdef Progress progress
        cdef Stage before
        if self.program != NULL:
            if most != kWhole:  # the runtime's calls can block
                return LONG_COPY
            before = (<Program>self.program).stage
            progress = (<Program>self.program).advance()
            store_system(&self.moves, self.moves + ((<Program>self.program).stage != before))
            self.bell = &self.unlocked
            if progress != FINISHED:
                return WAITING if progress == BLOCKED else GPU_FAULT
            if self.check_grants() != DONE:
                return TAKEN_BACK
            return self.complete()
        self.phase = IDLE  # its kernel may not have run, so the call does not count as finished
        return DONE

    cdef object trouble(self):
        if self.watch is not None and self.phase == ON_THE_GPU and self.watch.error is not None:
            return self.watch.take_error()
        if self.team.refusal is None and load_system(&self.halted) and self.failure != DONE:
            return self.failure_error()
        return Executor.trouble(self)

    cdef object failure_error(self):
        if self.failure == DISAGREED:
            return self.mismatch_error(self.culprit)
        if self.failure == UNMAPPABLE:
            return self.team.mapping_error(self.culprit, self.doing())
        if self.failure == TAKEN_BACK:
            return self.team.loss_of(self.culprit, self.doing())
        if self.failure == GPU_FAULT:
            return self.watch.fault_error(self.doing())
        return self.fault_error()

    cdef str explain(self):
        if self.phase == ON_THE_GPU:
            return f"{self.doing()} is waiting for {self.watch.awaited()}"
        return Executor.explain(self)


cdef str signature_mismatch(list processes, dict fingerprint, Arguments arguments, int peer,
                            u64 theirs):
    cdef const Call* call = &arguments.call
    if needs_one_layout(call.operation) or sends_to(call, peer):
        return words.signature_mismatch(
            processes, fingerprint, call.rank, call.signature, peer, theirs)
    return words.signature_mismatch(
        processes, fingerprint, peer, theirs, call.rank, arguments.wanted)
