#include "int16_flash.h"

#include "../vector_math.h"

namespace fdvl {
namespace {

// Of an odd number of cache lines, which uses every set.
int pitch_for(int words) { return (divide_up(words, 16) | 1) * 16; }

// The cross terms of a tile's two sides.
struct CrossTerms {
  const int32_t *rows, *columns;
};

// left(row, pair) times a [pairs, kPanel] strip. `pairs` is even.
template <int Rows, bool Winograd, class Left>
FDVL_INLINE Int16Tile<Rows, Winograd> times_strip(Left left, const int32_t* strip, int64_t pairs,
                                                  CrossTerms terms) {
  Int16Tile<Rows, Winograd> tile(terms.rows, terms.columns);
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < pairs; k += 2) {
    tile.add_two_steps([&](int r, int step) FDVL_INLINE_LAMBDA { return left(r, k + step); },
                       strip + k * kPanel);
  }
  return tile;
}

struct Units {
  const float *queries, *keys, *value_exponents;
};

template <int Rows>
__attribute__((noinline)) void score_tile(const int32_t* keys, int64_t pitch, const int32_t* queries,
                                          int pairs, CrossTerms terms, const Units& units, float* scores,
                                          float* peaks) {
  const auto tile = times_strip<Rows, kWinograd>(
      [&](int r, int64_t k) FDVL_INLINE_LAMBDA { return keys[r * pitch + k]; }, queries, pairs, terms);
  const auto [query_units, key_units, exponents] = units;
  Vec peak[kPanelVecs];
  FDVL_EACH(v, kPanelVecs) peak[v] = load(peaks + v * kLanes);
  FDVL_EACH(r, Rows) {
    const Vec key_unit = splat(key_units[r]), exponent = splat(exponents[r]);
    FDVL_EACH(v, kPanelVecs) {
      const Vec score = fma(tile.sum(r, v) * key_unit, load(query_units + v * kLanes), exponent);
      store(scores + r * kPanel + v * kLanes, score);
      peak[v] = at_least(peak[v], score);
    }
  }
  FDVL_EACH(v, kPanelVecs) store(peaks + v * kLanes, peak[v]);
}

template <int Rows, bool Winograd>
__attribute__((noinline)) void value_tile(const int32_t* values, int64_t pitch, const int32_t* weights,
                                          int pairs, CrossTerms terms, const float* rescale,
                                          const float* block_scale, float* outputs) {
  times_strip<Rows, Winograd>([&](int r, int64_t k) FDVL_INLINE_LAMBDA { return values[k * pitch + r]; },
                              weights, pairs, terms)
      .each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA {
        float* output = outputs + r * kPanel + v * kLanes;
        store(output, fma(load(output), load(rescale + v * kLanes), sum * load(block_scale + v * kLanes)));
      });
}

// 2^x within 1e-4, for x <= 126. What lies below -100 counts as that, which is as good as nothing.
template <int N>
FDVL_INLINE void rough_exp2(Vec (&x)[N]) {
  constexpr float kSeries[] = {0.0551717f, 0.2426111f, 0.6932610f, 0.9999281f};  // minimax on [-1/2, 1/2]
  Vec shifted[N], power[N];
  FDVL_EACH(i, N) {
    x[i] = at_least(x[i], splat(-100.f));
    shifted[i] = x[i] + (kRounder + 127);
    x[i] = in_order(x[i] - (shifted[i] - (kRounder + 127)));
  }
  polynomial(kSeries, x, power);
  FDVL_EACH(i, N) x[i] = power[i] * Vec(Bits(shifted[i]) << 23);
}

}  // namespace

RoundedBlock::RoundedBlock(Workspace& workspace, int key_size, int value_size)
    : key_dim(key_size),
      value_dim(value_size),
      key_pitch(pitch_for(divide_up(key_dim, 2))),
      value_pitch(pitch_for(value_dim)),
      key_units(workspace.take<float>(kBlock)),
      value_exponents(workspace.take<float>(kBlock)),
      value_factors(workspace.take<float>(kBlock)),
      keys(workspace.take<int32_t>(kBlock * key_pitch)),
      values(workspace.take<int32_t>(kBlock / 2 * value_pitch)),
      key_cross_terms(workspace.take<int32_t>(kBlock)),
      value_cross_terms(workspace.take<int32_t>(value_pitch)) {}

void RoundedBlock::find_cross_terms(int count) const {
  for (int i = 0; i < count; ++i) {
    const int32_t* const key = keys + i * key_pitch;
    key_cross_terms[i] =
        row_cross_term(divide_up(key_dim, 2 * kLanes), [=](int v) { return key + v * kLanes; });
  }
  if (count < kBlock) return;
  for (int d = 0; d < value_dim; d += kLanes) {
    Ints sum = {};
    for (int pair = 0; pair < kBlock / 2; pair += 2) {
      const int32_t* const first = values + pair * value_pitch + d;
      sum = add_pair_products(load(first), load(first + value_pitch), sum);
    }
    store(value_cross_terms + d, sum);
  }
}

