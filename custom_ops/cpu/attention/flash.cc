// Implements float32 flash attention. flash.h describes the method and the layouts.
//
// Both products multiply a tile of rows by a strip of [depth, kPanel]. Keys of [keys, key_dim] times the
// queries give scores of [keys, kPanel]. Values, read as [value_dim, keys], times the softmax weights give
// outputs of [value_dim, kPanel].
//
// A strip of queries is kPanel of them side by side. A query's peak is its largest score so far, its total is
// the softmax denominator relative to that peak, and its horizon is the first position that it does not see.
#include "flash.h"

#include "../vector_math.h"

namespace fdvl {
namespace {

// Multiplies the rows left(row, step) by a [depth, kPanel] strip.
template <int Rows, class Left>
FDVL_INLINE Tile<Rows, kPanelVecs> times_strip(Left left, const float* strip, int64_t depth) {
  Tile<Rows, kPanelVecs> tile = {};
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
    tile.add_outer_product([&](int r) FDVL_INLINE_LAMBDA { return left(r, k); },
                           [&](int v) FDVL_INLINE_LAMBDA { return load(strip + k * kPanel + v * kLanes); });
  }
  return tile;
}

// Writes the scores of `Rows` keys for a strip of queries.
template <int Rows>
__attribute__((noinline)) void score_tile(const float* keys, int64_t pitch, const float* queries, int dim,
                                          float* scores) {
  const auto key_entry = [&](int r, int64_t d) FDVL_INLINE_LAMBDA { return keys[r * pitch + d]; };
  auto tile = times_strip<Rows>(key_entry, queries, dim);
  tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA { store(scores + r * kPanel + v * kLanes, sum); });
}

// Rescales `Rows` entries of a strip's outputs, and adds `count` weighted values to them.
template <int Rows>
__attribute__((noinline)) void value_tile(const float* values, int64_t pitch, const float* weights, int count,
                                          const float* rescale, float* outputs) {
  const auto value_entry = [&](int r, int64_t key) FDVL_INLINE_LAMBDA { return values[key * pitch + r]; };
  auto tile = times_strip<Rows>(value_entry, weights, count);
  tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA {
    float* output = outputs + r * kPanel + v * kLanes;
    store(output, fma(load(output), load(rescale + v * kLanes), sum));
  });
}

// Turns a strip's [count, kPanel] scores into weights. `rescale` is what earlier weights shrink by.
__attribute__((noinline)) void scores_to_weights(float* scores, int count, float* peaks, float* totals,
                                                 float* rescale) {
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    float* weights = scores + lane;
    Vec peak = max_score(weights, count, load(peaks + lane));
    Vec total = {};
    const auto weigh = [&](int64_t key, auto keys) FDVL_INLINE_LAMBDA {
      constexpr int kKeys = keys;
      Vec x[kKeys];
      FDVL_EACH(i, kKeys) x[i] = load(weights + (key + i) * kPanel) - peak;
      exp2_each(x);
      FDVL_EACH(i, kKeys) {
        store(weights + (key + i) * kPanel, x[i]);
        total += x[i];
      }
    };
    int key = 0;
    for (; key + kInterleaved <= count; key += kInterleaved) weigh(key, Constant<kInterleaved>{});
    for (; key < count; ++key) weigh(key, Constant<1>{});
    store(rescale + lane, exp2(load(peaks + lane) - peak));
    store(peaks + lane, peak);
    store(totals + lane, fma(load(totals + lane), load(rescale + lane), total));
  }
}

}  // namespace

QueryStrips::QueryStrips(Workspace& workspace, int key_dim, int value_dim, int capacity)
    : key_dim_(key_dim),
      value_dim_(value_dim),
      outputs_(workspace.take<float>(capacity * value_dim)),
      peaks_(workspace.take<float>(capacity)),
      totals_(workspace.take<float>(capacity)),
      horizons_(workspace.take<int32_t>(capacity)),
      reaches_(workspace.take<Reach>(capacity / kPanel)),
      scores_(workspace.take<float>(kKvBlock * kPanel)) {}

