// Implements int16 flash attention. int16_flash.h describes the layouts.
//
// For each strip and block, `score_tile` multiplies keys by queries into float32 scores of [keys, kPanel].
// `weigh` turns those into integer weights below 2^kWeightBits. `value_tile` multiplies the values by the
// weights, and adds that to the float32 outputs of [value_dim, kPanel].
//
// A value's unit (its quantization scale) is a power of two. Its exponent is added to the key's score, which
// multiplies the softmax weight by the unit. So `weigh` multiplies each weight by the value's factor, the
// unit's inverse, when it adds up the softmax denominator.
#include "int16_flash.h"

#include "../vector_math.h"

namespace fdvl {
namespace {

// Holds the cross terms of a tile's two sides.
struct CrossTerms {
  const int32_t* rows;
  const int32_t* columns;
};

// Multiplies the rows left(row, pair) by a [pairs, kPanel] strip. `pairs` is even.
template <int Rows, bool Winograd, class Left>
FDVL_INLINE Int16Tile<Rows, Winograd> times_strip(Left left, const int32_t* strip, int64_t pairs,
                                                  CrossTerms terms) {
  Int16Tile<Rows, Winograd> tile(terms.rows, terms.columns);
#pragma GCC unroll 2
  for (int64_t k = 0; k < pairs; k += 2) {
    tile.add_two_steps([&](int r, int step) FDVL_INLINE_LAMBDA { return left(r, k + step); },
                       strip + k * kPanel);
  }
  return tile;
}

// Holds what turns a tile's integer sums into scores.
struct Units {
  const float* queries;
  const float* keys;
  const float* value_exponents;
};

// Writes the scores of `Rows` keys for a strip of queries, and raises `peaks` to them.
template <int Rows>
__attribute__((noinline)) void score_tile(const int32_t* keys, int64_t pitch, const int32_t* queries,
                                          int pairs, CrossTerms terms, const Units& units, float* scores,
                                          float* peaks) {
  const auto key_pair = [&](int r, int64_t k) FDVL_INLINE_LAMBDA { return keys[r * pitch + k]; };
  const auto tile = times_strip<Rows, kWinograd>(key_pair, queries, pairs, terms);
  const auto [query_units, key_units, exponents] = units;
  Vec peak[kPanelVecs];
  FDVL_EACH(v, kPanelVecs) peak[v] = load(peaks + v * kLanes);
  FDVL_EACH(r, Rows) {
    const Vec key_unit = splat(key_units[r]);
    const Vec exponent = splat(exponents[r]);
    FDVL_EACH(v, kPanelVecs) {
      const Vec score = fma(tile.sum(r, v) * key_unit, load(query_units + v * kLanes), exponent);
      store(scores + r * kPanel + v * kLanes, score);
      peak[v] = maximum(peak[v], score);
    }
  }
  FDVL_EACH(v, kPanelVecs) store(peaks + v * kLanes, peak[v]);
}

// Rescales `Rows` entries of a strip's outputs, and adds the block's weighted values to them.
template <int Rows, bool Winograd>
__attribute__((noinline)) void value_tile(const int32_t* values, int64_t pitch, const int32_t* weights,
                                          int pairs, CrossTerms terms, const float* rescale,
                                          const float* block_scale, float* outputs) {
  const auto value_pair = [&](int r, int64_t k) FDVL_INLINE_LAMBDA { return values[k * pitch + r]; };
  const auto add_to_output = [&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA {
    float* output = outputs + r * kPanel + v * kLanes;
    store(output, fma(load(output), load(rescale + v * kLanes), sum * load(block_scale + v * kLanes)));
  };
  times_strip<Rows, Winograd>(value_pair, weights, pairs, terms).each(add_to_output);
}

// Replaces each x <= 126 by 2^x, to within 1e-4. An x below kMinExponent is raised to that, so its result is
// nearly zero.
template <int N>
FDVL_INLINE void rough_exp2(Vec (&x)[N]) {
  constexpr float kSeries[] = {0.0551717f, 0.2426111f, 0.6932610f, 0.9999281f};  // minimax on [-1/2, 1/2]
  Vec shifted[N];
  Vec power[N];
  FDVL_EACH(i, N) {
    x[i] = maximum(x[i], splat(kMinExponent));
    shifted[i] = x[i] + (kRounder + kExponentBias);
    x[i] = in_order(x[i] - (shifted[i] - (kRounder + kExponentBias)));
  }
  polynomial(kSeries, x, power);
  FDVL_EACH(i, N) x[i] = power[i] * Vec(Bits(shifted[i]) << kMantissaBits);
}

}  // namespace

RoundedBlock::RoundedBlock(Workspace& workspace, int key_size, int value_size)
    : key_dim(key_size),
      value_dim(value_size),
      key_pitch(pitch_for(divide_up(key_dim, 2))),
      value_pitch(pitch_for(value_dim)),
      key_units(workspace.take<float>(kKvBlock)),
      value_exponents(workspace.take<float>(kKvBlock)),
      value_factors(workspace.take<float>(kKvBlock)),
      keys(workspace.take<int32_t>(kKvBlock * key_pitch)),
      values(workspace.take<int32_t>(kKvBlock / 2 * value_pitch)),
      key_cross_terms(workspace.take<int32_t>(kKvBlock)),
      value_cross_terms(workspace.take<int32_t>(value_pitch)) {}

void RoundedBlock::find_cross_terms(int count) const {
  for (int i = 0; i < count; ++i) {
    const int32_t* const key = keys + i * key_pitch;
    key_cross_terms[i] =
        row_cross_term(divide_up(key_dim, 2 * kLanes), [=](int v) { return key + v * kLanes; });
  }
  if (count < kKvBlock) return;
  for (int d = 0; d < value_dim; d += kLanes) {
    Ints sum = {};
    for (int pair = 0; pair < kKvBlock / 2; pair += 2) {
      const int32_t* const first = values + pair * value_pitch + d;
      sum = add_pair_products(load(first), load(first + value_pitch), sum);
    }
    store(value_cross_terms + d, sum);
  }
}

Int16FlashAttention::Int16FlashAttention(Workspace& workspace, int key_dim, int value_dim, int capacity)
    : QueryStrips(workspace, key_dim, value_dim, capacity),
      key_pairs_(pairs_in_key(key_dim)),
      queries_(workspace.take<int32_t>(capacity * key_pairs_)),
      query_units_(workspace.take<float>(capacity)),
      query_cross_terms_(workspace.take<int32_t>(capacity)),
      weights_(workspace.take<int32_t>(kKvBlock / 2 * kPanel)),
      own_(workspace, key_dim, value_dim) {}

void Int16FlashAttention::set_query(int index, const float* query, float scale, int horizon) {
  if (index % kPanel == 0) std::fill_n(query_units_ + index, kPanel, 0.f);  // for any spare lanes
  float unit;
  float factor;
  find_units([=](int) { return query; }, 1, key_dim_, kHeadBounds, &unit, &factor);
  // The query is rounded as if it were key 0 of the scratch block, and then copied into its lane.
  own_.round_key(0, query, factor);
  query_units_[index] = unit * (scale * kLog2E);
  int32_t* lane = queries_ + index / kPanel * kPanel * key_pairs_ + index % kPanel;
  for (int k = 0; k < key_pairs_; ++k) lane[k * kPanel] = own_.keys[k];
  if (kWinograd) {
    own_.find_cross_terms(1);
    query_cross_terms_[index] = own_.key_cross_terms[0];
  }
  set_horizon(index, horizon);
}

// Turns a strip's scores into integer weights, and updates its softmax. The weights are relative to the
// block's own peak, and `block_scale` takes them to the running one. `rescale` is what earlier outputs shrink
// by.
void Int16FlashAttention::weigh(const float* factors, int strip, int count, const float* block_peaks,
                                float* rescale, float* block_scale) {
  float* const peaks = peaks_ + strip * kPanel;
  float* const totals = totals_ + strip * kPanel;
  const float* const scores = scores_;
  int32_t* const weights = weights_;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    constexpr float kMinPeak = -1e30f;  // It stands in for -infinity where a query sees no key of the block.
    const Vec base = maximum(load(block_peaks + lane), splat(kMinPeak)) - kWeightBits;
    Vec total = {};
    const auto weigh_keys = [&](int64_t key, auto keys) FDVL_INLINE_LAMBDA {
      constexpr int kKeys = keys;
      Vec x[kKeys];
      FDVL_EACH(i, kKeys) x[i] = load(scores + (key + i) * kPanel + lane) - base;
      rough_exp2(x);
      FDVL_EACH(i, kKeys) total = fma(x[i], splat(factors[key + i]), total);
      FDVL_EACH(i, (kKeys + 1) / 2) {
        const Bits high = 2 * i + 1 < kKeys ? Bits(x[(2 * i + 1) % kKeys] + kRounder) : Bits{};
        store(weights + (key / 2 + i) * kPanel + lane, pack_pairs(Bits(x[2 * i] + kRounder), high));
      }
    };
    int key = 0;
    for (; key + kInterleaved <= count; key += kInterleaved) weigh_keys(key, Constant<kInterleaved>{});
    if (key < count) with_constant<kInterleaved - 1>(count - key, [&](auto keys) { weigh_keys(key, keys); });
    const Vec peak = maximum(load(peaks + lane), base);
    Vec scales[] = {load(peaks + lane) - peak, base - peak};
    exp2_each(scales);
    store(rescale + lane, scales[0]);
    store(block_scale + lane, scales[1]);
    store(peaks + lane, peak);
    store(totals + lane, fma(load(totals + lane), scales[0], total * scales[1]));
  }
}

// Adds the first `count` values of the block to the strip's outputs, by the weights that `weigh` has left.
template <bool Winograd>
void Int16FlashAttention::add_values(const RoundedBlock& block, int strip, int count, const float* rescale,
                                     const float* block_scale, Prefetcher& prefetcher) {
  const int pairs = round_up(divide_up(count, 2), 2);
  std::fill(weights_ + divide_up(count, 2) * kPanel, weights_ + pairs * kPanel, 0);
  int32_t weight_cross_terms[kPanel];
  if (Winograd) column_cross_terms(weights_, pairs, weight_cross_terms);
  for_runs<kTileRows>(value_dim_, [&](int first, auto rows) {
    prefetcher.fetch();
    const CrossTerms terms{block.value_cross_terms + first, Winograd ? weight_cross_terms : nullptr};
    value_tile<rows, Winograd>(block.values + first, block.value_pitch, weights_, pairs, terms, rescale,
                               block_scale, outputs_ + (strip * value_dim_ + first) * kPanel);
  });
}

void Int16FlashAttention::attend(const RoundedBlock& block, int count, int position, Prefetcher prefetcher) {
  for (int strip = 0; strip < strips_; ++strip) {
    const auto [nearest, farthest] = reaches_[strip];
    const int seen = std::min(count, farthest - position);
    if (seen <= 0) continue;
    float peaks[kPanel];
    float rescale[kPanel];
    float block_scale[kPanel];
    std::fill_n(peaks, kPanel, kMaskedScore);
    for_runs<kTileRows>(seen, [&](int first, auto rows) {
      prefetcher.fetch();
      const Units units{query_units_ + strip * kPanel, block.key_units + first,
                        block.value_exponents + first};
      const CrossTerms terms{block.key_cross_terms + first, query_cross_terms_ + strip * kPanel};
      score_tile<rows>(block.keys + first * block.key_pitch, block.key_pitch,
                       queries_ + strip * kPanel * key_pairs_, key_pairs_, terms, units,
                       scores_ + first * kPanel, peaks);
    });
    const bool masked = nearest < position + seen;
    if (biases_) add_biases(strip, seen, position);
    if (masked) mask(strip, seen, position);
    if (biases_ || masked) {
      for (int lane = 0; lane < kPanel; lane += kLanes) {
        store(peaks + lane, max_score(scores_ + lane, seen, splat(kMaskedScore)));
      }
    }
    weigh(block.value_factors, strip, seen, peaks, rescale, block_scale);
    // The values' cross terms hold only if the strip sees a full block.
    if (kWinograd && seen == kKvBlock) {
      add_values<kWinograd>(block, strip, seen, rescale, block_scale, prefetcher);
    } else {
      add_values<false>(block, strip, seen, rescale, block_scale, prefetcher);
    }
  }
}

}  // namespace fdvl
