// Defines the register tile, which is the micro-kernel of GEMM and attention.
//
// A tile holds [Rows, Vecs * kLanes] sums in registers, and adds one outer product for each step of depth.
// Its shape is a template argument, so helpers here turn counts at run time into constants.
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

// Calls `body` with `count`, which is at least 1, as a Constant. A larger count than `Max` becomes `Max`.
template <int Max, class Body>
FDVL_INLINE void with_constant(int count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_constant<Max - 1>(count, body);
  }
  body(Constant<Max>{});
}

// Calls body(first, Constant<size>) to cover `count` items in runs of at most `Max`.
template <int Max, class Body>
FDVL_INLINE void for_runs(int count, Body body) {
  for (int first = 0; first < count; first += Max) {
    with_constant<Max>(count - first, [&](auto size) FDVL_INLINE_LAMBDA { body(first, size); });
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

  // Adds left(r) * right(v) to sums[r][v], where `left` gives a float and `right` a Vec. Every sum takes its
  // terms one by one and in order, so a result does not depend on the shape of its tile.
  template <class Left, class Right>
  FDVL_INLINE void add_outer_product(Left left, Right right) {
    if constexpr (Rows < Vecs) {  // The shorter side stays in registers.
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
