// Finds a step's tokens in the paged KV cache.
#pragma once

#include <algorithm>

#include "fdvl_ops.h"

namespace fdvl {

constexpr int kKvBlock = FDVL_BLOCK_SIZE;

// Returns the row of a [blocks, kv_heads, kKvBlock, width] cache that holds a position of a slot.
inline int64_t cache_row(const FdvlStep& step, int slot, int position, int kv_heads, int head) {
  const int64_t block = step.block_tables[int64_t{slot} * step.max_blocks + position / kKvBlock];
  return (block * kv_heads + head) * kKvBlock + position % kKvBlock;
}

struct TokenPlace {
  int slot;  // negative for padding
  int position;
};

// Returns the slot that owns a packed token, and the token's position in that slot's sequence.
inline TokenPlace place_of(const FdvlStep& step, int token) {
  constexpr TokenPlace kPadding{-1, 0};
  const int32_t* starts = step.cu_seqlens_q;
  const int slot = int(std::upper_bound(starts, starts + step.slots, token) - starts) - 1;
  if (slot < 0 || token - starts[slot] >= step.seq_lens_this_time[slot]) return kPadding;
  return {slot, step.seq_lens_decoder[slot] + token - starts[slot]};
}

}  // namespace fdvl
