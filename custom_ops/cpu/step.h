// Finding a step's tokens in the paged cache.
#pragma once

#include <algorithm>

#include "fdvl_ops.h"

namespace fdvl {

constexpr int kBlock = FDVL_BLOCK_SIZE;

// The row of a [blocks, kv_heads, kBlock, width] cache that holds a position of a slot.
inline int64_t cache_row(const FdvlStep& step, int slot, int position, int kv_heads, int head) {
  const int64_t block = step.block_tables[int64_t{slot} * step.max_blocks + position / kBlock];
  return (block * kv_heads + head) * kBlock + position % kBlock;
}

struct TokenPlace {
  int slot;  // negative for padding
  int position;
};

inline TokenPlace place_of(const FdvlStep& step, int token) {
  const int32_t* starts = step.cu_seqlens_q;
  const int slot = int(std::upper_bound(starts, starts + step.slots, token) - starts) - 1;
  if (slot < 0 || token - starts[slot] >= step.seq_lens_this_time[slot]) return {-1, 0};
  return {slot, step.seq_lens_decoder[slot] + token - starts[slot]};
}

}  // namespace fdvl