Int16Flash::Int16Flash(Workspace& workspace, int key_dim, int value_dim, int capacity)
    : QueryStrips(workspace, key_dim, value_dim, capacity),
      key_pairs_(pairs_in_key(key_dim)),
      queries_(workspace.take<int32_t>(capacity * key_pairs_)),
      query_units_(workspace.take<float>(capacity)),
      query_cross_terms_(workspace.take<int32_t>(capacity)),
      weights_(workspace.take<int32_t>(kBlock / 2 * kPanel)),
      own_(workspace, key_dim, value_dim) {}

void Int16Flash::set_query(int index, const float* query, float scale, int horizon) {
  if (index % kPanel == 0) std::fill_n(query_units_ + index, kPanel, 0.f);  // for any spare lanes
  float unit, factor;
  find_units([=](int) { return query; }, 1, key_dim_, kHeadBounds, &unit, &factor);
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

// Weights are relative to the block's own peak. `block_scale` takes them to the running one.
void Int16Flash::weigh(const float* factors, int strip, int count, const float* block_peaks, float* rescale,
                       float* block_scale) {
  float *const peaks = peaks_ + strip * kPanel, *const totals = totals_ + strip * kPanel;
  const float* const scores = scores_;
  int32_t* const weights = weights_;
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const Vec base = at_least(load(block_peaks + lane), splat(-1e30f)) - kWeightBits;  // it may see no key
    Vec total = {};
    const auto weigh_keys = [&](int64_t key, auto keys) FDVL_INLINE_LAMBDA {
      constexpr int kKeys = keys;
      Vec x[kKeys];
      FDVL_EACH(i, kKeys) x[i] = load(scores + (key + i) * kPanel + lane) - base;
      rough_exp2(x);
      FDVL_EACH(i, kKeys) total = fma(x[i], splat(factors[key + i]), total);
      FDVL_EACH(i, (kKeys + 1) / 2) {
        const Bits high = 2 * i + 1 < kKeys ? Bits(x[(2 * i + 1) % kKeys] + kRounder) : Bits{};
        store(weights + (key / 2 + i) * kPanel + lane, paired(Bits(x[2 * i] + kRounder), high));
      }
    };
    int key = 0;
    for (; key + kTogether <= count; key += kTogether) weigh_keys(key, Constant<kTogether>{});
    if (key < count) with_constant<kTogether - 1>(count - key, [&](auto keys) { weigh_keys(key, keys); });
    const Vec peak = at_least(load(peaks + lane), base);
    Vec scales[] = {load(peaks + lane) - peak, base - peak};
    exp2_each(scales);
    store(rescale + lane, scales[0]), store(block_scale + lane, scales[1]);
    store(peaks + lane, peak);
    store(totals + lane, fma(load(totals + lane), scales[0], total * scales[1]));
  }
}

// Adds the first `count` values of the block to the strip's outputs, by the weights that `weigh` has left.
template <bool Winograd>
void Int16Flash::add_values(const RoundedBlock& block, int strip, int count, const float* rescale,
                            const float* block_scale, Upcoming& upcoming) {
  const int pairs = round_up(divide_up(count, 2), 2);
  std::fill(weights_ + divide_up(count, 2) * kPanel, weights_ + pairs * kPanel, 0);
  int32_t weight_cross_terms[kPanel];
  if (Winograd) column_cross_terms(weights_, pairs, weight_cross_terms);
  for_runs<kTileRows>(value_dim_, [&](int first, auto rows) {
    upcoming.fetch();
    const CrossTerms terms{block.value_cross_terms + first, Winograd ? weight_cross_terms : nullptr};
    value_tile<rows, Winograd>(block.values + first, block.value_pitch, weights_, pairs, terms, rescale,
                               block_scale, outputs_ + (strip * value_dim_ + first) * kPanel);
  });
}

void Int16Flash::attend(const RoundedBlock& block, int count, int position, Upcoming upcoming) {
  for (int strip = 0; strip < strips_; ++strip) {
    const auto [nearest, farthest] = reaches_[strip];
    const int seen = std::min(count, farthest - position);
    if (seen <= 0) continue;
    float peaks[kPanel], rescale[kPanel], block_scale[kPanel];
    std::fill_n(peaks, kPanel, kUnseen);
    for_runs<kTileRows>(seen, [&](int first, auto rows) {
      upcoming.fetch();
      const Units units{query_units_ + strip * kPanel, block.key_units + first,
                        block.value_exponents + first};
      score_tile<rows>(block.keys + first * block.key_pitch, block.key_pitch,
                       queries_ + strip * kPanel * key_pairs_, key_pairs_,
                       {block.key_cross_terms + first, query_cross_terms_ + strip * kPanel}, units,
                       scores_ + first * kPanel, peaks);
    });
    const bool masked = nearest < position + seen;
    if (biases_) add_biases(strip, seen, position);
    if (masked) mask(strip, seen, position);
    if (biases_ || masked) {
      for (int lane = 0; lane < kPanel; lane += kLanes)
        store(peaks + lane, largest(scores_ + lane, seen, splat(kUnseen)));
    }
    weigh(block.value_factors, strip, seen, peaks, rescale, block_scale);
    // The values' cross terms hold only if the strip sees a full block.
    if (kWinograd && seen == kBlock) {
      add_values<kWinograd>(block, strip, seen, rescale, block_scale, upcoming);
    } else {
      add_values<false>(block, strip, seen, rescale, block_scale, upcoming);
    }
  }
}

}  // namespace fdvl
