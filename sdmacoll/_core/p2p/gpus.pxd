from .channels cimport Channels, Envelope
from .message cimport Message


cdef bint is_ready(Channels channels, Message* message) noexcept nogil
cdef bint send_from_host(Channels channels, Message* message) noexcept nogil
cdef bint receive_on_host(Message* message) noexcept nogil
cdef bint accept(Channels channels, Message* message) noexcept nogil
cdef bint send_cts(Channels channels, Message* message) noexcept nogil
cdef void hear_cts(Message* message, const Envelope* envelope) noexcept nogil
cdef bint push(Channels channels, Message* message) noexcept nogil
cdef bint unload(Channels channels, Message* message) noexcept nogil
