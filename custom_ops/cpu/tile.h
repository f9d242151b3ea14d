// The register tile at the heart of GEMM and attention.
#pragma once

#include <algorithm>
#include <type_traits>

#include "simd.h"

namespace fdvl {

// A tile is kTileRows rows of one panel, and fills three quarters of the registers.
constexpr int kPanel = std::max(16, 2 * kLanes);
constexpr int kPanelVecs = kPanel / kLanes;
constexpr int kTileRows = kRegisters * 3 / 4 / kPanelVecs;

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls `body` with `count`, which is in [1, Most], as a Constant.
template <int Most, class Body>
FDVL_INLINE void with_constant(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

// Calls body(first, Constant<size>) to cover `count` items in runs of at most `Most`.
template <int Most, class Body>
FDVL_INLINE void for_runs(int count, Body body) {
  for (int first = 0; first < count; first += Most) {
    with_constant<Most>(count - first, [&](auto size) FDVL_INLINE_LAMBDA { body(first, size); });
  }
}

template <int Rows, int Vecs>
struct Tile {
  Vec sums[Rows][Vecs];

  // Calls body(row, vec, sum) for every register.
  template <class Body>
  FDVL_INLINE void each(Body body) {
    FDVL_UNROLL for (int r = 0; r < Rows; ++r) {
      FDVL_UNROLL for (int v = 0; v < Vecs; ++v) body(r, v, sums[r][v]);
    }
  }

  // sums[r][v] += left(r) * right(v), with left giving a float and right a Vec. Every sum takes its
  // terms one by one and in order, so a result does not depend on the shape of its tile.
  template <class Left, class Right>
  FDVL_INLINE void add_outer_product(Left left, Right right) {
    if constexpr (Rows < Vecs) {  // the shorter side stays in registers
      Vec lefts[Rows];
      FDVL_UNROLL for (int r = 0; r < Rows; ++r) lefts[r] = splat(left(r));
      FDVL_UNROLL for (int v = 0; v < Vecs; ++v) {
        const Vec column = right(v);
        FDVL_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = accumulate(lefts[r], column, sums[r][v]);
      }
    } else {
      Vec rights[Vecs];
      FDVL_UNROLL for (int v = 0; v < Vecs; ++v) rights[v] = right(v);
      FDVL_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec row = splat(left(r));
        FDVL_UNROLL for (int v = 0; v < Vecs; ++v) sums[r][v] = accumulate(row, rights[v], sums[r][v]);
      }
    }
  }
};

}  // namespace fdvl
