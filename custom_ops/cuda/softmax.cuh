// Implements the online softmax of flash attention, for one warp.
//
// Keys arrive in tiles. Each row keeps its largest score so far, the sum of its weights, and the weighted
// sum of its values. When the largest score grows, both sums are rescaled. All of this stays in registers.
#pragma once

#include <type_traits>

#include "tiles.cuh"

namespace fdvl::cuda {

// A running maximum starts here. It is finite, so that a row that has seen no key stays free of NaN.
constexpr float kInitialMax = -1e30f;

// Masks the keys from visible_keys(row) on. `first_key` is the key of the scores' first column.
template <int Strips, int Keys, class VisibleKeys>
FDVL_DEVICE void mask(Sums<Strips, Keys>& scores, int first_key, VisibleKeys visible_keys) {
  scores.for_pairs([&](int, int row, int column, float& left, float& right) {
    const int seen = visible_keys(row) - first_key;
    if (column >= seen) left = -INFINITY;
    if (column + 1 >= seen) right = -INFINITY;
  });
}

// A lane has two rows of each strip. The arrays over rows are indexed by row / 8.
template <int Strips, int Columns>
struct OnlineSoftmax {
  static constexpr int kLaneRows = 2 * Strips;

  Sums<Strips, Columns> out = {};  // `finish` divides these by the totals.
  float maxima[kLaneRows];         // These are scaled for exp2.
  float totals[kLaneRows] = {};    // Until `finish`, these cover only this lane's keys.

  FDVL_DEVICE OnlineSoftmax() { FDVL_UNROLL for (int i = 0; i < kLaneRows; ++i) maxima[i] = kInitialMax; }

  // Takes in unscaled scores, which it overwrites, and their keys' values. `scale` includes log2(e).
  template <class T, int Keys, int Width>
  FDVL_DEVICE void add(Sums<Strips, Keys>& scores, float scale, SharedTile<T, Width> values) {
    float lane_maxima[kLaneRows];
    FDVL_UNROLL for (int i = 0; i < kLaneRows; ++i) lane_maxima[i] = -INFINITY;
    scores.for_pairs([&](int i, int, int, float left, float right) {
      lane_maxima[i] = fmaxf(lane_maxima[i], fmaxf(left, right));
    });

    // The earlier keys' sums are rescaled to the new maximum.
    float rescales[kLaneRows];
    FDVL_UNROLL for (int i = 0; i < kLaneRows; ++i) {
      const float maximum = fmaxf(maxima[i], warp_max<kLanesPerRow>(lane_maxima[i]) * scale);
      rescales[i] = fast_exp2(maxima[i] - maximum);
      maxima[i] = maximum;
      totals[i] *= rescales[i];
    }
    out.for_pairs([&](int i, int, int, float& left, float& right) {
      left *= rescales[i];
      right *= rescales[i];
    });

    // The scores become weights.
    scores.for_pairs([&](int i, int, int, float& left, float& right) {
      left = fast_exp2(left * scale - maxima[i]);
      right = fast_exp2(right * scale - maxima[i]);
      totals[i] += left + right;
    });

    // Two tiles of sums side by side have the layout of a left operand.
    FDVL_UNROLL for (int key = 0; key < Keys; key += kMmaDepth) {
      uint32_t weights[Strips][4];
      FDVL_UNROLL for (int strip = 0; strip < Strips; ++strip) {
        FDVL_UNROLL for (int i = 0; i < 4; ++i) {
          const float (&tile)[4] = scores.values[strip][key / kMmaColumns + i / 2];
          weights[strip][i] = pack(T{}, tile[i % 2 * 2], tile[i % 2 * 2 + 1]);
        }
      }
      out.template add_product<T>(weights,
                                  [&](uint32_t (&to)[4], int column) { values.load_right(to, key, column); });
    }
  }

  // Divides `out` by the totals. A row that saw no key gets zeros.
  FDVL_DEVICE void finish() {
    float reciprocals[kLaneRows];
    FDVL_UNROLL for (int i = 0; i < kLaneRows; ++i) {
      totals[i] = warp_sum<kLanesPerRow>(totals[i]);
      reciprocals[i] = totals[i] == 0 ? 0 : 1 / totals[i];
    }
    out.for_pairs([&](int i, int, int, float& left, float& right) {
      left *= reciprocals[i];
      right *= reciprocals[i];
    });
  }

  // Returns a row's log-sum-exp in base 2, by which results over different keys merge. Call `finish` first.
  FDVL_DEVICE float log_sum_exp(int i) const { return maxima[i] + log2f(totals[i]); }
};

// Loads one strip of queries as left operands, straight from global memory. row(r) is null past the end.
template <int Steps, class Row>
FDVL_DEVICE void load_queries(uint32_t (&to)[Steps][1][4], int columns, Row row) {
  FDVL_UNROLL for (int half = 0; half < 2; ++half) {
    const auto* query = row(fragment_row() + 8 * half);
    FDVL_UNROLL for (int i = 0; i < 2 * Steps; ++i) {
      const int column = 8 * i + fragment_column();
      const bool valid = query && column < columns;
      to[i / 2][0][half + i % 2 * 2] = valid ? *reinterpret_cast<const uint32_t*>(query + column) : 0;
    }
  }
}

// Calls `body` with the smallest padded head size, as an integral_constant, that holds `head_dim`.
template <class Body>
FdvlStatus with_head_size(int head_dim, Body body) {
  if (head_dim <= 0 || head_dim % kChunk || head_dim > FDVL_CUDA_MAX_HEAD_DIM) return FDVL_UNSUPPORTED;
  if (head_dim <= 64) return body(std::integral_constant<int, 64>{});
  if (head_dim <= 80) return body(std::integral_constant<int, 80>{});
  return body(std::integral_constant<int, FDVL_CUDA_MAX_HEAD_DIM>{});
}

}  // namespace fdvl::cuda
