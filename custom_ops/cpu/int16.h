// Holds what the int16 GEMM and int16 attention share: the rounding to integers, and the register tile.
//
// Two 16-bit integers, called a pair, fit in the lane of one float32. A value is rounded to an integer times
// a unit, which is its quantization scale. The unit's inverse is called its factor.
//
// The caller scales both sides of a dot product so that two bounds hold:
// - The product of their Euclidean lengths is below 2^31. The sum then fits 32 bits, however long it is.
// - The sum of their largest entries is below 2^15, as Winograd's inner product needs.
//
// Winograd's inner product trades a multiplication for two additions, which pays on cores with more adders
// than multipliers:
//
//   x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1
//
// The last two terms depend on one side each, so they are summed once for a row and once for a column. They
// are called cross terms here. Integers make the result exactly that of the plain product.
#pragma once

#include "tile.h"

namespace fdvl {

// Says whether tiles use Winograd's inner product. FDVL_PORTABLE_WIDE turns it on too, so that any machine
// can test it.
#if defined(FDVL_WINOGRAD) || defined(FDVL_PORTABLE_WIDE)
constexpr bool kWinograd = true;
#else
constexpr bool kWinograd = false;
#endif

// Rounds x * factor to the nearest integer, which is left in the low half of each lane.
FDVL_INLINE Bits round_scaled(Vec x, Vec factor) { return Bits(fma(x, factor, splat(kRounder))); }

// Joins the low halves of two vectors into pairs.
FDVL_INLINE Ints pack_pairs(Bits low, Bits high) { return Ints((low & 0xffff) | (high << 16)); }

typedef int32_t LooseInts __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

FDVL_INLINE Ints load(const int32_t* from) { return *reinterpret_cast<const LooseInts*>(from); }
FDVL_INLINE void store(int32_t* to, Ints x) { *reinterpret_cast<LooseInts*>(to) = x; }

// Limits the vectors on one side of a dot product, after they are scaled to integers.
struct Bounds {
  float length;   // Euclidean
  float largest;  // of its entries
};

// Returns whether the two bounds above hold, with room for rounding.
constexpr bool are_compatible(Bounds left, Bounds right) {
  constexpr double kRoundingRoom = 16;
  return (left.length + kRoundingRoom) * (right.length + kRoundingRoom) < 0x1p31 &&
         left.largest + right.largest + kRoundingRoom < 0x1p15;
}

// Returns the smallest units that keep vectors within their bounds, given the sums of their squares and their
// largest magnitudes. NaN and infinity carry over to the products.
FDVL_INLINE Vec choose_units(Vec squares, Vec largest, Bounds bounds) {
  constexpr float kMinSquares = 1e-36f;  // It keeps the unit of an all-zero vector above 0.
  return maximum(square_root(squares + kMinSquares) * (1 / bounds.length), largest * (1 / bounds.largest));
}

// Finds the unit and the factor of each of up to kLanes rows. `row(i)` points to the `count` values of row i.
template <class Row>
FDVL_INLINE void find_units(Row row, int rows, int count, Bounds bounds, float* units, float* factors) {
  Vec squares[kLanes] = {};
  Vec largest = {};
  for (int r = 0; r < rows; ++r) {
    const auto* from = row(r);
    // Two sums of squares take turns.
    Vec even = {};
    Vec odd = {};
    Vec peak = {};
    for_vectors(count, [&](int i, int n) FDVL_INLINE_LAMBDA {
      const Vec x = load(from + i, n);
      even = std::exchange(odd, fma(x, x, even));
      peak = maximum(peak, magnitude(x));
    });
    squares[r] = even + odd;
    peak = fold_lanes(peak, [](Vec a, Vec b) { return maximum(a, b); });
    largest = lane_numbers() == r ? peak : largest;
  }
  const Vec found = choose_units(sum_each(squares), largest, bounds);
  store(units, found, rows);
  store(factors, 1 / found, rows);
}

// Rounds a row of `count` values, and pads it with zeros up to `padded`. The pair that holds the value at
// `i`, a multiple of kLanes, goes to place(i).
template <class T, class Place>
FDVL_INLINE void round_row(const T* row, float factor, int count, int padded, Place place) {
  const auto round = [&](int i, int n) FDVL_INLINE_LAMBDA {
    const Halves halves = __builtin_convertvector(round_scaled(load(row + i, n), splat(factor)), Halves);
    std::memcpy(place(i), &halves, sizeof halves);
  };
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) round(i, kLanes);
  for (; i < padded; i += kLanes) round(i, count - i);
}

