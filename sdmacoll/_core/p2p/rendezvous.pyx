"""Moves a message that was announced by an RTS, and not sent whole. The receiver chooses the
route."""

from ..._base.lines cimport CACHE_LINE
from ..._base.native cimport holds, kGet, kPut, kWhole, load_system
from ..._memory.arenas cimport Arenas
from ..._memory.pool cimport share_again
from ..._transport.contract cimport Abilities
from ..._transport.shm.copy cimport copy_bytes
from ..._transport.shm.typemap cimport is_typed
from ..call.operation cimport PULL, PUSH, SPLIT, STAGED
from ..runtime.clock cimport now
from ..runtime.fences cimport finish_loads
from ..runtime.team cimport FAILED as GAVE_UP, PRESENT
from . cimport gpus
from .channels cimport BULK, CTS, FRAGMENT, HELPS, IN_GPU, MAPPED, PUSHED, RTS, TAKEN, TYPED
from .message cimport SENDING


cdef enum:
    SLICE = 1 << 20  # the most that is copied under one hold of the queue's lock
    SMALLEST_SPLIT = 32 << 10
    BULK_SLICE = 4 << 20

cdef double LAST_BYTES = 2.0  # seconds, for those of a send that has ended to arrive


cdef inline u64 heap_offset(Channels channels, const Message* message) noexcept nogil:
    cdef void* heap = channels.team.heaps[channels.team.rank]
    share_again(message.address, message.nbytes)
    return (<Arenas>heap).offset_of(message.address, message.nbytes)


cdef inline void name_buffer(Channels channels, const Message* message,
                             Envelope* envelope) noexcept nogil:
    cdef u64 offset = heap_offset(channels, message)
    envelope.flags = MAPPED if offset else TYPED if is_typed(message.address) else 0
    envelope.content.rendezvous.place = offset if offset else message.address


cdef bint send_rts(Channels channels, Message* message) noexcept nogil:
    """The channel has room. Returns False if there is no memory for it."""
    cdef Envelope envelope
    envelope.kind, envelope.tag, envelope.nbytes = RTS, message.tag, message.nbytes
    envelope.note, envelope.signature = message.note, message.signature
    envelope.content.rendezvous.id = message.id
    if channels.ends[message.peer].is_off_node:
        if not open_bulk(channels, message, 0, message.nbytes):
            return False
        envelope.flags, envelope.content.rendezvous.place = BULK, message.bulk.tag
        return channels.send(message.peer, &envelope, NULL)
    name_buffer(channels, message, &envelope)
    if message.helps:
        envelope.flags |= HELPS
    if message.gpu_address and not message.address:
        envelope.flags = IN_GPU
    message.route, message.awaits_peer = PULL, True
    return channels.send(message.peer, &envelope, NULL)


cdef bint open_bulk(Channels channels, Message* message, u64 tag, u64 length) noexcept nogil:
    """The network matches the two sides, so neither needs a word from the other."""
    message.wanted = min(length, message.nbytes)
    cdef bint is_awkward = is_typed(message.address) or message.wanted < length
    message.route, message.end = PUSH, length
    message.bulk = channels.team.network.open_bulk(
        message.peer, message.role == SENDING, tag, is_awkward * min(length, <u64>BULK_SLICE))
    return message.bulk != NULL


cdef Work move_bulk(Channels channels, Message* message) noexcept nogil:
    cdef u64 nbytes = min(message.end - message.next, <u64>BULK_SLICE)
    cdef char* own = <char*>message.address + message.next
    cdef char* scratch = message.bulk.scratch
    if message.landing.word == NULL:
        if scratch != NULL and message.role == SENDING:
            copy_bytes(scratch, own, nbytes)
        message.landing = channels.team.network.move_slice(
            message.bulk, <u64>(own if scratch == NULL else scratch), nbytes)
    if not holds(message.landing):
        return NOT_READY
    if message.role != SENDING and load_system(
            &channels.team.presences[message.peer].state) >= GAVE_UP:
        return lose_peer(message)
    if scratch != NULL and message.role != SENDING and message.next < message.wanted:
        copy_bytes(own, scratch, min(nbytes, message.wanted - message.next))
    message.next += nbytes
    message.landing.word = NULL
    return WORKED if has_work(message) else RESTING


cdef bint is_arriving(Channels channels, Message* message) noexcept nogil:
    """Whether a receive may yet end, though its sender has done its part and left."""
    if message.bulk == NULL or message.role == SENDING or message.awaits_peer or not load_system(
            &channels.team.presences[message.peer].orderly):
        return False
    message.overdue_at = message.overdue_at or now() + LAST_BYTES
    return now() < message.overdue_at


