# The network's headers, as Cython sees them. Their comments are the reference.

from libcpp cimport bool
from libcpp.string cimport string
from libcpp.vector cimport vector

from ..._base.native cimport Bell, Condition, u64
from ..._ucx.abi cimport Calls


cdef extern from "net_region.h" namespace "sdmacoll" nogil:
    const u64 kInWindow, kNoCounter

    cdef cppclass Peer:
        Peer() except +
        u64 own_name
        string addresses[2]
        size_t communicator
        int rank

    cdef cppclass Net:
        pass

    cdef struct Bulk:
        u64 tag
        char* scratch

    cdef struct Span:
        u64 address
        u64 bytes

    cdef struct Iov:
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

    cdef struct LockHooks:
        void* (*release_gil)() noexcept nogil
        void (*retake_gil)(void* state) noexcept nogil
        bint (*yield_mpi)() noexcept nogil

    cdef cppclass NetWorker:
        NetWorker(Net* net, LockHooks hooks) except +
        int start(bool with_thread) except +
        void stop_thread() noexcept
        void stop() noexcept
        void note_exit() noexcept
        Peer* meet(u64 name, const Peer& peer) except +
        Condition move_slice(Bulk* bulk, u64 address, u64 nbytes) noexcept
        void close_bulk(Bulk* bulk) noexcept
        bool progress_inline() noexcept
        void stop_polling() noexcept
        u64 connections() noexcept
        void call_on_release(void (*callback)() noexcept nogil) noexcept

    cdef cppclass NetRegion:
        NetRegion(NetWorker* worker, u64 id, int rank, vector[Peer*] peers, Layout layout) except +
        void learn_window(int rank, u64 address, string key) except +
        void put_signal(int rank, const Iov* pieces, int count, u64 counter) noexcept
        void transfer(int rank, bool is_put, u64 local, u64 place, u64 nbytes) noexcept
        Condition quiet(int rank) noexcept
        Condition atomic(
            int rank, int operation, u64 place, u64 width, u64 operand, u64 reply) noexcept
        u64 atomic_reply(int rank) noexcept
        Bulk* open_bulk(int rank, bool is_send, u64 tag, size_t scratch_bytes) noexcept
        Standing inquire(int rank, double longest_silence) noexcept
        bool has_answered(int rank) noexcept
        int failure(int rank) noexcept
        void withdraw_bulks() noexcept
        void leave() noexcept
        bool is_released() noexcept


cdef extern from "net_ucx.h" namespace "sdmacoll" nogil:
    cdef cppclass UcxNet(Net):
        UcxNet(Calls* ucp, void* context, void* watched, void* rma, u64 first_tag) except +


cdef extern from "net_mpi.h" namespace "sdmacoll" nogil:
    cdef cppclass MpiNet(Net):
        MpiNet(const u64* calls, u64* callers) except +
        size_t add_communicator(size_t handle) except +
        void finish() noexcept


cdef extern from "atomics.h" namespace "sdmacoll" nogil:
    u64 update_word(void* word, u64 width, int operation, u64 operand, u64 compare) noexcept
