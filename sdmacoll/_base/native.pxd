# The C++ headers, as Cython sees them. Their comments are the reference.

from libcpp cimport bool


cdef extern from "sdmacoll/plan.h" namespace "sdmacoll" nogil:
    ctypedef unsigned char u8
    ctypedef unsigned int u32
    ctypedef unsigned long long u64

    u64 load_system(const u64* word) noexcept
    void store_system(u64* word, u64 value) noexcept
    bool compare_swap_agent(u64* word, u64 expected, u64 desired) noexcept
    void back_off() noexcept

    cdef struct Queue:
        pass

    cdef struct Condition:
        const u64* word
        u64 value

    bool holds(const Condition& condition) noexcept

    cdef enum:
        kPut, kGet, kSignal, kWait, kQuiet, kPost, kAwait, kReduce, kStore, kArrive, kDepart
        kSend, kRecv, kStage, kWindow
        kNoSignal, kData, kCredit, kSignals
        kOwnEngine

    const u64 kWhole

    cdef struct Step:
        u8 kind
        u8 source
        u8 target
        int peer
        int signal
        u32 first
        u32 pieces
        u64 source_offset
        u64 target_offset
        u64 bytes

    cdef struct Reduction:  # of reduction.h
        u8 op
        u8 type

    cdef enum:
        kBySize, kCached, kStreamed

    cdef struct Plan:
        Step* steps
        u32 count
        u32 rounds
        u32 depth
        u64 chunk
        u64 footprint
        Reduction reduction
        u8 stores

    cdef struct Link:
        u64 base[4]
        u32 unmapped
        const u64* inbox
        u64* outbox
        u64 awaited[2]
        const Queue* queue

    cdef struct Cursor:
        u32 round
        u32 index
        u64 partial
        Condition need
        int needed_from

    cdef struct Transfer:
        u64 source
        u64 target
        u64 bytes

    bool runs_in(const Step& step, u32 round) noexcept
    u64 piece_of(const Plan& plan, const Step& step, u32 round, const Link& link, u8 region,
                 u64 offset) noexcept
    u64 piece_bytes(const Plan& plan, const Step& step, u32 round) noexcept
    Transfer transfer_of(
        const Plan& plan, const Step& step, u32 round, const Link* links, int rank) noexcept
    bool try_wait(const Step& step, Link& link, Cursor& cursor) noexcept


cdef extern from "bell.h" namespace "sdmacoll" nogil:
    cdef struct Bell:
        u32 sleepers

    void ring_bell(Bell* bell) noexcept
    void arm_bell(Bell* bell) noexcept
    bool is_armed(const Bell* bell) noexcept
    void sleep_on(Bell* bell, double seconds) noexcept
    bool sleep_on_any(Bell** bells, int count, double seconds) noexcept
    void claim_line(const void* address) noexcept
    void pause_cpu() noexcept

    cdef enum:
        kMostBells


cdef extern from "lock.h" namespace "sdmacoll" nogil:
    cdef struct Lock:
        u32 held

    bool is_held(const Lock* lock) noexcept
    bool try_lock(Lock* lock) noexcept
    void lock_briefly(Lock* lock) noexcept
    void unlock(Lock* lock) noexcept
