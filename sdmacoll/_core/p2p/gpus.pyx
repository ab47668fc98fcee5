"""The steps of a message whose buffer is in GPU memory.

The host matches messages, so it also issues their copies, and no kernel waits for a peer. Between
GPUs, the receiver grants its buffer or, round by round, its staging. A short message, or one whose
other end is on the host, passes through a host copy. Steps that can fail return False.
"""

from libc.stdlib cimport malloc

from ..._base.native cimport u64
from ..._gpu.runtime cimport kNotReady
from ..call.operation cimport PUSH, STAGED
from .channels cimport CTS, IN_GPU, MAPPED


cdef enum:
    SLICE = 64 << 20  # the most that is copied under one hold of the queue's lock


cdef inline bint succeeded(Channels channels, int code) noexcept nogil:
    if code:
        channels.gpu_error = code
    return code == 0


cdef bint is_ready(Channels channels, Message* message) noexcept nogil:
    cdef int code = channels.device.query(message.ready) if message.ready else 0
    if code == kNotReady or not succeeded(channels, code):
        return False
    message.ready = 0
    return True


cdef inline bint make_temporary(Message* message, u64 nbytes) noexcept nogil:
    message.temporary = malloc(nbytes)
    message.address = <u64>message.temporary
    return message.address != 0


cdef bint send_from_host(Channels channels, Message* message) noexcept nogil:
    return make_temporary(message, message.nbytes) and succeeded(
        channels, channels.device.copy_now(message.address, message.gpu_address, message.nbytes))


cdef bint receive_on_host(Message* message) noexcept nogil:
    message.owes_unload = True
    return make_temporary(message, message.wanted)


cdef inline u64 landing_place(Channels channels, const Message* message) noexcept nogil:
    if message.staging:
        return channels.device.place_of(message.staging, message.staging_bytes)
    return channels.device.place_of(message.gpu_address, message.wanted)


cdef bint accept(Channels channels, Message* message) noexcept nogil:
    """Returns False if the sender could reach no memory of this receive."""
    if not landing_place(channels, message):
        return False
    message.route = STAGED if message.staging else PUSH
    message.between_gpus = message.owes_cts = message.awaits_peer = True
    return True


cdef bint send_cts(Channels channels, Message* message) noexcept nogil:
    """Returns False if the channel has no room."""
    cdef Envelope envelope
    cdef u64 end = message.wanted
    if message.staging:
        end = min(end, message.delivered + message.staging_bytes)
    envelope.kind, envelope.tag, envelope.note, envelope.nbytes = CTS, 0, 0, end
    envelope.flags = IN_GPU | (0 if message.staging else MAPPED)
    envelope.content.rendezvous.id, envelope.content.rendezvous.total = message.id, message.wanted
    envelope.content.rendezvous.place = landing_place(channels, message)
    envelope.content.rendezvous.start = message.delivered
    if not channels.send(message.peer, &envelope, NULL):
        return False
    message.round_end, message.owes_cts, message.owes_unload = end, False, message.staging != 0
    return True


cdef void hear_cts(Message* message, const Envelope* envelope) noexcept nogil:
    message.route = PUSH if envelope.flags & MAPPED else STAGED
    message.place = envelope.content.rendezvous.place
    message.wanted = envelope.content.rendezvous.total
    message.next = message.round_start = envelope.content.rendezvous.start
    message.end = envelope.nbytes
    message.between_gpus = message.owes_word = True
    message.awaits_peer = message.end < message.wanted


cdef bint push(Channels channels, Message* message) noexcept nogil:
    cdef u64 target = 0, nbytes = min(message.end - message.next, <u64>SLICE)
    cdef int code = channels.device.reach(
        channels.team.heaps[message.peer], message.place, &target)
    if code == 0:
        code = channels.device.copy_now(target + message.next - message.round_start,
                                        message.gpu_address + message.next, nbytes)
    message.next += nbytes
    return succeeded(channels, code)


cdef bint unload(Channels channels, Message* message) noexcept nogil:
    cdef u64 start = 0, end = message.wanted, source = message.address
    if message.between_gpus:
        start, end, source = message.delivered, message.round_end, message.staging
    message.owes_unload, message.delivered = False, end
    message.owes_cts = message.awaits_peer = end < message.wanted
    return succeeded(
        channels, channels.device.copy_now(message.gpu_address + start, source, end - start))
