// Flash attention for a group of queries that share their keys.
//
// Queries lie along the vector lanes. So keys and values are read as they are stored, any head size
// works, the running softmax needs no reduction across lanes, and no query affects another.
#pragma once

#include <limits>

#include "../step.h"
#include "../tile.h"
#include "workspace.h"

namespace fdvl {

FDVL_INLINE void prefetch_row(const float* row, int width) {
  for (int i = 0; i < width; i += kCacheLine / sizeof(float)) __builtin_prefetch(row + i, 0, 2);
}

// Rows that will be needed next, to be prefetched one at a time: the processor cannot foresee long strides.
struct Upcoming {
  const float* row = nullptr;
  int64_t stride = 0, partner = 0;  // to the next row, and to a second one that goes with each
  int width = 0, rows = 0;

  void fetch() {
    if (rows <= 0) return;
    prefetch_row(row, width);
    prefetch_row(row + partner, width);
    row += stride, --rows;
  }
};

constexpr float kUnseen = -std::numeric_limits<float>::infinity();

// The largest of `peak` and `count` rows of a strip's scores.
FDVL_INLINE Vec largest(const float* scores, int64_t count, Vec peak) {
  _Pragma("GCC unroll 4") for (int64_t key = 0; key < count; ++key) peak =
      at_least(peak, load(scores + key * kPanel));
  return peak;
}

// The running softmax of a group of queries. A strip is kPanel of them side by side.
class QueryStrips {
 public:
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
  // `capacity` is the most queries in a group, a multiple of kPanel.
  QueryStrips(Workspace& workspace, int key_dim, int value_dim, int capacity);

  void set_horizon(int index, int horizon);
  void mask(int strip, int count, int position);
  void add_biases(int strip, int count, int position);

  struct Reach {
    int nearest, farthest;  // horizons
  };

  int key_dim_, value_dim_, strips_ = 0;
  float* outputs_;     // [strips, value_dim, kPanel], not yet divided by the totals
  float* peaks_;       // [strips, kPanel] the exponent that outputs and totals are relative to
  float* totals_;      // [strips, kPanel]
  int32_t* horizons_;  // [strips, kPanel]
  Reach* reaches_;     // [strips]
  float* scores_;      // [kBlock, kPanel]
  const float* biases_ = nullptr;
  int window_ = 0;
};

class Flash : public QueryStrips {
 public:
  Flash(Workspace& workspace, int key_dim, int value_dim, int capacity);

  // In the order of their indices. The query sees the keys at positions below `horizon`.
  void set_query(int index, const float* query, float scale, int horizon);

  // Takes in up to kBlock keys that start at `position`. Without `values`, each key's first
  // entries are its value. Every query must see at least one key of the first block.
  template <class T>
  void attend(const T* keys, const T* values, int64_t stride, int count, int position,
              Upcoming upcoming = {}) {
    for (int i = 0; i < count; ++i) {
      convert(keys + i * stride, keys_ + i * key_pitch_, key_dim_);
      if (values) convert(values + i * stride, values_ + i * key_pitch_, value_dim_);
    }
    attend_copied(values ? values_ : keys_, count, position, upcoming);
  }

 private:
  void attend_copied(const float* values, int count, int position, Upcoming upcoming);

  int key_pitch_;
  float* queries_;  // [strips, key_dim, kPanel], scaled for exp2
  float* keys_;     // [kBlock, key_pitch]
  float* values_;   // [kBlock, key_pitch]
};

}  // namespace fdvl
