// Products in 16-bit integers, two of which fit where one float32 does.
//
// Each side of a dot product is scaled so that its Euclidean length is kLength. The sum then cannot leave
// 32 bits, however long it is, and its error is about 1.3e-5 of the two lengths' product.
#pragma once

#include "tile.h"

namespace fdvl {

constexpr float kLength = 32000;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// Of vectors with these sums of squares: value = unit * integer. NaN and infinity carry over to the products.
FDVL_INLINE Vec units_of(Vec squares) { return square_root(squares + 1e-36f) * (1 / kLength); }

FDVL_INLINE Bits nearest(Vec x, Vec factor) { return Bits(fma(x, factor, splat(kRounder))); }

FDVL_INLINE Ints paired(Bits low, Bits high) { return Ints((low & 0xffff) | high << 16); }

typedef int32_t LooseInts __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

FDVL_INLINE Ints load(const int32_t* from) { return *reinterpret_cast<const LooseInts*>(from); }
FDVL_INLINE void store(int32_t* to, Ints x) { *reinterpret_cast<LooseInts*>(to) = x; }

// Finds the unit and its inverse for each of up to kLanes rows; `row(i)` has `count` values.
template <class Row>
FDVL_INLINE void find_units(Row row, int rows, int count, float* units, float* factors) {
  Vec squares[kLanes] = {};
  for (int r = 0; r < rows; ++r) {
    const auto* from = row(r);
    Vec even = {}, odd = {};
    for_vectors(count, [&](int i, int n) FDVL_INLINE_LAMBDA {
      const Vec x = load(from + i, n);
      even = std::exchange(odd, fma(x, x, even));
    });
    squares[r] = even + odd;
  }
  const Vec found = units_of(sum_each(squares));
  store(units, found, rows);
  store(factors, 1 / found, rows);
}

// The pair that holds the value at `i`, a multiple of kLanes, goes to place(i). Zeros follow up to `padded`.
template <class T, class Place>
FDVL_INLINE void round_row(const T* row, float factor, int count, int padded, Place place) {
  const auto round = [&](int i, int n) FDVL_INLINE_LAMBDA {
    const Halves halves = __builtin_convertvector(nearest(load(row + i, n), splat(factor)), Halves);
    std::memcpy(place(i), &halves, sizeof halves);
  };
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) round(i, kLanes);
  for (; i < padded; i += kLanes) round(i, count - i);
}

// As Tile, with a pair of integers in each lane.
template <int Rows>
struct NarrowTile {
  Ints sums[Rows][kPanelVecs];

  template <class Body>
  FDVL_INLINE void each(Body body) const {
    FDVL_EACH(r, Rows) FDVL_EACH(v, kPanelVecs) body(r, v, to_floats(sums[r][v]));
  }

  // left(r) gives one pair, and `right` holds kPanel of them.
  template <class Left>
  FDVL_INLINE void add_outer_product(Left left, const int32_t* right) {
    Ints rights[kPanelVecs];
    FDVL_EACH(v, kPanelVecs) rights[v] = load(right + v * kLanes);
    FDVL_EACH(r, Rows) {
      const Ints row = left(r) + Ints{};
      FDVL_EACH(v, kPanelVecs) sums[r][v] = add_pair_products(row, rights[v], sums[r][v]);
    }
  }
};

}  // namespace fdvl
