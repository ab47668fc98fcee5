# For the few places where one load that acquires, or one store that releases, is not enough.

from libc.string cimport memcpy

from ..._base.native cimport load_system, store_system, u64


cdef extern from * nogil:
    const int ACQUIRE "__ATOMIC_ACQUIRE"
    const int SEQ_CST "__ATOMIC_SEQ_CST"
    void thread_fence "__atomic_thread_fence"(int order) noexcept


cdef inline void finish_loads() noexcept nogil:
    """Earlier loads come before later ones. It is free on x86, which never reorders them."""
    thread_fence(ACQUIRE)


cdef inline void full_fence() noexcept nogil:
    """Earlier stores too come before all that follows."""
    thread_fence(SEQ_CST)


# The net worker's thread copies a rank's status, and rewrites its mirrors, at any time and word by
# word.

cdef inline void store_words(void* shared, const void* source, size_t nbytes) noexcept nogil:
    cdef u64 word
    cdef size_t index
    for index in range(nbytes // sizeof(u64)):
        memcpy(&word, <const char*>source + index * sizeof(u64), sizeof(u64))
        store_system(<u64*>shared + index, word)


cdef inline void load_words(void* target, const void* shared, size_t nbytes) noexcept nogil:
    cdef u64 word
    cdef size_t index
    for index in range(nbytes // sizeof(u64)):
        word = load_system(<const u64*>shared + index)
        memcpy(<char*>target + index * sizeof(u64), &word, sizeof(u64))
