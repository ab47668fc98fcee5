// UCX's atomic operations, carried out by this CPU.
#pragma once

#include "sdmacoll/platform.h"
#include "ucx_calls.h"

namespace sdmacoll {

template <class Word>
Word update_word_of(Word* word, int operation, Word operand, Word compare) {
  using namespace ucx;
  if (operation == UCP_ATOMIC_OP_ADD) return __atomic_fetch_add(word, operand, __ATOMIC_SEQ_CST);
  if (operation == UCP_ATOMIC_OP_AND) return __atomic_fetch_and(word, operand, __ATOMIC_SEQ_CST);
  if (operation == UCP_ATOMIC_OP_OR) return __atomic_fetch_or(word, operand, __ATOMIC_SEQ_CST);
  if (operation == UCP_ATOMIC_OP_XOR) return __atomic_fetch_xor(word, operand, __ATOMIC_SEQ_CST);
  if (operation == UCP_ATOMIC_OP_SWAP) return __atomic_exchange_n(word, operand, __ATOMIC_SEQ_CST);
  return __sync_val_compare_and_swap(word, compare, operand);
}

// Returns the old value. Each acquires and releases, so a lock can be built from them.
inline u64 update_word(void* word, u64 width, int operation, u64 operand, u64 compare) {
  return width == 4 ? update_word_of<u32>(static_cast<u32*>(word), operation, operand, compare)
                    : update_word_of<u64>(static_cast<u64*>(word), operation, operand, compare);
}

}  // namespace sdmacoll
