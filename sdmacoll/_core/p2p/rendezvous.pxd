from ..._base.native cimport u64
from .channels cimport Channels, Envelope
from .message cimport Message


cdef enum Work:
    NO_ROOM     # in the channel
    LONG_COPY   # is next
    WORKED      # and there is more
    RESTING     # this side has done all it can
    NOT_READY   # the GPU work before the call has not ended, or a slice has not moved
    UNMAPPABLE
    FAILED      # in the GPU's runtime, or for want of memory


cdef bint send_rts(Channels channels, Message* message) noexcept nogil
cdef bint accept(Channels channels, Message* message, const Envelope* rts) noexcept nogil
cdef void hear(Message* message, const Envelope* envelope, const char* payload) noexcept nogil
cdef Work work(Channels channels, Message* message, u64 most) noexcept nogil
cdef bint is_arriving(Channels channels, Message* message) noexcept nogil


cdef inline bint has_work(const Message* message) noexcept nogil:
    return (message.owes_cts or message.next < message.end or message.owes_word
            or (message.owes_unload and not message.awaits_peer))
