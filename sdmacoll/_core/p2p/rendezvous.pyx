"""Moves a message that was offered rather than sent whole. The receiver chooses the route."""

from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from ..._base.lines cimport CACHE_LINE
from ..._base.native cimport holds, kGet, kPut, kWhole, load_system
from ..._memory.arenas cimport Arenas
from ..._memory.pool cimport share_again
from ..._transport.contract cimport Abilities
from ..._transport.shm.copy cimport copy_bytes
from ..._transport.shm.typemap cimport is_typed
from ..fences cimport finish_loads
from ..planner cimport PULL, PUSH, SPLIT, STAGED
from ..team cimport PRESENT
from . cimport gpus
from .channels cimport FRAGMENT, GRANT, HELPS, IN_GPU, MAPPED, OFFER, PUSHED, TAKEN, TYPED
from .message cimport SENDING


cdef enum:
    SLICE = 1 << 20  # the most that is copied under one hold of the lane's lock
    SMALLEST_SPLIT = 32 << 10
    LONGEST_KEY = 4 << 10  # it fits the smallest ring


cdef inline u64 heap_offset(Channels channels, const Message* message) noexcept nogil:
    cdef void* heap = channels.team.heaps[channels.team.rank]
    share_again(message.address, message.nbytes)
    return (<Arenas>heap).offset_of(message.address, message.nbytes)


cdef inline void name_buffer(Channels channels, const Message* message,
                             Envelope* envelope) noexcept nogil:
    cdef u64 offset = heap_offset(channels, message)
    envelope.flags = MAPPED if offset else TYPED if is_typed(message.address) else 0
    envelope.content.terms.place = offset if offset else message.address


cdef bint offer(Channels channels, Message* message) noexcept nogil:
    """Returns False if the channel has no room."""
    cdef Envelope envelope
    envelope.kind, envelope.tag, envelope.nbytes = OFFER, message.tag, message.nbytes
    envelope.note, envelope.signature = message.note, message.signature
    envelope.content.terms.id = message.id
    name_buffer(channels, message, &envelope)
    if message.helps:
        envelope.flags |= HELPS
    if message.gpu_address and not message.address:
        envelope.flags = IN_GPU
    message.route, message.awaits_peer = PULL, True
    return channels.send(message.peer, &envelope, NULL)


cdef bint lend(Channels channels, Message* message) noexcept nogil:
    if not channels.team.network.lend(message.address, message.wanted, &message.loan):
        return False
    if message.loan.key_bytes > LONGEST_KEY:
        channels.team.network.take_back(&message.loan)
    return message.loan.memory != NULL


cdef bint accept(Channels channels, Message* message, const Envelope* offer) noexcept nogil:
    """Returns False if there is no memory for it."""
    message.wanted = min(message.length, message.nbytes)
    message.id = offer.content.terms.id
    cdef bint is_far = channels.ends[message.peer].is_far
    if message.gpu_address and message.wanted:
        if offer.flags & IN_GPU and not is_far and gpus.accept(channels, message):
            return True
        if not gpus.receive_on_host(message):
            return False
    cdef const Abilities* can = &channels.team.transport.abilities
    cdef bint send_mapped = offer.flags & MAPPED, recv_mapped = heap_offset(channels, message) != 0
    cdef bint are_runs = not (offer.flags & TYPED or is_typed(message.address))
    cdef bint can_pull = can.pull and (send_mapped or (can.any_memory and are_runs))
    cdef bint can_push = recv_mapped or (can.any_memory and are_runs)
    message.place, message.mapped = offer.content.terms.place, send_mapped
    if offer.flags & IN_GPU:
        can_pull = can_push = False
    if message.wanted == 0:
        message.route = PULL
    elif is_far:  # over TCP, UCX's gets are several times slower than its puts
        message.route = PUSH if are_runs and lend(channels, message) else STAGED
    elif can_pull and can_push and offer.flags & HELPS and message.wanted >= SMALLEST_SPLIT:
        message.route, message.end = SPLIT, message.wanted // 2 // CACHE_LINE * CACHE_LINE
    elif can_pull and (send_mapped or not recv_mapped):
        message.route, message.end = PULL, message.wanted
    else:
        message.route = PUSH if can_push else STAGED
    message.owes_grant = message.awaits_peer = message.route != PULL
    message.owes_word = message.route == PULL or message.route == SPLIT
    return True


cdef void hear(Message* message, const Envelope* envelope, const char* payload) noexcept nogil:
    """Take note of what the other side says about a message."""
    if envelope.kind == GRANT and envelope.flags & IN_GPU:
        gpus.hear_grant(message, envelope)
    elif envelope.kind == GRANT:
        message.place, message.mapped = envelope.content.terms.place, envelope.flags & MAPPED
        message.next = envelope.content.terms.start
        message.end = message.wanted = envelope.nbytes
        message.route = SPLIT if message.next else PUSH if message.place else STAGED
        message.owes_word = message.route != STAGED
        message.awaits_peer = message.route == SPLIT
        if envelope.note:
            message.key = malloc(envelope.note)
            if message.key != NULL:
                memcpy(message.key, payload, envelope.note)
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
    envelope.content.terms.id = message.id
    if message.owes_grant and message.between_gpus:
        if not gpus.is_ready(channels, message):
            return NOT_READY
        if not gpus.grant(channels, message):
            return NO_ROOM
    elif message.owes_grant:
        envelope.kind, envelope.nbytes = GRANT, message.wanted
        envelope.content.terms.start, envelope.content.terms.place = message.end, 0
        if message.loan.memory != NULL:
            envelope.content.terms.place = message.address
            envelope.note = message.loan.key_bytes
        elif message.route != STAGED:
            name_buffer(channels, message, &envelope)
        if not channels.send(message.peer, &envelope, <char*>message.loan.key):
            return NO_ROOM
        message.owes_grant = False
    elif message.next < message.end:
        if message.wanted >= most:
            return LONG_COPY
        if message.gpu_address and message.role == SENDING and message.address == 0:
            if most != kWhole:
                return LONG_COPY
            if message.between_gpus:
                return WORKED if gpus.push(channels, message) else FAILED
            if not gpus.send_from_host(channels, message):
                return FAILED
        if message.route != STAGED and channels.ends[message.peer].is_far:
            return put_far(channels, message)
        if message.route != STAGED:
            return copy_slice(channels, message)
        envelope.kind = FRAGMENT
        envelope.nbytes = min(message.end - message.next,
                              channels.ends[message.peer].largest_payload)
        if not channels.send(message.peer, &envelope, <char*>message.address + message.next):
            return NO_ROOM
        message.next += envelope.nbytes
    elif message.owes_word:
        if message.landing.word != NULL and not holds(message.landing):
            return NOT_READY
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


cdef Work put_far(Channels channels, Message* message) noexcept nogil:
    if message.key == NULL:
        return FAILED
    message.landing = channels.team.network.push(
        message.peer, message.address, message.place, message.end, message.key)
    free(message.key)
    message.key, message.next = NULL, message.end
    return WORKED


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
    # It now waits for ever, and so is found to have lost its peer.
    message.end, message.owes_word, message.awaits_peer = message.next, False, True
    message.id = 0
    return RESTING
