// Flash's counterpart with both products in 16-bit integers.
//
// Every query, key and value has a unit of its own, so that a result depends only on the keys that it sees.
// A value's unit is a power of two, which joins its key's score as an exponent.
#pragma once

#include <cmath>

#include "../int16.h"
#include "flash.h"

namespace fdvl {

// A block's sum of kBlock weights times values must stay below 2^31.
constexpr int kValueBits = 12;
constexpr float kWeightBits = 12.99f;
static_assert(kBlock == 64);
constexpr Bounds kHeadBounds{32000, 16350};  // for queries and keys
static_assert(are_compatible(kHeadBounds, kHeadBounds));

// The pairs that hold a key, with zeros up to the even number that Int16Tile takes.
inline int pairs_in_key(int key_dim) { return round_up(divide_up(key_dim, 2), 2); }

// Whether one entry of a query, a key or a value is so large that the integers would lose the others.
// Some models have such a channel in every token, so a caller looks at one, and then uses Flash instead.
template <class T>
bool has_outlier(const T* row, int count) {
  constexpr float kLargestOverMedian = 64;  // Here a value's other entries keep about the bits of bfloat16.
  Vec largest = {};
  for_vectors(count, [&](int i, int n)
                         FDVL_INLINE_LAMBDA { largest = at_least(largest, magnitude(load(row + i, n))); });
  const float small = max_lane(largest) / kLargestOverMedian;
  Vec small_ones = {};
  for_vectors(count, [&](int i, int n) FDVL_INLINE_LAMBDA {
    small_ones += (magnitude(load(row + i, n)) < small) & (lane_numbers() < n) ? splat(1) : Vec{};
  });
  return 2 * sum_lanes(small_ones) > float(count);
}

// Up to kBlock keys and values as integers.
struct RoundedBlock {
  RoundedBlock(Workspace& workspace, int key_size, int value_size);

  template <class T>
  void fill(const T* plain_keys, const T* plain_values, int64_t stride, int count,
            Upcoming upcoming = {}) const {
    for (int first = 0; first < count; first += kLanes) {
      const auto key = [&](int i) { return plain_keys + (first + i) * stride; };
      const int run = std::min(kLanes, count - first);
      float factors[kLanes];
      find_units(key, run, key_dim, kHeadBounds, key_units + first, factors);
      for (int i = 0; i < run; ++i) upcoming.fetch(), round_key(first + i, key(i), factors[i]);
    }
    for (int i = 0; i < count; i += 2) {
      const T *even = plain_values + i * stride, *odd = i + 1 < count ? even + stride : even;
      const Vec even_factor = choose_unit(even, i), odd_factor = choose_unit(odd, i + 1);
      int32_t* const to = values + i / 2 * value_pitch;
      for_vectors(value_dim, [&](int d, int n) FDVL_INLINE_LAMBDA {
        store(to + d, paired(nearest(load(even + d, n), even_factor), nearest(load(odd + d, n), odd_factor)));
      });
    }
    if (kWinograd) find_cross_terms(count);
  }

  void find_cross_terms(int count) const;

  template <class T>
  FDVL_INLINE void round_key(int index, const T* key, float factor) const {
    int32_t* const to = keys + index * key_pitch;
    round_row(key, factor, key_dim, round_up(key_dim, 2 * kLanes),
              [=](int d) FDVL_INLINE_LAMBDA { return to + d / 2; });
  }

  // Returns the factor that takes the value below 2^kValueBits.
  template <class T>
  FDVL_INLINE Vec choose_unit(const T* value, int index) const {
    Ints largest = Ints(splat(0x1p-24f));  // magnitudes are ordered like their bits, with NaN on top
    const auto larger = [](Ints a, Ints b) FDVL_INLINE_LAMBDA { return a > b ? a : b; };
    for_vectors(value_dim, [&](int d, int n) FDVL_INLINE_LAMBDA {
      largest = larger(largest, Ints(load(value + d, n)) & 0x7fffffff);
    });
    const Ints stored =
        Ints(fold_lanes(Vec(largest), [&](Vec a, Vec b) { return Vec(larger(Ints(a), Ints(b))); })) >> 23;
    const Vec factor = Vec((253 + kValueBits - stored) << 23);
    value_exponents[index] = stored[0] == 255 ? NAN : float(stored[0] - 126 - kValueBits);
    value_factors[index] = factor[0];
    return factor;
  }

  int key_dim, value_dim, key_pitch, value_pitch;
  float* key_units;            // [kBlock]
  float* value_exponents;      // [kBlock]: of the units
  float* value_factors;        // [kBlock]: the units' inverses
  int32_t* keys;               // [kBlock, key_pitch]
  int32_t* values;             // [kBlock / 2, value_pitch]: two keys' in each pair
  int32_t* key_cross_terms;    // [kBlock]
  int32_t* value_cross_terms;  // [value_pitch], for a full block alone
};

class Int16Flash : public QueryStrips {
 public:
  Int16Flash(Workspace& workspace, int key_dim, int value_dim, int capacity);

  void set_query(int index, const float* query, float scale, int horizon);

  template <class T>
  void attend(const T* keys, const T* values, int64_t stride, int count, int position) {
    own_.fill(keys, values ? values : keys, stride, count);
    attend(own_, count, position, {});
  }

  void attend(const RoundedBlock& block, int count, int position, Upcoming upcoming);

 private:
  void weigh(const float* factors, int strip, int count, const float* block_peaks, float* rescale,
             float* block_scale);

  template <bool Winograd>
  void add_values(const RoundedBlock& block, int strip, int count, const float* rescale,
                  const float* block_scale, Upcoming& upcoming);

  int key_pairs_;
  int32_t* queries_;            // [strips, key_pairs, kPanel]
  float* query_units_;          // [strips, kPanel], scaled for exp2
  int32_t* query_cross_terms_;  // [strips, kPanel]
  int32_t* weights_;            // [kBlock / 2, kPanel]: two keys' in each pair
  RoundedBlock own_;
};

// Enough for either kind.
inline size_t flash_bytes(int key_dim, int value_dim, int capacity) {
  return std::max(workspace_bytes<Flash>(key_dim, value_dim, capacity),
                  workspace_bytes<Int16Flash>(key_dim, value_dim, capacity));
}

}  // namespace fdvl
