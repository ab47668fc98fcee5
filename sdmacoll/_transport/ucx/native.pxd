# wire.h and zone.h, as Cython sees them. Their comments are the reference.

from libcpp cimport bool
from libcpp.string cimport string
from libcpp.vector cimport vector

from ..._base.native cimport Bell, Condition, u64
from ..._ucx.abi cimport Calls, Status


cdef extern from "zone.h" namespace "sdmacoll" nogil:
    const u64 kInWindow, kNoCounter

    cdef struct Peer:
        pass

    cdef struct Span:
        u64 address
        u64 bytes

    cdef struct Cargo:
        u64 source
        u64 place
        u64 bytes

    cdef enum Standing:
        kAnswering, kExited, kBroken, kSilent

    cdef struct Layout:
        Span mailboxes
        u64 box_bytes
        u64 mirror_offset
        Span status
        Span window
        Bell* bell

    cdef struct Loan:
        void* memory
        void* key
        size_t key_bytes

    cdef cppclass Wire:
        Wire(Calls* ucp, void* context, void* watched, void* atomics, u64 name) except +
        Status start() except +
        void stop() noexcept
        void note_exit() noexcept
        Peer* meet(u64 name, string watched_address, string atomics_address) except +
        bool attend() noexcept
        void stop_attending() noexcept
        u64 connections() noexcept
        void call_on_release(void (*callback)() noexcept nogil) noexcept

    cdef cppclass Zone:
        Zone(Wire* wire, u64 id, int rank, vector[Peer*] peers, Layout layout) except +
        void learn_window(int rank, u64 address, string key) except +
        void put_signal(int rank, const Cargo* pieces, int count, u64 counter) noexcept
        void transfer(int rank, bool is_put, u64 local, u64 place, u64 nbytes) noexcept
        Condition quiet(int rank) noexcept
        Condition atomic(
            int rank, int operation, u64 place, u64 width, u64 operand, u64 reply) noexcept
        Condition push(int rank, u64 source, u64 address, u64 nbytes, const void* key) noexcept
        u64 atomic_reply(int rank) noexcept
        bool lend(u64 address, u64 nbytes, Loan* loan) noexcept
        void take_back(Loan* loan) noexcept
        Standing inquire(int rank, double longest_silence) noexcept
        bool has_answered(int rank) noexcept
        Status failure(int rank) noexcept
        void leave() noexcept
        bool is_released() noexcept
