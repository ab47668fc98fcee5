"""Carries out collective calls across machines, as rounds of messages in channels of their own.

Messages are tagged with the digest of all calls so far, so ranks that disagree never take each
other's. They stall, and some rank then waits for one whose log differs from its own.
"""

cimport cython
from libc.stdlib cimport free, malloc
from libc.string cimport memset
from libcpp.vector cimport vector

from ..._base.native cimport kWhole, store_system, try_lock, u32, u64
from ..._base.reduction cimport LocalReduce
from ..._transport.contract cimport Transport
from ..._transport.shm.copy cimport fan_out, stream_to_self
from ..._transport.shm.reduce cimport reduce
from ..call.arguments cimport Arguments
from ..call.fingerprint cimport mix
from ..call.operation cimport (
    BARRIER, BCAST, EAGER, GATHER, GATHERV, ON_HOST, PUSH, SCATTER, SCATTERV, Call, allows_room,
    block_bytes, bytes_from, goes_to_all, has_common_counts, has_own_counts, is_reduction,
    needs_one_layout, received_bytes)
from ..call.signatures cimport merged
from ..collective.call_log cimport MOST_UNCHECKED, CallLog, SharedLog, record
from ..collective.fifo cimport (
    DISAGREED, DONE, FAULT, IDLE, IN_SCHEDULE, LONG_COPY, ON_THE_GPU, WAITING, CollectiveQueue,
    Outcome, signature_mismatch)
from ..p2p.channels cimport Channels, channels_bytes, next_arrival
from ..p2p.message cimport EXACT, PROBING, RECEIVING, ROOMY, SENDING, Message, Role
from ..p2p.messenger cimport Messenger
from ..p2p.rendezvous cimport is_arriving
from ..runtime.clock cimport now
from ..runtime.executor cimport GIL_FREE_BYTES
from ..runtime.progress_queue cimport hold, release
from ..runtime.timer cimport restart
from ..runtime.wait cimport MOVING, OVER, STILL, Sign, wait_patiently
from ..schedule.schedule cimport (
    COPY, INPUT, KEPT, LOCAL_REDUCE, OPERAND, OUTPUT, PAIRWISE_EXCHANGE, RECEIVE, SEND, WORK,
    WORK_BYTES, Move, Schedule)
from .precheck cimport Precheck

from ..._base.errors import MismatchError
from ..call import explain as words


cdef enum:
    MOST_ASKED = 64  # up to this many ranks, a stalled one finds out where all of them are

cdef double LONG_STALL = 1.0
# A rank that never waits still polls this often, so that the worker's thread leaves it its core.
cdef double POLL_GAP = 300e-6


