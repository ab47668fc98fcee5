# UCX's atomic operations, carried out by this CPU on a word that is mapped here.

from .._base.native cimport u32, u64
from .._ucx.abi cimport (
    UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR, UCP_ATOMIC_OP_SWAP, UCP_ATOMIC_OP_XOR)


cdef extern from * nogil:
    const int IN_ORDER "__ATOMIC_SEQ_CST"
    u64 fetch_add "__atomic_fetch_add"(...) noexcept
    u64 fetch_and "__atomic_fetch_and"(...) noexcept
    u64 fetch_or "__atomic_fetch_or"(...) noexcept
    u64 fetch_xor "__atomic_fetch_xor"(...) noexcept
    u64 swap "__atomic_exchange_n"(...) noexcept
    u64 compare_swap "__sync_val_compare_and_swap"(...) noexcept


ctypedef fused Word:
    u32
    u64


cdef inline u64 update_word(Word* word, int op, u64 operand, u64 compare) noexcept nogil:
    """Returns the old value. Each acquires and releases, so a lock can be built from them."""
    cdef Word value = <Word>operand
    if op == UCP_ATOMIC_OP_ADD:
        return fetch_add(word, value, IN_ORDER)
    if op == UCP_ATOMIC_OP_AND:
        return fetch_and(word, value, IN_ORDER)
    if op == UCP_ATOMIC_OP_OR:
        return fetch_or(word, value, IN_ORDER)
    if op == UCP_ATOMIC_OP_XOR:
        return fetch_xor(word, value, IN_ORDER)
    if op == UCP_ATOMIC_OP_SWAP:
        return swap(word, value, IN_ORDER)
    return compare_swap(word, <Word>compare, value)
