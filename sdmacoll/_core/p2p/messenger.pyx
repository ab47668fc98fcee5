"""Matches messages as MPI does, and takes each to its end. The queue's lock guards all of it.

A short message is sent whole while the receiver's backlog has room for it. Any other gets an RTS,
and stays with its sender. So memory is bounded, and yet no message holds up those behind it.
"""

cimport cython
from libc.stdlib cimport free, malloc
from libc.string cimport memmove

from ..._base.native cimport holds, kWhole, load_system, store_system
from ..._transport.shm.copy cimport copy_bytes
from ..._transport.shm.typemap cimport is_typed
from ..call.operation cimport EAGER
from ..call.signatures cimport CLASHES, FITS, TRANSPOSED, Fit, fit_of
from ..runtime.chain cimport append, clear, is_empty, remove
from ..runtime.progress_queue cimport finish, hold, release
from ..runtime.team cimport PRESENT, is_off_node
from . cimport gpus
from .channels cimport (
    BACKLOG, CTS, ENVELOPES, RING, RTS, SLOTS, TAKEN, WHOLE, Channel, backlog_cost, next_arrival)
from .message cimport ANY, EXACT, LENIENT, NOBODY, PIECE, PROBING, RECEIVING, SENDING
from .rendezvous cimport (
    FAILED, LONG_COPY, NOT_READY, RESTING, UNMAPPABLE, WORKED, Work, accept, has_work, hear,
    send_rts, work)

from ..._base.errors import Error


cdef inline bint fits(const Message* wish, int source, int tag) noexcept nogil:
    return (wish.peer == source or wish.peer == ANY) and (
        wish.tag == tag or (wish.tag == ANY and tag != PIECE))


cdef inline Message* first_fit(Node* wishes, int source, int tag) noexcept nogil:
    cdef Node* node = wishes.after
    while node != wishes and not fits(<Message*>node, source, tag):
        node = node.after
    return <Message*>NULL if node == wishes else <Message*>node


cdef Message* find(Node* messages, bint sending, u64 id) noexcept nogil:
    cdef Node* node = messages.after
    while node != messages:
        if (<Message*>node).id == id and ((<Message*>node).role == SENDING) == sending:
            return <Message*>node
        node = node.after
    return NULL