cdef bint accept(Channels channels, Message* message, const Envelope* rts) noexcept nogil:
    """Returns False if there is no memory for it."""
    message.wanted = min(message.length, message.nbytes)
    message.id = rts.content.rendezvous.id
    if message.gpu_address and message.wanted:
        if rts.flags & IN_GPU and gpus.accept(channels, message):
            return True
        if not gpus.receive_on_host(message):
            return False
    if rts.flags & BULK:
        return open_bulk(channels, message, rts.content.rendezvous.place, message.length)
    cdef const Abilities* can = &channels.team.transport.abilities
    cdef bint send_mapped = rts.flags & MAPPED, recv_mapped = heap_offset(channels, message) != 0
    cdef bint are_runs = not (rts.flags & TYPED or is_typed(message.address))
    cdef bint can_pull = can.pull and (send_mapped or (can.any_memory and are_runs))
    cdef bint can_push = recv_mapped or (can.any_memory and are_runs)
    message.place, message.mapped = rts.content.rendezvous.place, send_mapped
    if rts.flags & IN_GPU:
        can_pull = can_push = False
    if message.wanted == 0:
        message.route = PULL
    elif can_pull and can_push and rts.flags & HELPS and message.wanted >= SMALLEST_SPLIT:
        message.route, message.end = SPLIT, message.wanted // 2 // CACHE_LINE * CACHE_LINE
    elif can_pull and (send_mapped or not recv_mapped):
        message.route, message.end = PULL, message.wanted
    else:
        message.route = PUSH if can_push else STAGED
    message.owes_cts = message.awaits_peer = message.route != PULL
    message.owes_word = message.route == PULL or message.route == SPLIT
    return True


cdef void hear(Message* message, const Envelope* envelope, const char* payload) noexcept nogil:
    """Take note of what the other side says about a message."""
    if envelope.kind == CTS and envelope.flags & IN_GPU:
        gpus.hear_cts(message, envelope)
    elif envelope.kind == CTS:
        message.place, message.mapped = envelope.content.rendezvous.place, envelope.flags & MAPPED
        message.next = envelope.content.rendezvous.start
        message.end = message.wanted = envelope.nbytes
        message.route = SPLIT if message.next else PUSH if message.place else STAGED
        message.owes_word = message.route != STAGED
        message.awaits_peer = message.route == SPLIT
    elif envelope.kind == FRAGMENT:
        copy_bytes(<char*>message.address + message.delivered, payload, envelope.nbytes)
        message.delivered += envelope.nbytes
        message.awaits_peer = message.delivered < message.wanted
    else:
        message.awaits_peer = False


cdef Work work(Channels channels, Message* message, u64 most) noexcept nogil:
    """Take this side's next step."""
    cdef Envelope envelope
    envelope.flags = envelope.note = envelope.tag = envelope.nbytes = 0
    envelope.content.rendezvous.id = message.id
    if message.owes_cts and message.between_gpus:
        if not gpus.is_ready(channels, message):
            return NOT_READY
        if not gpus.send_cts(channels, message):
            return NO_ROOM
    elif message.owes_cts:
        envelope.kind, envelope.nbytes = CTS, message.wanted
        envelope.content.rendezvous.start, envelope.content.rendezvous.place = message.end, 0
        if message.route != STAGED:
            name_buffer(channels, message, &envelope)
        if not channels.send(message.peer, &envelope, NULL):
            return NO_ROOM
        message.owes_cts = False
    elif message.next < message.end:
        if message.wanted >= most and (message.bulk == NULL or message.bulk.scratch != NULL):
            return LONG_COPY
        if message.gpu_address and message.role == SENDING and message.address == 0:
            if most != kWhole:
                return LONG_COPY
            if message.between_gpus:
                return WORKED if gpus.push(channels, message) else FAILED
            if not gpus.send_from_host(channels, message):
                return FAILED
        if message.bulk != NULL:
            return move_bulk(channels, message)
        if message.route != STAGED:
            return copy_slice(channels, message)
        envelope.kind = FRAGMENT
        envelope.nbytes = min(message.end - message.next,
                              channels.ends[message.peer].largest_payload)
        if not channels.send(message.peer, &envelope, <char*>message.address + message.next):
            return NO_ROOM
        message.next += envelope.nbytes
    elif message.owes_word:
        envelope.kind = PUSHED if message.role == SENDING else TAKEN
        if not channels.send(message.peer, &envelope, NULL):
            return NO_ROOM
        message.owes_word = False
    elif message.owes_unload and not message.awaits_peer:
        if not gpus.is_ready(channels, message):
            return NOT_READY
        if most != kWhole:
            return LONG_COPY
        if not gpus.unload(channels, message):
            return FAILED
    return WORKED if has_work(message) else RESTING


cdef Work copy_slice(Channels channels, Message* message) noexcept nogil:
    cdef const u64* state = &channels.team.presences[message.peer].state
    cdef u64 nbytes = min(message.end - message.next, <u64>SLICE), theirs = message.place
    if message.mapped:
        theirs = channels.team.reach(message.peer, message.place)
        if theirs == 0:
            return UNMAPPABLE
    # A peer that goes before the end takes its buffer back, and may be changing it.
    if load_system(state) == PRESENT and channels.copy(
            kPut if message.role == SENDING else kGet, message.peer,
            message.address + message.next, theirs + message.next, message.mapped, nbytes,
            message.wanted):
        finish_loads()  # of its buffer, or those could be later than the state that we see
        if load_system(state) == PRESENT:
            message.next += nbytes
            return WORKED
    return lose_peer(message)


cdef Work lose_peer(Message* message) noexcept nogil:
    """It now waits for ever, and so is found to have lost its peer."""
    message.landing.word = NULL
    message.end, message.owes_word, message.awaits_peer = message.next, False, True
    message.id = 0
    return RESTING
