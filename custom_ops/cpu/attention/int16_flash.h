// Computes flash attention with both products in 16-bit integers. flash.h has the method, and ../int16.h
// explains pairs, units and cross terms.
//
// Queries and keys are paired along the head, as [strips, key_pairs, kPanel] and [kKvBlock, key_pitch].
// Values are paired along the keys, as [kKvBlock / 2, value_pitch], and so are the softmax weights, as
// [kKvBlock / 2, kPanel]. Scores and outputs stay in float32.
//
// Every query, key and value has a unit of its own, so that a result depends only on the keys that it sees.
// A value's unit is a power of two, which joins its key's score as an exponent.
#pragma once

#include <cmath>

#include "../int16.h"
#include "flash.h"

namespace fdvl {

// A block's sum of kKvBlock weights times values must stay below 2^31.
constexpr int kValueBits = 12;
constexpr float kWeightBits = 12.99f;
static_assert(kKvBlock == 64);
constexpr Bounds kHeadBounds{32000, 16350};  // for queries and keys
static_assert(are_compatible(kHeadBounds, kHeadBounds));

// Returns how many pairs hold a key, with zeros up to the even number that Int16Tile takes.
inline int pairs_in_key(int key_dim) { return round_up(divide_up(key_dim, 2), 2); }

// Returns whether one entry of a query, a key or a value is so large that the integers would lose the others.
// Some models have such a channel in every token, so a caller looks at one token, and then attends in float32
// instead.
template <class T>
bool has_outlier(const T* row, int count) {
  constexpr float kMaxOverMedian = 64;  // Here a value's other entries keep about the bits of bfloat16.
  Vec largest = {};
  const auto find_largest = [&](int i, int n) FDVL_INLINE_LAMBDA {
    largest = maximum(largest, magnitude(load(row + i, n)));
  };
  for_vectors(count, find_largest);

  // The median is below the limit if more than half of the entries are.
  const float limit = max_lane(largest) / kMaxOverMedian;
  Vec small_entries = {};
  for_vectors(count, [&](int i, int n) FDVL_INLINE_LAMBDA {
    const Ints is_small = (magnitude(load(row + i, n)) < limit) & (lane_numbers() < n);
    small_entries += is_small ? splat(1) : Vec{};
  });
  return 2 * sum_lanes(small_entries) > float(count);
}

// Holds up to kKvBlock keys and values as integers.
struct RoundedBlock {
  RoundedBlock(Workspace& workspace, int key_size, int value_size);

  // Rounds `count` keys and values, whose rows lie `stride` apart.
  template <class T>
  void fill(const T* plain_keys, const T* plain_values, int64_t stride, int count,
            Prefetcher prefetcher = {}) const {
    for (int first = 0; first < count; first += kLanes) {
      const auto key = [&](int i) { return plain_keys + (first + i) * stride; };
      const int run = std::min(kLanes, count - first);
      float factors[kLanes];
      find_units(key, run, key_dim, kHeadBounds, key_units + first, factors);
      for (int i = 0; i < run; ++i) {
        prefetcher.fetch();
        round_key(first + i, key(i), factors[i]);
      }
    }
    for (int i = 0; i < count; i += 2) {
      const T* even = plain_values + i * stride;
      const T* odd = i + 1 < count ? even + stride : even;
      const Vec even_factor = choose_unit(even, i);
      const Vec odd_factor = choose_unit(odd, i + 1);
      int32_t* const to = values + i / 2 * value_pitch;
      for_vectors(value_dim, [&](int d, int n) FDVL_INLINE_LAMBDA {
        const Bits odd_integers = round_scaled(load(odd + d, n), odd_factor);
        const Bits even_integers = round_scaled(load(even + d, n), even_factor);
        store(to + d, pack_pairs(even_integers, odd_integers));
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

  // Records a value's unit, and returns the factor that takes the value below 2^kValueBits.
  template <class T>
  FDVL_INLINE Vec choose_unit(const T* value, int index) const {
    // Magnitudes are ordered like their bits, with NaN on top.
    Ints largest = Ints(splat(0x1p-24f));
    const auto larger = [](Ints a, Ints b) FDVL_INLINE_LAMBDA { return a > b ? a : b; };
    for_vectors(value_dim, [&](int d, int n) FDVL_INLINE_LAMBDA {
      largest = larger(largest, Ints(load(value + d, n)) & kMagnitudeMask);
    });
    const Vec peak = fold_lanes(Vec(largest), [&](Vec a, Vec b) { return Vec(larger(Ints(a), Ints(b))); });

    // The value is below 2^(biased_exponent - kExponentBias + 1), and its unit is 2^kValueBits times smaller.
    const Ints biased_exponent = Ints(peak) >> kMantissaBits;
    constexpr int kUnitBias = kExponentBias - 1 + kValueBits;
    const Vec factor = Vec((kExponentBias + kUnitBias - biased_exponent) << kMantissaBits);
    const bool is_finite = biased_exponent[0] != kExponentMask;
    value_exponents[index] = is_finite ? float(biased_exponent[0] - kUnitBias) : NAN;
    value_factors[index] = factor[0];
    return factor;
  }

  int key_dim;
  int value_dim;
  int key_pitch;
  int value_pitch;
  float* key_units;            // [kKvBlock]
  float* value_exponents;      // [kKvBlock]: log2 of the units
  float* value_factors;        // [kKvBlock]: the units' inverses
  int32_t* keys;               // [kKvBlock, key_pitch]
  int32_t* values;             // [kKvBlock / 2, value_pitch]: a pair holds two keys' values
  int32_t* key_cross_terms;    // [kKvBlock]
  int32_t* value_cross_terms;  // [value_pitch], for a full block alone
};

class Int16FlashAttention : public QueryStrips {
 public:
  Int16FlashAttention(Workspace& workspace, int key_dim, int value_dim, int capacity);

  // `set_query` and this `attend` work as in FlashAttention.
  void set_query(int index, const float* query, float scale, int horizon);

  template <class T>
  void attend(const T* keys, const T* values, int64_t stride, int count, int position) {
    own_.fill(keys, values ? values : keys, stride, count);
    attend(own_, count, position, {});
  }

  // Takes in a block that is already rounded.
  void attend(const RoundedBlock& block, int count, int position, Prefetcher prefetcher);

 private:
  void weigh(const float* factors, int strip, int count, const float* block_peaks, float* rescale,
             float* block_scale);

  template <bool Winograd>
  void add_values(const RoundedBlock& block, int strip, int count, const float* rescale,
                  const float* block_scale, Prefetcher& prefetcher);

  int key_pairs_;
  int32_t* queries_;            // [strips, key_pairs, kPanel]
  float* query_units_;          // [strips, kPanel], scaled for exp2
  int32_t* query_cross_terms_;  // [strips, kPanel]
  int32_t* weights_;            // [kKvBlock / 2, kPanel]: a pair holds two keys' weights
  RoundedBlock own_;            // scratch for rounding a query or a block
};

// Returns a workspace size that is enough for either kernel.
inline size_t flash_bytes(int key_dim, int value_dim, int capacity) {
  return std::max(workspace_bytes<FlashAttention>(key_dim, value_dim, capacity),
                  workspace_bytes<Int16FlashAttention>(key_dim, value_dim, capacity));
}

}  // namespace fdvl