@cython.final
cdef class Messenger(ProgressQueue):
    def __cinit__(self):
        clear(&self.receives)
        clear(&self.probes)
        clear(&self.unready)
        clear(&self.arrivals)

    def __init__(self, Channels channels):
        self.channels, self.team, self.unmappable = channels, channels.team, -1
        self.traffic.resize(self.team.size)
        for peer in range(self.team.size):
            clear(&self.traffic[peer].unsent)
            clear(&self.traffic[peer].working)
            clear(&self.traffic[peer].resting)

    def __dealloc__(self):
        cdef Node* arrival
        while not is_empty(&self.arrivals):
            arrival = self.arrivals.after
            remove(arrival)
            free(arrival)

    cdef bint submit(self, Message* message) noexcept nogil:
        """Start a message. Returns False if one to this rank itself finds no memory."""
        cdef Arrival* arrival = <Arrival*>self.arrivals.after
        clear(&message.job.node)
        self.unfinished += 1
        message.needs_network = message.peer == ANY or (
            message.peer != NOBODY and is_off_node(self.team, message.peer))
        store_system(&self.on_network, self.on_network + message.needs_network)
        if message.peer == NOBODY:
            self.end(message)
        elif message.role != SENDING:
            while arrival != <Arrival*>&self.arrivals:
                if fits(message, arrival.source, arrival.envelope.tag):
                    break
                arrival = <Arrival*>arrival.node.after
            else:
                append(&self.probes if message.role == PROBING else &self.receives,
                       &message.job.node)
                return True
            if message.role == PROBING:
                self.match(message, arrival.source, &arrival.envelope, NULL)
            else:
                remove(&arrival.node)
                self.match(message, arrival.source, &arrival.envelope, <char*>(arrival + 1))
                free(arrival)
        elif message.gpu_address or not is_empty(&self.traffic[message.peer].unsent):
            append(&self.traffic[message.peer].unsent, &message.job.node)
        elif message.peer == self.team.rank:
            return self.send_to_self(message)
        elif not self.announce(message):
            append(&self.traffic[message.peer].unsent, &message.job.node)
        return True

    cdef bint is_intra_node(self) noexcept nogil:
        return load_system(&self.on_network) == 0

    cdef void note_closing(self) noexcept:
        if self.team.refusal is None:
            self.team.announce(PRESENT, self.closing, True)
            hold(self)
            self.is_closing = True
            self.tell_if_all_sent()
            release(self)

    cdef void tell_if_all_sent(self) noexcept nogil:
        """A receive that is never matched keeps this rank here, but peers need not wait."""
        for peer in range(self.team.size):
            if not is_empty(&self.traffic[peer].unsent):
                return
        self.team.transport.settle()
        store_system(&self.team.presences[self.team.rank].has_sent_all, True)
        self.is_closing = False

    cdef void end(self, Message* message) noexcept nogil:
        self.unfinished -= 1
        store_system(&self.on_network, self.on_network - message.needs_network)
        if message.bulk != NULL:
            self.team.network.close_bulk(message.bulk)
            message.bulk = NULL
            message.landing.word = NULL
        finish(&message.job)

    cdef inline bint announce(self, Message* message) noexcept nogil:
        """Send it whole, or send its RTS. Returns False if the channel has no room."""
        cdef Envelope envelope
        cdef Channel* channel = &self.channels.ends[message.peer]
        cdef u64 cost = backlog_cost(message.nbytes)
        if (message.nbytes <= channel.largest_payload
                and (message.address or not message.gpu_address)
                and self.channels.has_room(message.peer, BACKLOG, cost)):
            envelope.kind, envelope.flags, envelope.note = WHOLE, 0, message.note
            envelope.tag, envelope.nbytes = message.tag, message.nbytes
            envelope.signature = message.signature
            if not self.channels.send(message.peer, &envelope, <char*>message.address):
                return False
            channel.used[<int>BACKLOG] += cost
            message.route = EAGER
            self.end(message)
            return True
        if not self.channels.has_room(message.peer, ENVELOPES, 1):
            return False
        message.id = self.last_id + 1
        if not send_rts(self.channels, message):
            store_system(&self.halted, True)
            return False
        self.last_id += 1
        message.committed = True
        self.file(message)
        return True

    cdef bint send_to_self(self, Message* message) noexcept nogil:
        """It goes whole at any size, since slowing this sender would only deadlock it."""
        cdef Envelope envelope
        envelope.kind, envelope.tag, envelope.nbytes = WHOLE, message.tag, message.nbytes
        envelope.note, envelope.signature = message.note, message.signature
        if not self.arrive(self.team.rank, &envelope, <char*>message.address):
            return False
        message.route = EAGER
        self.end(message)
        return True

    cdef bint advance(self, u64 most) noexcept nogil:
        """Channels are read only while something is unfinished, so that a message which comes
        before its receive is seldom copied twice."""
        cdef int peer = self.first_peer
        cdef bint more = False
        if self.halted or load_system(&self.team.stopped):
            return False
        self.polls = False
        if not is_empty(&self.unready):
            self.check_unready()
        for _ in range(self.team.size):
            if not self.unfinished:
                break
            peer = peer + 1 if peer + 1 < self.team.size else 0
            if next_arrival(&self.channels.ends[peer]) != NULL:
                self.first_peer = peer
                more |= self.read(peer)
            if not (is_empty(&self.traffic[peer].unsent) and is_empty(&self.traffic[peer].working)):
                more |= self.serve(peer, most)
        if self.channels.faulted or self.channels.gpu_error:
            store_system(&self.halted, True)
        if self.is_closing:
            self.tell_if_all_sent()
        self.bell = &self.team.presences[self.team.rank].bell if self.unfinished else NULL
        return more and self.unfinished != 0

    cdef inline bint read(self, int peer) noexcept nogil:
        """Reads all that had come, and little more. Returns whether there may be more."""
        cdef const Envelope* envelope
        cdef const char* payload
        cdef const Channel* channel = &self.channels.ends[peer]
        cdef u64 ring_end = channel.freed[<int>RING] + channel.limit[<int>RING]
        for _ in range(<int>SLOTS):
            envelope = next_arrival(channel)
            if envelope == NULL or not self.unfinished:
                return False
            payload = self.channels.payload_of(peer, envelope)
            if envelope.kind != WHOLE and envelope.kind != RTS:
                self.pass_on(peer, envelope, payload)
            elif not self.arrive(peer, envelope, payload):
                store_system(&self.halted, True)
                return False
            self.channels.consume(peer, envelope)
            store_system(&self.moves, self.moves + 1)
            if channel.freed[<int>RING] > ring_end:
                break
        return True

    cdef bint arrive(self, int source, const Envelope* envelope,
                     const char* payload) noexcept nogil:
        """Returns False if there is no memory to keep it."""
        cdef Message* wish = first_fit(&self.receives, source, envelope.tag)
        if wish != NULL:
            self.match(wish, source, envelope, payload)
            return True
        cdef u64 nbytes = envelope.nbytes if envelope.kind == WHOLE else 0
        cdef Arrival* arrival = <Arrival*>malloc(sizeof(Arrival) + nbytes)
        if arrival == NULL:
            return False
        arrival.source, arrival.envelope = source, envelope[0]
        if nbytes:
            copy_bytes(<char*>(arrival + 1), payload, nbytes)
        append(&self.arrivals, &arrival.node)
        while (wish := first_fit(&self.probes, source, envelope.tag)) != NULL:
            self.match(wish, source, envelope, NULL)
        return True

    cdef void match(self, Message* message, int source, const Envelope* envelope,
                    const char* payload) noexcept nogil:
        message.peer, message.tag, message.length = source, envelope.tag, envelope.nbytes
        message.committed = True
        message.note, message.sent_signature = envelope.note, envelope.signature
        cdef Fit fit = FITS if envelope.signature == message.signature else fit_of(
            envelope.signature, message.signature)
        message.is_refused = fit == CLASHES or (
            fit == TRANSPOSED and message.gpu_address and message.length == message.nbytes)
        if message.strictness != LENIENT and (
                message.is_refused or message.length > message.nbytes
                or (message.length < message.nbytes and message.strictness == EXACT)):
            self.refused = message
            remove(&message.job.node)
            return
        if message.is_refused:
            message.nbytes = 0
        if message.role == RECEIVING and envelope.kind == RTS:
            if accept(self.channels, message, envelope):
                self.file(message)
            else:
                store_system(&self.halted, True)
            return
        if message.role == RECEIVING:
            message.wanted = min(message.length, message.nbytes)
            if message.wanted:
                if message.gpu_address and not gpus.receive_on_host(message):
                    store_system(&self.halted, True)
                    return
                if is_typed(message.address | <u64>payload):
                    copy_bytes(<char*>message.address, payload, message.wanted)
                else:
                    memmove(<char*>message.address, payload, message.wanted)
            if source != self.team.rank:
                self.channels.give_back(source, BACKLOG, backlog_cost(message.length))
            message.route = EAGER
        self.file(message)

    cdef void pass_on(self, int peer, const Envelope* envelope, const char* payload) noexcept nogil:
        cdef bint sending = envelope.kind == CTS or envelope.kind == TAKEN
        cdef u64 id = envelope.content.rendezvous.id
        cdef Message* message = find(&self.traffic[peer].resting, sending, id)
        if message != NULL:
            hear(message, envelope, payload)
            if has_work(message) or not message.awaits_peer:
                self.file(message)
        elif (message := find(&self.traffic[peer].working, sending, id)) != NULL:
            hear(message, envelope, payload)

    cdef bint serve(self, int peer, u64 most) noexcept nogil:
        """Returns whether more could be done now."""
        cdef Traffic* traffic = &self.traffic[peer]
        cdef Message* message
        cdef Work result
        cdef u64 copied
        while not is_empty(&traffic.unsent):
            message = <Message*>traffic.unsent.after
            if message.gpu_address and most != kWhole:
                return True
            if message.gpu_address and not self.prepare_gpu_send(message):
                break
            if peer == self.team.rank and not self.send_to_self(message):
                store_system(&self.halted, True)
                return False
            if peer != self.team.rank and not self.announce(message):
                break
            store_system(&self.moves, self.moves + 1)
        while not is_empty(&traffic.working):
            message = <Message*>traffic.working.after
            copied = message.next
            result = work(self.channels, message, most)
            if result == NOT_READY:
                remove(&message.job.node)
                append(&self.unready, &message.job.node)
                self.polls |= message.landing.word == NULL
                continue
            if result == UNMAPPABLE:
                self.unmappable = peer
            if result == UNMAPPABLE or result == FAILED:
                store_system(&self.halted, True)
            if result != WORKED and result != RESTING:
                return result == LONG_COPY
            store_system(&self.moves, self.moves + 1)
            if result == RESTING:
                self.file(message)
            elif message.next != copied and message.next < message.end:
                return True
        return False

    cdef bint prepare_gpu_send(self, Message* message) noexcept nogil:
        """Returns whether it can be announced now. One that may go whole is copied to the host."""
        if not gpus.is_ready(self.channels, message):
            self.polls = True
            return False
        if message.address or (message.peer != self.team.rank and
                               message.nbytes > self.channels.ends[message.peer].largest_payload):
            return True
        if not gpus.send_from_host(self.channels, message):
            store_system(&self.halted, True)
        return not self.halted

    cdef void check_unready(self) noexcept nogil:
        cdef Node* node = self.unready.after
        cdef Message* message
        while node != &self.unready:
            message, node = <Message*>node, node.after
            if message.landing.word != NULL:
                if holds(message.landing):
                    self.file(message)
            elif gpus.is_ready(self.channels, message):
                self.file(message)
            else:
                self.polls = True

    cdef void file(self, Message* message) noexcept nogil:
        """Put a matched message in the list that its state calls for, or end it."""
        cdef Traffic* traffic = &self.traffic[message.peer]
        if has_work(message) or message.awaits_peer:
            remove(&message.job.node)
            append(&traffic.working if has_work(message) else &traffic.resting, &message.job.node)
        else:
            self.end(message)

    cdef object halt_error(self, str doing):
        if self.unmappable >= 0:
            return self.team.mapping_error(self.unmappable, doing)
        if self.channels.gpu_error:
            return self.channels.device.error(self.channels.gpu_error, doing)
        if self.channels.faulted:
            return Error(f"{doing} failed: {self.team.transport.fault()}")
        return MemoryError(f"{doing} has no memory for a copy of a message")
