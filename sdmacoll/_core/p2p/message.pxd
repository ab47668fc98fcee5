from ..._base.native cimport Condition, u64
from ..._transport.net.native cimport Bulk
from ..call.operation cimport Route
from ..runtime.progress_queue cimport Job


cdef enum:
    ANY = -1     # source or tag
    NOBODY = -2  # MPI.PROC_NULL
    PIECE = -3   # the tag of a piece of an object collective, which no program can receive


cdef enum Role:
    SENDING
    RECEIVING
    PROBING


# What a receive does with a message that does not fit it.
cdef enum Strictness:
    LENIENT  # it takes what it can, as a program's does
    ROOMY    # it halts the collective that it is part of, unless the message is just shorter
    EXACT


# One side of a message. Once matched, the receiver copies the bytes before a split, and the sender
# those after it. Either share may be empty.
cdef struct Message:
    Job job
    Role role
    int peer         # a receive's may be ANY until it is matched, and so may its tag
    int tag
    u64 address      # of this side's buffer
    u64 nbytes
    u64 length       # of the message, once matched
    bint helps       # a send whose thread waits for nothing else
    bint needs_network
    bint committed   # it has been matched or announced, and cannot be taken back
    Route route
    unsigned short note  # goes from the sender to the receiver
    u64 signature    # of this side's buffer
    u64 sent_signature  # once matched
    bint is_refused  # for that, so nothing is written
    Strictness strictness

    u64 id
    u64 place        # the other side's buffer, or 0 if the bytes go as fragments
    bint mapped
    u64 next         # this side has still to copy from here to `end`
    u64 end
    u64 wanted       # the bytes that fit
    u64 delivered    # the end of the fragments so far
    bint owes_cts
    bint owes_word   # TAKEN or PUSHED
    bint awaits_peer

    # A long message with a rank on another machine, of which both sides move all `end` bytes.
    Bulk* bulk
    Condition landing  # holds once the slice from `next` has moved; its word is NULL between slices
    double overdue_at  # once its sender has left in good order, or 0

    # Of a buffer in GPU memory, where `address` is 0 or that of `temporary`.
    u64 gpu_address
    u64 ready        # an event for the work before the call, or 0 once that has ended
    void* temporary  # a host copy, for a short message or a peer on the host
    bint between_gpus
    u64 staging      # where a receive's rounds land, unless peers can map its buffer
    u64 staging_bytes
    u64 round_start
    u64 round_end
    bint owes_unload  # from the temporary or the staging, once the peer has filled it
