from ..._base.native cimport Lock, load_system, u32, u64
from ..call.arguments cimport Arguments
from ..call.operation cimport Call, Route
from ..gpu.watch cimport Watch
from ..runtime.chain cimport Node
from ..runtime.progress_queue cimport Job, ProgressQueue
from .call_log cimport CallLog


cdef enum Phase:
    IDLE
    HANDSHAKE
    BODY
    IN_SCHEDULE    # this and the next count their own moves
    ON_THE_GPU


# How far a step of the current call came.
cdef enum Outcome:
    DONE
    WAITING     # for `need`
    LONG_COPY   # is next, and the caller allowed only shorter ones
    # The rest are failures, with `culprit`.
    DISAGREED
    UNMAPPABLE
    TAKEN_BACK  # a peer gave up on the call
    FAULT       # of the transport
    GPU_FAULT


# A call that waits its turn.
cdef struct Queued:
    Job job
    void* arguments
    void* program  # of a call on the GPU, unless that is already on a stream
    Route route


cdef class CollectiveQueue(ProgressQueue):
    cdef CallLog log
    cdef Node queue
    cdef Lock queue_lock  # so that a call can join while the queue is in a long copy

    # The current call.
    cdef void* arguments
    cdef const Call* call
    cdef Phase phase
    cdef u32 offer, common
    cdef Route route
    cdef Outcome failure
    cdef int culprit
    cdef void* program
    cdef Watch watch  # once there are calls on the GPU

    cdef int run(self, Arguments arguments) except -1
    cdef void open(self, Arguments arguments) noexcept nogil
    cdef Outcome step(self, u64 most) noexcept nogil
    cdef Outcome check_grants(self) noexcept nogil
    cdef Outcome complete(self) noexcept nogil
    cdef object mismatch_error(self, int peer)
    cdef bint has_granted_buffers(self) noexcept

    cdef object trouble_with(self, int peer)
    cdef bint is_in(self, Arguments arguments) noexcept
    cdef int abandon(self, error, Arguments arguments) except -1
    cdef void enqueue(self, Queued* queued) noexcept
    cdef Queued* first_queued(self) noexcept nogil
    cdef Outcome begin_program(self, u64 most) noexcept nogil
    cdef Outcome run_program(self, u64 most) noexcept nogil
    cdef object failure_error(self)


cdef str signature_mismatch(list processes, dict fingerprint, Arguments arguments, int peer,
                            u64 theirs)
