cimport cython
from libcpp.vector cimport vector

from ..._base.native cimport u64
from ..runtime.chain cimport Node
from ..runtime.progress_queue cimport ProgressQueue
from .channels cimport Channels, Envelope
from .message cimport Message


# A message that came before its receive. The payload of a whole one follows.
cdef struct Arrival:
    Node node
    int source
    Envelope envelope


# The unfinished messages with one peer.
cdef struct Traffic:
    Node unsent   # sends that wait for room in the channel, in order
    Node working  # this side has something to do
    Node resting  # the other side has


@cython.final
cdef class Messenger(ProgressQueue):
    cdef Channels channels
    cdef vector[Traffic] traffic
    cdef Node receives   # not matched yet, in order
    cdef Node probes
    cdef Node unready    # they wait for the GPU work before them, or for a slice to move
    cdef Node arrivals   # in order
    cdef int unfinished
    cdef u64 on_network  # those of them that may need it
    cdef bint is_closing
    cdef int first_peer  # whom to serve first, in turns
    cdef u64 last_id
    cdef const Message* refused
    cdef int unmappable  # the peer, after such a fault, or -1

    cdef bint submit(self, Message* message) noexcept nogil
    cdef void tell_if_all_sent(self) noexcept nogil
    cdef void end(self, Message* message) noexcept nogil
    cdef inline bint announce(self, Message* message) noexcept nogil
    cdef bint send_to_self(self, Message* message) noexcept nogil
    cdef inline bint read(self, int peer) noexcept nogil
    cdef bint arrive(self, int source, const Envelope* envelope,
                     const char* payload) noexcept nogil
    cdef void match(self, Message* message, int source, const Envelope* envelope,
                    const char* payload) noexcept nogil
    cdef void pass_on(self, int peer, const Envelope* envelope, const char* payload) noexcept nogil
    cdef bint serve(self, int peer, u64 most) noexcept nogil
    cdef bint prepare_gpu_send(self, Message* message) noexcept nogil
    cdef void check_unready(self) noexcept nogil
    cdef void file(self, Message* message) noexcept nogil
    cdef object halt_error(self, str doing)
