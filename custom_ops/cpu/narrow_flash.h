// Flash's counterpart with both products in 16-bit integers.
//
// Every query, key and value has a unit of its own, so that a result depends only on the keys that it sees.
// A value's unit is a power of two, which joins its key's score as an exponent.
#pragma once

#include <cmath>

#include "flash.h"
#include "narrow.h"

namespace fdvl {

class NarrowFlash : public QueryStrips {
 public:
  NarrowFlash(Workspace& workspace, int key_dim, int value_dim, int capacity);

  void set_query(int index, const float* query, float scale, int horizon);

  template <class T>
  void attend(const T* keys, const T* values, int64_t stride, int count, int position,
              Upcoming upcoming = {}) {
    values = values ? values : keys;
    for (int first = 0; first < count; first += kLanes) {
      const auto key = [&](int i) { return keys + (first + i) * stride; };
      const int run = std::min(kLanes, count - first);
      float factors[kLanes];
      find_units(key, run, key_dim_, key_units_ + first, factors);
      for (int i = 0; i < run; ++i) round_to(keys_ + (first + i) * key_pitch_, key(i), factors[i]);
    }
    for (int i = 0; i < count; i += 2) {
      const T *even = values + i * stride, *odd = i + 1 < count ? even + stride : even;
      const Vec even_factor = choose_unit(even, i), odd_factor = choose_unit(odd, i + 1);
      for_vectors(value_dim_, [&](int d, int n) FDVL_INLINE_LAMBDA {
        store(values_ + i / 2 * value_pitch_ + d,
              paired(nearest(load(even + d, n), even_factor), nearest(load(odd + d, n), odd_factor)));
      });
    }
    attend_rounded(count, position, upcoming);
  }

 private:
  // A block's sum of kBlock weights times values must stay below 2^31.
  static constexpr int kValueBits = 12;
  static constexpr float kWeightBits = 12.99f;
  static_assert(kBlock == 64);

  template <class T>
  FDVL_INLINE void round_to(int32_t* to, const T* row, float factor) const {
    round_row(row, factor, key_dim_, key_dim_, [=](int d) FDVL_INLINE_LAMBDA { return to + d / 2; });
  }

  // Returns the factor that takes the value below 2^kValueBits.
  template <class T>
  FDVL_INLINE Vec choose_unit(const T* value, int index) {
    Ints largest = Ints(splat(0x1p-24f));  // magnitudes are ordered like their bits, with NaN on top
    const auto larger = [](Ints a, Ints b) FDVL_INLINE_LAMBDA { return a > b ? a : b; };
    for_vectors(value_dim_, [&](int d, int n) FDVL_INLINE_LAMBDA {
      largest = larger(largest, Ints(load(value + d, n)) & 0x7fffffff);
    });
    const Ints stored =
        Ints(fold_lanes(Vec(largest), [&](Vec a, Vec b) { return Vec(larger(Ints(a), Ints(b))); })) >> 23;
    const Vec factor = Vec((253 + kValueBits - stored) << 23);
    value_exponents_[index] = stored[0] == 255 ? NAN : float(stored[0] - 126 - kValueBits);
    value_factors_[index] = factor[0];
    return factor;
  }

  void attend_rounded(int count, int position, Upcoming upcoming);
  void weigh(int strip, int count, const float* block_peaks, float* rescale, float* block_scale);

  int key_pairs_, key_pitch_, value_pitch_;
  int32_t* queries_;        // [strips, key_pairs, kPanel]
  float* query_units_;      // [strips, kPanel], scaled for exp2
  int32_t* keys_;           // [kBlock, key_pitch]
  int32_t* values_;         // [kBlock / 2, value_pitch]: two keys' in each pair
  int32_t* weights_;        // [kBlock / 2, kPanel], likewise
  float* key_units_;        // [kBlock]
  float* value_exponents_;  // [kBlock]: of the units
  float* value_factors_;    // [kBlock]: the units' inverses
};

// Enough for either kind.
inline size_t flash_bytes(int key_dim, int value_dim, int capacity) {
  return std::max(workspace_bytes<Flash>(key_dim, value_dim, capacity),
                  workspace_bytes<NarrowFlash>(key_dim, value_dim, capacity));
}

}  // namespace fdvl
