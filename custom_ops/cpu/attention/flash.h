// Computes flash attention in float32, for a group of queries that share their keys.
//
// Keys come in blocks of up to kKvBlock. Each block gives scores, which update an online softmax, and then
// its weighted values are added to the outputs. So no more than one block's scores are ever held.
//
// Queries lie along the vector lanes, and kPanel of them side by side are a strip. Queries are
// [strips, key_dim, kPanel], a strip's scores [kKvBlock, kPanel], and outputs [strips, value_dim, kPanel]. So
// keys and values are read as they are stored, any head size works, the softmax needs no reduction across
// lanes, and no query affects another.
//
// A caller runs `begin`, `set_query` for each query, `attend` for each block, and `finish` for each query.
// Scores are scaled by log2(e), so that the softmax can use exp2.
#pragma once

#include <limits>

#include "../step.h"
#include "../tile.h"
#include "workspace.h"

namespace fdvl {

FDVL_INLINE void prefetch_row(const float* row, int width) {
  for (int i = 0; i < width; i += kCacheLine / sizeof(float)) __builtin_prefetch(row + i, 0, 2);
}

// Returns the pitch for rows of `words` 32-bit words. It is an odd number of cache lines, so that the rows
// use every set of the cache.
FDVL_INLINE int pitch_for(int words) {
  constexpr int kLineWords = kCacheLine / sizeof(int32_t);
  return (divide_up(words, kLineWords) | 1) * kLineWords;
}

// Prefetches the rows that will be needed next, one at a time, since the processor cannot foresee long
// strides.
struct Prefetcher {
  const float* row = nullptr;
  int64_t stride = 0;   // floats to the next row
  int64_t partner = 0;  // floats to a second row that goes with each, such as a key's value
  int width = 0;
  int rows = 0;  // how many are left

  void fetch() {
    if (rows <= 0) return;
    prefetch_row(row, width);
    prefetch_row(row + partner, width);
    row += stride;
    --rows;
  }
};

constexpr float kMaskedScore = -std::numeric_limits<float>::infinity();

// Returns the largest of `peak` and `count` rows of a strip's scores.
FDVL_INLINE Vec max_score(const float* scores, int64_t count, Vec peak) {
#pragma GCC unroll 4
  for (int64_t key = 0; key < count; ++key) peak = maximum(peak, load(scores + key * kPanel));
  return peak;
}

// Holds the online softmax of a group of queries, for the float32 and the int16 kernel alike.
// A query's horizon is the position of the first key that it does not see.
class QueryStrips {
 public:
  // Starts a new group of this many queries.
  void begin(int queries);

  // Says that the keys are a square of `window` a side, row by row, and that a score gains one bias for its
  // key's row and one for its column. `biases` is [strips, 2 * window, kPanel], scaled for exp2.
  void set_biases(const float* biases, int window) {
    biases_ = biases;
    window_ = window;
  }

  // Writes a query's result, and returns log2 of its softmax denominator, by which results merge.
  float finish(int index, float* out) const;

 protected:
  // `capacity` is the largest number of queries in a group, and a multiple of kPanel.
  QueryStrips(Workspace& workspace, int key_dim, int value_dim, int capacity);

  void set_horizon(int index, int horizon);
  // Both change a strip's scores for the `count` keys from `position` on.
  void mask(int strip, int count, int position);
  void add_biases(int strip, int count, int position);

  // Bounds the horizons of a strip's queries.
  struct Reach {
    int nearest;
    int farthest;
  };

  int key_dim_;
  int value_dim_;
  int strips_ = 0;
  float* outputs_;     // [strips, value_dim, kPanel], not yet divided by the totals
  float* peaks_;       // [strips, kPanel] the exponent that outputs and totals are relative to
  float* totals_;      // [strips, kPanel]
  int32_t* horizons_;  // [strips, kPanel]
  Reach* reaches_;     // [strips]
  float* scores_;      // [kKvBlock, kPanel]
  const float* biases_ = nullptr;
  int window_ = 0;
};

class FlashAttention : public QueryStrips {
 public:
  FlashAttention(Workspace& workspace, int key_dim, int value_dim, int capacity);

  // Sets a query, which sees the keys at positions below `horizon`. Queries must be set in order.
  void set_query(int index, const float* query, float scale, int horizon);

  // Takes in up to kKvBlock keys that start at `position`. Without `values`, each key's first
  // entries are its value. Every query must see at least one key of the first block.
  template <class T>
  void attend(const T* keys, const T* values, int64_t stride, int count, int position,
              Prefetcher prefetcher = {}) {
    for (int i = 0; i < count; ++i) {
      convert(keys + i * stride, keys_ + i * key_pitch_, key_dim_);
      if (values) convert(values + i * stride, values_ + i * key_pitch_, value_dim_);
    }
    attend_copied(values ? values_ : keys_, count, position, prefetcher);
  }

 private:
  void attend_copied(const float* values, int count, int position, Prefetcher prefetcher);

  int key_pitch_;
  float* queries_;  // [strips, key_dim, kPanel], scaled for exp2
  float* keys_;     // [kKvBlock, key_pitch]
  float* values_;   // [kKvBlock, key_pitch]
};

}  // namespace fdvl
