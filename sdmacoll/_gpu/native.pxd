# The kernels' arguments, as Cython sees them. The headers' comments are the reference.

from libcpp cimport bool

from .._base.native cimport Queue, Reduction, u32, u64, u8


cdef extern from "sdmacoll/watch.h" namespace "sdmacoll" nogil:
    const u64 kDisagreement, kOtherCounts, kNoSuchPeer, kNoSuchSignal, kOutOfRange
    const u32 kStallPeerBits, kStallSignalBits, kStallSlots

    cdef struct Status:
        u64 abort
        u64 failure
        u64 peer
        u64 detail[4]
        u64 stalls[8]
        u64 stall_milliseconds
        u64 call[4]
        u64 call_number
        u64 yielded

    bool is_stopped(const Status* status) noexcept


cdef extern from "sdmacoll/launch.h" namespace "sdmacoll" nogil:
    const u32 kSlots, kHandshakes, kByStores, kBySdma, kChannelKinds
    const u32 kBlockThreads, kMostBlocks, kMostOps, kMostOperands
    const u64 kNoLanding, kMaxCopyBytes
    const u8 kPost "sdmacoll::Op::kPost"
    const u8 kTake "sdmacoll::Op::kTake"
    const u8 kClaim "sdmacoll::Op::kClaim"
    const u8 kPublish "sdmacoll::Op::kPublish"
    const u8 kPut "sdmacoll::Op::kPut"
    const u8 kAwait "sdmacoll::Op::kAwait"
    const u8 kCredit "sdmacoll::Op::kCredit"
    const u8 kAwaitLanded "sdmacoll::Op::kAwaitLanded"
    const u8 kCopy "sdmacoll::Op::kCopy"
    const u8 kOperand "sdmacoll::Op::kOperand"
    const u8 kReduce "sdmacoll::Op::kReduce"
    const u8 kJoins "sdmacoll::Op::kJoins"
    const u8 kFromPeer "sdmacoll::Op::kFromPeer"
    const u8 kToPeer "sdmacoll::Op::kToPeer"
    const u8 kFromPartials "sdmacoll::Op::kFromPartials"
    const u8 kToPartials "sdmacoll::Op::kToPartials"

    cdef struct Handshake:
        u64 grant

    cdef struct Channel:
        u64 incoming, outgoing, off_node, slot_bytes
        const u64* arrived
        const u64* freed
        u64* peers_arrived
        u64* peers_freed
        const u64* landed
        const Queue* queue
        u64 sent

    cdef struct Op:
        u8 kind, flags
        u32 channel
        u64 source, target, bytes

    cdef struct GridState:
        u64 cursor

    cdef struct LaunchHeader:
        Channel* channels
        GridState* grid
        Status* status
        u64* mark
        u64 call[4]
        u64 call_number, first
        u32 count, work_end, blocks, ranks
        Reduction reduction
        bool ends_call, yields

    cdef struct Launch:
        LaunchHeader header
        Op ops[124]


cdef extern from "sdmacoll/window_call.h" namespace "sdmacoll" nogil:
    const u64 kWindowPut, kWindowWait, kWindowQuiet, kWindowPutAndQuiet, kWindowOffNodeGet
    const u64 kBounceBytes

    cdef struct WindowPeer:
        u64 data
        u64 bytes
        const u64* inbox
        u64* outbox
        const Queue* queue
        u64 bounce
        u64* bounce_lock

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
        u64 threads
        int peer
        int signal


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