// Returns a row's cross term, which its length must keep below 2^30. Its pairs lie in `vectors` whole
// vectors, each at vector(i).
template <class Place>
FDVL_INLINE int32_t row_cross_term(int vectors, Place vector) {
  Ints twice = {};  // Each product is counted from both of its sides.
  for (int i = 0; i < vectors; ++i) {
    const Ints pairs = load(vector(i));
    const Ints neighbours = Ints(swap_lanes<1>(Vec(pairs), std::make_integer_sequence<int, kLanes>{}));
    twice = add_pair_products(pairs, neighbours, twice);
  }
  const auto add = [](Vec a, Vec b) { return Vec(Bits(a) + Bits(b)); };
  return Ints(fold_lanes(Vec(twice), add))[0] / 2;
}

// Writes the cross terms of kPanel columns, which are [pairs, kPanel]. `pairs` is even.
FDVL_INLINE void column_cross_terms(const int32_t* columns, int pairs, int32_t* terms) {
  // Two sets of sums take turns, to hide the latency.
  Ints sums[kPanelVecs] = {};
  Ints others[kPanelVecs] = {};
  for (int k = 0; k < pairs; k += 2) {
    FDVL_EACH(v, kPanelVecs) {
      const Ints sum =
          add_pair_products(load(columns + v * kLanes), load(columns + kPanel + v * kLanes), sums[v]);
      sums[v] = std::exchange(others[v], sum);
    }
    columns += 2 * kPanel;
  }
  FDVL_EACH(v, kPanelVecs) store(terms + v * kLanes, Ints(Bits(sums[v]) + Bits(others[v])));
}

// Holds the sums of `Rows` rows times a panel of kPanel columns in registers, as Tile does, but multiplies
// pairs of integers. A sum may wrap around on the way, and is still right after its last step.
template <int Rows, bool Winograd = kWinograd>
class Int16Tile {
 public:
  // The cross terms are read only with `Winograd`.
  FDVL_INLINE Int16Tile(const int32_t* row_terms, const int32_t* column_terms) {
    FDVL_EACH(r, Rows) {
      FDVL_EACH(v, kPanelVecs) {
        sums_[r][v] = Ints{};
        if (is_winograd(r)) {
          sums_[r][v] = Ints(-Bits(load(column_terms + v * kLanes)) - uint32_t(row_terms[r]));
        }
      }
    }
  }

  FDVL_INLINE Vec sum(int row, int vec) const { return to_floats(sums_[row][vec]); }

  template <class Body>
  FDVL_INLINE void each(Body body) const {
    FDVL_EACH(r, Rows) FDVL_EACH(v, kPanelVecs) body(r, v, sum(r, v));
  }

  // Takes two steps of depth. left(r, step) gives one pair, and `right` holds kPanel pairs for each step.
  template <class Left>
  FDVL_INLINE void add_two_steps(Left left, const int32_t* right) {
    if constexpr (Winograd) {
      add_together(left, right);
    } else {
      FDVL_EACH(step, 2) add_plainly(left, step, right + step * kPanel);
    }
  }

 private:
  // Every third row multiplies plainly, so that the adders and the multipliers are equally busy.
  static constexpr bool is_winograd(int row) { return Winograd && row % 3 != 2; }

  template <class Left>
  FDVL_INLINE void add_plainly(Left left, int step, const int32_t* right) {
    Ints rights[kPanelVecs];
    FDVL_EACH(v, kPanelVecs) rights[v] = load(right + v * kLanes);
    FDVL_EACH(r, Rows) {
      const Ints row = left(r, step) + Ints{};
      FDVL_EACH(v, kPanelVecs) sums_[r][v] = add_pair_products(row, rights[v], sums_[r][v]);
    }
  }

  // Takes both steps at once, by Winograd's inner product. Adding `Ints{}` broadcasts a pair to all lanes.
  template <class Left>
  FDVL_INLINE void add_together(Left left, const int32_t* right) {
    Ints w0[kPanelVecs];
    Ints w1[kPanelVecs];
    FDVL_EACH(v, kPanelVecs) {
      w0[v] = load(right + v * kLanes);
      w1[v] = load(right + kPanel + v * kLanes);
    }
    FDVL_EACH(r, Rows) {
      const Ints x0 = left(r, 0) + Ints{};
      const Ints x1 = left(r, 1) + Ints{};
      Ints(&sums)[kPanelVecs] = sums_[r];
      if (is_winograd(r)) {
        FDVL_EACH(v, kPanelVecs) {
          sums[v] = add_pair_products(add_halves(x0, w1[v]), add_halves(x1, w0[v]), sums[v]);
        }
      } else {
        FDVL_EACH(v, kPanelVecs) sums[v] = add_pair_products(x0, w0[v], sums[v]);
        FDVL_EACH(v, kPanelVecs) sums[v] = add_pair_products(x1, w1[v], sums[v]);
      }
    }
  }

  Ints sums_[Rows][kPanelVecs];
};

}  // namespace fdvl