@cython.final
cdef class NetExecutor(CollectiveQueue):
    cdef Messenger messenger
    cdef Schedule schedule
    cdef Call barrier
    cdef Precheck precheck
    cdef double polled_at
    cdef u32 unchecked  # calls since the last in which every rank heard of every other

    # The current call.
    cdef char* areas[4]
    cdef int tag
    cdef Call aggregated  # a Scatter, with empty blocks if they are too long to be aggregated
    cdef u32 note  # goes with each message: see begin_scatter
    cdef u64 heard  # the merged signatures of the blocks so far, but for those sent pairwise
    cdef int informant  # the last rank that added to it, or -1
    cdef u64 round
    cdef bint has_written  # to the receive buffer, more than this rank's own block
    cdef vector[Message] messages
    cdef size_t message_count
    cdef vector[const char*] operands
    cdef Outcome outcome  # of a blocking call's last step

    @staticmethod
    def part_bytes(Transport transport, int on_node_ranks):
        return channels_bytes(transport, on_node_ranks, sizeof(SharedLog))

    def __init__(self, machine, Transport transport, segment, machine_of):
        self.areas[<int>WORK] = <char*>malloc(WORK_BYTES)  # its pages come as calls need them
        if self.areas[<int>WORK] == NULL:
            raise MemoryError(f"cannot allocate {WORK_BYTES} bytes; raise `ulimit -v` if it is set")
        channels = Channels(machine, transport, segment, "communicator", sizeof(SharedLog))
        self.messenger, self.schedule = Messenger(channels), Schedule(machine_of)
        self.team = self.messenger.team
        self.log, self.precheck = CallLog(self.team), Precheck()
        self.messages.resize(1)
        self.barrier.operation, self.barrier.in_place = BARRIER, True
        self.barrier.rank, self.barrier.size = self.team.rank, self.team.size

    def __dealloc__(self):
        if self.phase == IDLE:  # or else peers may yet write there
            free(self.areas[<int>WORK])

    cdef int run(self, Arguments arguments) except -1:
        self.open(arguments)
        restart(&self.timer)
        self.bell = self.team.bell_of(self.team.rank)
        wait_patiently(self, self.team.timeout)
        if self.outcome != DONE:
            self.failure = self.outcome
            raise self.failure_error()
        if self.timer.read_at > self.polled_at + POLL_GAP:
            self.polled_at = self.timer.read_at
            self.team.transport.progress_inline()
        return self.route

    cdef Sign look(self) noexcept nogil:
        cdef u64 before = self.moves
        self.outcome = self.step(kWhole)
        if self.outcome == WAITING:
            return STILL if self.moves == before else MOVING
        return MOVING if self.outcome == LONG_COPY else OVER

    cdef bint is_intra_node(self) noexcept nogil:
        if not try_lock(&self.lock):
            return False
        cdef bint is_in_schedule = self.phase == IN_SCHEDULE
        release(self)
        return is_in_schedule and self.messenger.is_intra_node()

    cdef bint has_moved(self) noexcept:
        cdef u64 before = self.moves_seen
        self.moves_seen = self.moves
        return self.moves != before

    cdef bint is_writing(self) noexcept:
        cdef size_t index
        hold(self)
        cdef bint answer = self.has_written or self.phase == ON_THE_GPU
        for index in range(self.message_count):
            answer |= self.writes_output(&self.messages[index])
        release(self)
        return answer

    cdef inline bint writes_output(self, const Message* message) noexcept nogil:
        return (message.role == RECEIVING and message.committed and message.nbytes != 0
                and message.address - <u64>self.areas[<int>WORK] >= WORK_BYTES)

    cdef void open(self, Arguments arguments) noexcept nogil:
        cdef const Call* call = &arguments.call
        cdef bint on_host = call.memory_type == ON_HOST
        record(self.log, call)
        self.call, self.phase, self.route, self.has_written = call, IN_SCHEDULE, EAGER, False
        self.tag = mix(self.log.digest, self.log.sequence) >> 33
        self.areas[<int>INPUT] = <char*>arguments.send.address
        self.areas[<int>OUTPUT] = <char*>arguments.recv.address
        self.arguments, self.informant, self.note = <void*>arguments, -1, 0
        if on_host and call.operation == SCATTER:
            self.begin_scatter()
        elif on_host:
            self.begin(call)
        elif self.precheck.prepare(call):
            self.areas[<int>INPUT] = <char*>self.precheck.claims.data()
            self.areas[<int>OUTPUT] = <char*>self.precheck.heard.data()
            self.begin(&self.precheck.call)
        else:
            self.begin(&self.barrier)

    cdef void begin_scatter(self) noexcept nogil:
        """Only the root knows the size of a block, so aggregates always go down the tree. Their
        note is that size plus 1, or 0 if they are empty and the blocks follow pairwise."""
        cdef const Call* call = self.call
        cdef const Move* move
        cdef size_t index
        self.aggregated = call[0]
        self.schedule.begin(call)
        if call.rank == call.root and self.schedule.algorithm != PAIRWISE_EXCHANGE:
            self.note = call.largest + 1
        else:
            self.aggregated.largest = self.aggregated.total = 0
        self.begin(&self.aggregated)
        for round in range(0 if call.rank == call.root else self.schedule.rounds):
            self.schedule.plan_round(round)
            for index in range(self.schedule.moves.size()):
                move = &self.schedule.moves[index]
                if move.act == RECEIVE:
                    self.messenger.submit(self.next_message(PROBING, move.peer))
                    return

    cdef bint learn_blocks(self, const Message* probe) noexcept nogil:
        """Returns False if they are too long."""
        self.note = probe.note
        if self.note > self.call.largest + 1:
            return False
        if self.note:
            (<Arguments>self.arguments).shorten(self.call.root, self.note - 1)
            self.aggregated = self.call[0]
            self.schedule.begin(&self.aggregated)
        return True

    cdef void begin(self, const Call* call) noexcept nogil:
        self.schedule.begin(call)
        self.round = self.message_count = 0
        self.unchecked = 0 if self.schedule.hears_all else self.unchecked + 1

    cdef Outcome step(self, u64 most) noexcept nogil:
        cdef u64 before
        cdef bint more
        cdef int peer
        if self.phase == ON_THE_GPU:
            return self.run_program(most)
        if max(self.schedule.call.total, self.schedule.call.largest) >= most:
            return LONG_COPY
        while True:
            if self.messenger.unfinished:
                before = self.messenger.moves
                more = self.messenger.advance(most)
                store_system(&self.moves, self.moves + self.messenger.moves - before)
            if self.messenger.halted:
                return FAULT
            if self.messenger.refused != NULL:
                self.culprit = self.messenger.refused.peer
                return DISAGREED
            if self.messenger.unfinished:
                self.bell = self.messenger.bell
                return LONG_COPY if more else WAITING
            if not self.end_round():
                return DISAGREED
            if self.round < self.schedule.rounds:
                if not self.start_round():
                    return FAULT
            elif self.schedule.call == &self.precheck.call:
                peer = self.precheck.dissenter(<Arguments>self.arguments)
                if peer >= 0:
                    self.culprit = peer
                    return DISAGREED
                self.begin(&self.barrier)
            elif self.schedule.call == &self.aggregated and self.note == 0:
                self.informant, self.round = -1, 0
                self.schedule.begin_pairwise(self.call)
            elif not self.accepts_what_came():
                return DISAGREED
            elif self.unchecked >= MOST_UNCHECKED:
                self.begin(&self.barrier)
            elif self.call.memory_type == ON_HOST:
                return self.complete()
            else:
                return self.begin_program(most)

    cdef bint start_round(self) noexcept nogil:
        """Returns False if there is no memory for it."""
        cdef const Move* move
        cdef char* address
        cdef size_t index
        if self.round == 0 and self.schedule.kept_bytes:
            self.areas[<int>KEPT] = <char*>malloc(self.schedule.kept_bytes)
            if self.areas[<int>KEPT] == NULL:
                return False
        self.schedule.plan_round(self.round)
        self.round += 1
        store_system(&self.moves, self.moves + 1)
        if self.messages.size() < self.schedule.moves.size():
            self.messages.resize(self.schedule.moves.size())
        for index in range(self.schedule.moves.size()):
            move = &self.schedule.moves[index]
            address = self.areas[<int>move.spot.area] + move.spot.offset
            if move.act == OPERAND:
                self.operands.push_back(address)
            elif move.act == COPY or move.act == LOCAL_REDUCE:
                self.has_written |= move.spot.area == OUTPUT and (
                    move.act == LOCAL_REDUCE or move[-1].spot.area != INPUT)
                self.hasten()
                self.compute(move, address)
            else:
                self.submit(move, address)
        return True

    cdef inline void hasten(self) noexcept nogil:
        """Answer any RTS first, so that peers need not wait for a long computation here."""
        if self.messenger.unfinished and self.schedule.call.largest >= GIL_FREE_BYTES:
            self.team.transport.progress_inline()
            self.messenger.advance(kWhole)

    cdef inline void compute(self, const Move* move, char* target) noexcept nogil:
        cdef LocalReduce work
        cdef bint streamed = move.spot.area == OUTPUT and self.call.total >= stream_to_self
        if move.act == COPY:
            fan_out(&target, 1, streamed, self.operands[0], move.nbytes)
        else:
            work = LocalReduce(sources=self.operands.data(), targets=&target, elements=move.nbytes,
                               source_count=self.operands.size(), target_count=1, streamed=0,
                               ranks=self.team.size, from_partials=move.from_partials,
                               to_partials=move.to_partials)
            reduce(self.call.reduction, &work)
        self.operands.clear()

    cdef inline Message* next_message(self, Role role, int peer) noexcept nogil:
        cdef Message* message = &self.messages[self.message_count]
        self.message_count += 1
        memset(message, 0, sizeof(Message))
        message.role, message.peer, message.tag = role, peer, self.tag
        return message

    cdef inline void submit(self, const Move* move, char* address) noexcept nogil:
        cdef Message* message = self.next_message(
            SENDING if move.act == SEND else RECEIVING, move.peer)
        cdef bint is_pairwise = self.schedule.algorithm == PAIRWISE_EXCHANGE
        message.address, message.nbytes, message.note = <u64>address, move.nbytes, self.note
        message.strictness = ROOMY if is_pairwise and allows_room(self.call) else EXACT
        if not self.carries_signatures() or (is_pairwise and not move.nbytes):
            pass
        elif move.act == SEND:
            message.signature = self.passed_on()
        elif is_reduction(self.call.operation):
            message.signature = self.call.signature
        elif move.nbytes or (self.call.total and (goes_to_all(self.call.operation) or (
                self.call.operation == GATHER and self.call.rank == self.call.root))):
            message.signature = (<Arguments>self.arguments).wanted
        self.messenger.submit(message)

    cdef inline bint carries_signatures(self) noexcept nogil:
        """On the GPU, the barrier before a call does, unless the precheck has them in its data."""
        if self.call.memory_type == ON_HOST:
            return self.schedule.call != &self.barrier
        return not has_own_counts(self.call.operation)

    cdef inline u64 passed_on(self) noexcept nogil:
        """The signature of all the blocks that this rank has to send."""
        cdef const Call* call = self.call
        cdef bint is_source = True
        if call.operation in (BCAST, SCATTER, SCATTERV):
            is_source = call.rank == call.root
        elif call.operation in (GATHER, GATHERV):
            is_source = call.rank != call.root
        if self.informant < 0:
            return call.signature if is_source else 0
        return merged(call.signature, self.heard) if is_source else self.heard

    cdef inline bint end_round(self) noexcept nogil:
        """Returns False if what came does not fit."""
        cdef const Message* message
        cdef size_t index
        for index in range(self.message_count):
            message = &self.messages[index]
            self.has_written |= self.writes_output(message)
            if message.role == PROBING:
                if not self.learn_blocks(message):
                    return False
            elif message.route != EAGER:
                self.route = PUSH
            if message.role == RECEIVING and self.carries_signatures():
                self.hear(message)
        self.message_count = 0
        return True

    cdef inline void hear(self, const Message* message) noexcept nogil:
        cdef u64 theirs = message.sent_signature
        if theirs == 0 and self.call.memory_type != ON_HOST:
            return  # in a barrier, ranks with no block send too
        if self.schedule.algorithm != PAIRWISE_EXCHANGE:
            self.heard = theirs if self.informant < 0 else merged(self.heard, theirs)
            self.informant = message.peer
            return
        if message.length < message.nbytes:
            (<Arguments>self.arguments).shorten(message.peer, message.length)
        (<Arguments>self.arguments).accepts(message.peer, theirs)  # the messenger refuses a clash

    cdef bint accepts_what_came(self) noexcept nogil:
        cdef int peer
        if self.informant < 0 or self.heard == (<Arguments>self.arguments).wanted:
            return True
        for peer in range(self.call.size):
            if peer != self.call.rank and (
                    needs_one_layout(self.call.operation) or bytes_from(self.call, peer)):
                if not (<Arguments>self.arguments).accepts(peer, self.heard):
                    self.culprit = peer
                    return False
        self.informant = -1
        return True

    cdef Outcome complete(self) noexcept nogil:
        free(self.areas[<int>KEPT])
        self.areas[<int>KEPT] = NULL
        return CollectiveQueue.complete(self)

    cdef list lacking(self):
        cdef vector[int] ranks
        cdef size_t index
        hold(self)
        if self.phase == IN_SCHEDULE:
            for index in range(self.message_count):
                if not self.messages[index].job.done and not self.has_news(&self.messages[index]):
                    ranks.push_back(self.messages[index].peer)
        release(self)
        return sorted(set(<list>ranks))

    cdef inline bint has_news(self, Message* message) noexcept nogil:
        return next_arrival(&self.messenger.channels.ends[message.peer]) != NULL or (
            is_arriving(self.messenger.channels, message))

    cdef bint has_stalled(self) noexcept:
        """For long enough to be worth connecting to more ranks."""
        hold(self)
        cdef double since = self.background_timer.began if self.requests else self.timer.began
        release(self)
        return 0 < since <= now() - min(LONG_STALL, self.team.timeout / 2)

    cdef bint is_in_schedule(self) noexcept:
        hold(self)
        cdef bint answer = self.phase == IN_SCHEDULE
        release(self)
        return answer

    cdef list suspects(self):
        """The ranks that it waits for may themselves be waiting for others."""
        if self.is_in_schedule() and self.team.size <= MOST_ASKED:
            return [peer for peer in range(self.team.size) if peer != self.team.rank]
        return self.lacking()

    cdef object trouble(self):
        if self.team.refusal is None and self.is_in_schedule():
            for peer in self.lacking():
                if self.log.first_difference(peer) is not None:
                    return self.mismatch_error(peer)
            if self.has_stalled():
                for peer in self.suspects():
                    self.team.is_gone(peer)  # which asks for its log
        return CollectiveQueue.trouble(self)

    cdef str explain(self):
        late = [peer for peer in self.suspects()
                if self.log.sequence_of(peer) < self.log.sequence_of(self.team.rank)]
        if not self.is_in_schedule() or not late:
            return CollectiveQueue.explain(self)
        return self.waiting_for(sorted({*late, *self.lacking()}))

    cdef object mismatch_error(self, int peer):
        cdef const Message* message = self.messenger.refused
        cdef int rank = self.team.rank
        processes, call = self.team.processes, self.log.last_fingerprint_of(rank)
        if self.failure != DISAGREED:
            ours, theirs = self.log.first_difference(peer)
            counts = [block_bytes(self.call, other) for other in range(self.team.size)
                      if has_common_counts(self.call.operation)]
            return MismatchError(words.mismatch(processes, rank, ours, peer, theirs, counts))
        if self.call.operation in (BCAST, SCATTER):
            peer = self.call.root
        if message != NULL and not message.is_refused:
            sent, expected = message.length, message.nbytes
        elif message == NULL and self.schedule.call == &self.precheck.call:
            sent, expected = self.precheck.heard[peer].nbytes, received_bytes(self.call, peer)
            if sent == expected:
                return MismatchError(signature_mismatch(processes, call, <Arguments>self.arguments,
                                                        peer, self.precheck.heard[peer].signature))
        elif self.schedule.call == &self.aggregated and self.note > self.call.largest + 1:
            sent, expected = self.note - 1, self.call.largest
        else:
            return MismatchError(signature_mismatch(
                processes, call, <Arguments>self.arguments, peer,
                self.heard if message == NULL else message.sent_signature))
        return MismatchError(words.count_mismatch(processes, call, peer, sent, rank, expected))

    cdef object fault_error(self):
        return self.messenger.halt_error(self.doing())
