// Flash attention for a group of queries that share their keys.
//
// Queries lie along the vector lanes. So keys and values are read as they are stored, any head size
// works, the running softmax needs no reduction across lanes, and no query affects another.
#pragma once

#include "step.h"
#include "tile.h"
#include "workspace.h"

namespace fdvl {

class Flash {
 public:
  // The most queries in a group: enough to amortise copying the keys, few enough for the L2 cache.
  static int capacity(int key_dim, int value_dim) { return key_dim + value_dim <= 256 ? 128 : 32; }

  Flash(Workspace& workspace, int key_dim, int value_dim);

  void begin(int queries);

  // The query sees the keys at positions below `horizon`.
  void set_query(int index, const float* query, float scale, int horizon);

  // Takes in up to kBlock keys that start at `position`. Without `values`, each key's first
  // entries are its value. Every query must see at least one key of the first block.
  template <class T>
  void attend(const T* keys, const T* values, int64_t stride, int count, int position) {
    for (int i = 0; i < count; ++i) {
      convert(keys + i * stride, keys_ + i * key_pitch_, key_dim_);
      if (values) convert(values + i * stride, values_ + i * key_pitch_, value_dim_);
    }
    attend_copied(values ? values_ : keys_, count, position);
  }

  // Writes a query's result, and returns log2 of its softmax denominator, by which results merge.
  float finish(int index, float* out) const;

 private:
  void attend_copied(const float* values, int count, int position);
  void score(int strip, int count);
  void mask(int strip, int count, int position);
  void add_values(int strip, const float* values, int count);

  // A strip is kPanel queries side by side.
  int key_dim_, value_dim_, key_pitch_, strips_ = 0;
  float* queries_;     // [strips, key_dim, kPanel], scaled for exp2
  float* outputs_;     // [strips, value_dim, kPanel], not yet divided by the totals
  float* peaks_;       // [strips, kPanel] the largest score so far
  float* totals_;      // [strips, kPanel]
  int32_t* horizons_;  // [strips, kPanel]
  float* scores_;      // [kBlock, kPanel]
  float* keys_;        // [kBlock, key_pitch]
  float* values_;      // [kBlock, key_pitch]
};

}  // namespace fdvl
