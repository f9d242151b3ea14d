// The running softmax of flash attention, for one warp.
#pragma once

#include <type_traits>

#include "tiles.cuh"

namespace fdvl::cuda {

constexpr float kNoPeak = -1e30f;  // finite, so that a row that has seen no key yet stays free of NaN

// Hides the keys from horizon(row) on; `first_key` is the position of the scores' first column.
template <int Strips, int Keys, class Horizon>
FDVL_DEVICE void mask(Sums<Strips, Keys>& scores, int first_key, Horizon horizon) {
  scores.for_pairs([&](int, int row, int column, float& left, float& right) {
    const int seen = horizon(row) - first_key;
    if (column >= seen) left = -INFINITY;
    if (column + 1 >= seen) right = -INFINITY;
  });
}

// A lane has two rows of each strip; arrays over rows are indexed by row / 8.
template <int Strips, int Columns>
struct RunningSoftmax {
  Sums<Strips, Columns> out = {};  // not yet divided by the totals
  float peaks[2 * Strips];         // scaled for exp2
  float totals[2 * Strips] = {};   // over this lane's keys alone, until `finish`

  FDVL_DEVICE RunningSoftmax() { FDVL_UNROLL for (int i = 0; i < 2 * Strips; ++i) peaks[i] = kNoPeak; }

  // Takes in unscaled scores, which it overwrites, and their keys' values. `scale` includes log2(e).
  template <class T, int Keys, int Width>
  FDVL_DEVICE void add(Sums<Strips, Keys>& scores, float scale, SharedTile<T, Width> values) {
    float fades[2 * Strips];
    FDVL_UNROLL for (int i = 0; i < 2 * Strips; ++i) fades[i] = -INFINITY;
    scores.for_pairs(
        [&](int i, int, int, float left, float right) { fades[i] = fmaxf(fades[i], fmaxf(left, right)); });
    FDVL_UNROLL for (int i = 0; i < 2 * Strips; ++i) {
      const float peak = fmaxf(peaks[i], warp_max<4>(fades[i]) * scale);
      fades[i] = fast_exp2(peaks[i] - peak);
      peaks[i] = peak;
      totals[i] *= fades[i];
    }
    out.for_pairs([&](int i, int, int, float& left, float& right) {
      left *= fades[i];
      right *= fades[i];
    });
    scores.for_pairs([&](int i, int, int, float& left, float& right) {
      left = fast_exp2(left * scale - peaks[i]);
      right = fast_exp2(right * scale - peaks[i]);
      totals[i] += left + right;
    });

    // Two tiles of sums side by side have the layout of a left operand.
    FDVL_UNROLL for (int key = 0; key < Keys; key += 16) {
      uint32_t weights[Strips][4];
      FDVL_UNROLL for (int strip = 0; strip < Strips; ++strip) {
        FDVL_UNROLL for (int i = 0; i < 4; ++i) {
          const float (&tile)[4] = scores.values[strip][key / 8 + i / 2];
          weights[strip][i] = pack(T{}, tile[i % 2 * 2], tile[i % 2 * 2 + 1]);
        }
      }
      out.template add_product<T>(weights,
                                  [&](uint32_t (&to)[4], int column) { values.load_right(to, key, column); });
    }
  }

  // Divides `out` by the totals. A row that saw no key gets zeros.
  FDVL_DEVICE void finish() {
    float shares[2 * Strips];
    FDVL_UNROLL for (int i = 0; i < 2 * Strips; ++i) {
      totals[i] = warp_sum<4>(totals[i]);
      shares[i] = totals[i] == 0 ? 0 : 1 / totals[i];
    }
    out.for_pairs([&](int i, int, int, float& left, float& right) {
      left *= shares[i];
      right *= shares[i];
    });
  }

  // After `finish`: log2 of a row's denominator, by which results over different keys merge.
  FDVL_DEVICE float log_total(int i) const { return peaks[i] + log2f(totals[i]); }
};

// One strip of queries as left operands, straight from global memory. row(r) is null past the end.
template <int Steps, class Row>
FDVL_DEVICE void load_queries(uint32_t (&to)[Steps][1][4], int columns, Row row) {
  FDVL_UNROLL for (int half = 0; half < 2; ++half) {
    const auto* query = row(fragment_row() + 8 * half);
    FDVL_UNROLL for (int i = 0; i < 2 * Steps; ++i) {
      const int column = 8 * i + fragment_column();
      to[i / 2][0][half + i % 2 * 2] =
          query && column < columns ? *reinterpret_cast<const uint32_t*>(query + column) : 0;
    }
  }
}

// Calls `body` with the least padded head size, as an integral_constant, that holds `head_dim`.
template <class Body>
FdvlStatus with_head_size(int head_dim, Body body) {
  if (head_dim <= 0 || head_dim % kChunk || head_dim > FDVL_CUDA_MAX_HEAD_DIM) return FDVL_UNSUPPORTED;
  if (head_dim <= 64) return body(std::integral_constant<int, 64>{});
  if (head_dim <= 80) return body(std::integral_constant<int, 80>{});
  return body(std::integral_constant<int, FDVL_CUDA_MAX_HEAD_DIM>{});
}

}  // namespace fdvl::cuda
