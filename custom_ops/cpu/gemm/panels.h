// Reads panels of float32, bfloat16 and float16 weights.
//
// A panel is kPanel columns of a matrix, stored as [in, kPanel]. An index along `in` is called a depth. A
// bfloat16 panel is [in / 2, kPanel, 2], so that each 32-bit lane holds two depths of one column.
#pragma once

#include "../tile.h"

namespace fdvl {

template <class T>
constexpr int kDepthsPerLane = std::is_same_v<T, BFloat16> ? 2 : 1;

// Widens one bfloat16 of each lane to float32: the odd one by a mask, or the even one by a shift.
FDVL_INLINE Vec widen_pairs(Bits pairs, bool odd) { return Vec(odd ? pairs & 0xffff0000 : pairs << 16); }

// Loads vector `vec` at depth `Odd` past `pair`, which points to an even depth of a panel.
template <int Odd, class T>
FDVL_INLINE Vec load_weights(const T* pair, int vec) {
  if constexpr (kDepthsPerLane<T> == 2) {
    return widen_pairs(read_as<Bits>(pair + 2 * vec * kLanes), Odd);
  } else {
    return load(pair + Odd * kPanel + vec * kLanes);
  }
}

// Calls body(even depth, Constant<0 or 1>) for every depth.
template <class Body>
FDVL_INLINE void for_depths(int depth, Body body) {
  int64_t k = 0;
  for (; k + 2 <= depth; k += 2) {
    body(k, Constant<0>{});
    body(k, Constant<1>{});
  }
  if (k < depth) body(k, Constant<0>{});
}

}  // namespace fdvl