void QueryStrips::begin(int queries) {
  strips_ = divide_up(queries, kPanel);
  const int lanes = strips_ * kPanel;
  std::fill_n(outputs_, lanes * value_dim_, 0.f);
  std::fill_n(peaks_, lanes, kMaskedScore);
  std::fill_n(totals_, lanes, 0.f);
  std::fill_n(horizons_, lanes, std::numeric_limits<int32_t>::max());
  std::fill_n(reaches_, strips_, Reach{std::numeric_limits<int32_t>::max(), 0});
}

void QueryStrips::set_horizon(int index, int horizon) {
  horizons_[index] = horizon;
  Reach& reach = reaches_[index / kPanel];
  reach = {std::min(reach.nearest, horizon), std::max(reach.farthest, horizon)};
}

FlashAttention::FlashAttention(Workspace& workspace, int key_dim, int value_dim, int capacity)
    : QueryStrips(workspace, key_dim, value_dim, capacity),
      key_pitch_(pitch_for(key_dim)),
      queries_(workspace.take<float>(capacity * key_dim)),
      keys_(workspace.take<float>(kKvBlock * key_pitch_)),
      values_(workspace.take<float>(kKvBlock * key_pitch_)) {}

void FlashAttention::set_query(int index, const float* query, float scale, int horizon) {
  float* lane = queries_ + index / kPanel * kPanel * key_dim_ + index % kPanel;
  if (index % kPanel == 0) std::fill_n(lane, kPanel * key_dim_, 0.f);  // for any spare lanes
  for (int d = 0; d < key_dim_; ++d) lane[d * kPanel] = query[d] * (scale * kLog2E);
  set_horizon(index, horizon);
}

float QueryStrips::finish(int index, float* out) const {
  const float* lane = outputs_ + index / kPanel * kPanel * value_dim_ + index % kPanel;
  const float share = 1 / totals_[index];
  for (int d = 0; d < value_dim_; ++d) out[d] = lane[d * kPanel] * share;
  return peaks_[index] + std::log2(totals_[index]);
}

// Takes in the `count` keys that `attend` has copied to `keys_`. The first is at `position` in its sequence.
void FlashAttention::attend_copied(const float* values, int count, int position, Prefetcher prefetcher) {
  for (int strip = 0; strip < strips_; ++strip) {
    const auto [nearest, farthest] = reaches_[strip];
    const int seen = std::min(count, farthest - position);
    if (seen <= 0) continue;
    for_runs<kTileRows>(seen, [&](int first, auto rows) {
      prefetcher.fetch();
      score_tile<rows>(keys_ + first * key_pitch_, key_pitch_, queries_ + strip * kPanel * key_dim_, key_dim_,
                       scores_ + first * kPanel);
    });
    if (biases_) add_biases(strip, seen, position);
    if (nearest < position + seen) mask(strip, seen, position);
    float rescale[kPanel];
    scores_to_weights(scores_, seen, peaks_ + strip * kPanel, totals_ + strip * kPanel, rescale);
    for_runs<kTileRows>(value_dim_, [&](int first, auto rows) {
      prefetcher.fetch();
      value_tile<rows>(values + first, key_pitch_, scores_, seen, rescale,
                       outputs_ + (strip * value_dim_ + first) * kPanel);
    });
  }
}

void QueryStrips::add_biases(int strip, int count, int position) {
  const float* const by_row = biases_ + strip * 2 * window_ * kPanel;
  const float* const by_column = by_row + window_ * kPanel;
  float* scores = scores_;
  int row = position / window_;
  int column = position % window_;
  for (int key = 0; key < count; ++key) {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      const Vec bias = load(by_row + row * kPanel + lane) + load(by_column + column * kPanel + lane);
      store(scores + lane, load(scores + lane) + bias);
    }
    if (++column == window_) {
      column = 0;
      ++row;
    }
    scores += kPanel;
  }
}

void QueryStrips::mask(int strip, int count, int position) {
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const Ints horizons = read_as<Ints>(horizons_ + strip * kPanel + lane);
    for (int key = 0; key < count; ++key) {
      float* scores = scores_ + key * kPanel + lane;
      store(scores, horizons > position + key ? load(scores) : splat(kMaskedScore));
    }
  }
}

}  // namespace fdvl
