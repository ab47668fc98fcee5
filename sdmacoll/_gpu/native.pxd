# The kernels' arguments, as Cython sees them. The headers' comments are the reference.

from libcpp cimport bool

from .._base.native cimport Cursor, Link, Queue, Reduction, Step, u32, u64


cdef extern from "sdmacoll/watch.h" namespace "sdmacoll" nogil:
    const u64 kDisagreement, kOtherCounts, kNoSuchPeer, kNoSuchSignal, kOutOfRange
    const u32 kStallPeerBits, kStallSignalBits

    cdef struct Status:
        u64 abort
        u64 failure
        u64 peer
        u64 detail[4]
        u64 stall
        u64 stall_milliseconds
        u64 call[4]
        u64 call_number

    bool is_stopped(const Status* status) noexcept


cdef extern from "sdmacoll/exchange.h" namespace "sdmacoll" nogil:
    cdef enum:
        kCallWords, kMostSteps

    cdef enum Reach:
        kAllSteps, kBlockedStep, kFailedStep

    cdef struct Handshake:
        u64 round

    cdef struct Neighbour:
        const Handshake* incoming
        Handshake* outgoing
        u64 round
        u64 off_node

    cdef struct Exchange:
        Link* links
        Neighbour* neighbours
        Status* status
        u64 call[4]
        u64 call_number
        u64 own_target
        int rank
        u32 count
        Step steps[64]

    Reach advance_exchange "sdmacoll::advance"(const Exchange& exchange, Cursor& cursor) noexcept


cdef extern from "sdmacoll/window_call.h" namespace "sdmacoll" nogil:
    const u64 kWindowPut, kWindowWait, kWindowQuiet, kWindowPutAndQuiet, kWindowOffNodeGet

    cdef struct WindowPeer:
        u64 data
        u64 bytes
        const u64* inbox
        u64* outbox
        const Queue* queue

    cdef struct Handle "sdmacoll::Window":
        const WindowPeer* peers "peers_"
        Status* status "status_"
        u64 milliseconds "milliseconds_"
        int size "size_"
        int signals "signals_"

    cdef struct WindowCall:
        Handle window
        u64 verb
        u64 source
        u64 amount
        u64 offset
        int peer
        int signal

    void perform(const WindowCall& call) noexcept


cdef extern from "sdmacoll/strided.h" namespace "sdmacoll" nogil:
    const u32 kMostAxes, kStridedBlock

    cdef struct Strided:
        u64 packed
        u64 scattered
        u64 units
        u64 lengths[16]
        u64 strides[16]
        u32 axes
        u32 unit
        u32 packs
        u32 blocks


cdef extern from "sdmacoll/local_reduce.h" namespace "sdmacoll" nogil:
    const u32 kReduceBlock

    cdef struct GpuReduce:
        u64 sources
        u64 stride
        u64 own
        u64 target
        u64 elements
        u32 own_index
        u32 source_count
        u32 ranks
        u32 blocks
        Reduction reduction
        bool from_partials
        bool to_partials
