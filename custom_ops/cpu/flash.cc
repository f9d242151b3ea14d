#include "flash.h"

#include <limits>

#include "vector_math.h"

namespace fdvl {
namespace {

constexpr float kUnseen = -std::numeric_limits<float>::infinity();

}  // namespace

Flash::Flash(Workspace& workspace, int key_dim, int value_dim)
    : key_dim_(key_dim),
      value_dim_(value_dim),
      key_pitch_((divide_up(key_dim, 16) | 1) * 16),  // an odd number of cache lines uses every set
      queries_(workspace.take<float>(capacity(key_dim, value_dim) * key_dim)),
      outputs_(workspace.take<float>(capacity(key_dim, value_dim) * value_dim)),
      peaks_(workspace.take<float>(capacity(key_dim, value_dim))),
      totals_(workspace.take<float>(capacity(key_dim, value_dim))),
      horizons_(workspace.take<int32_t>(capacity(key_dim, value_dim))),
      scores_(workspace.take<float>(kBlock * kPanel)),
      keys_(workspace.take<float>(kBlock * key_pitch_)),
      values_(workspace.take<float>(kBlock * key_pitch_)) {}

void Flash::begin(int queries) {
  strips_ = divide_up(queries, kPanel);
  const int lanes = strips_ * kPanel;
  std::fill_n(queries_ + (lanes - kPanel) * key_dim_, kPanel * key_dim_, 0.f);  // the spare lanes
  std::fill_n(outputs_, lanes * value_dim_, 0.f);
  std::fill_n(peaks_, lanes, kUnseen);
  std::fill_n(totals_, lanes, 0.f);
  std::fill_n(horizons_, lanes, std::numeric_limits<int32_t>::max());
}

void Flash::set_query(int index, const float* query, float scale, int horizon) {
  float* lane = queries_ + index / kPanel * kPanel * key_dim_ + index % kPanel;
  for (int d = 0; d < key_dim_; ++d) lane[d * kPanel] = query[d] * (scale * kLog2E);
  horizons_[index] = horizon;
}

float Flash::finish(int index, float* out) const {
  const float* lane = outputs_ + index / kPanel * kPanel * value_dim_ + index % kPanel;
  const float share = 1 / totals_[index];
  for (int d = 0; d < value_dim_; ++d) out[d] = lane[d * kPanel] * share;
  return peaks_[index] + std::log2(totals_[index]);
}

void Flash::attend_copied(const float* values, int count, int position) {
  for (int strip = 0; strip < strips_; ++strip) {
    const int32_t* horizons = horizons_ + strip * kPanel;
    const auto [nearest, farthest] = std::minmax_element(horizons, horizons + kPanel);
    const int seen = std::min(count, *farthest - position);
    if (seen <= 0) continue;
    score(strip, seen);
    if (*nearest < position + seen) mask(strip, seen, position);
    add_values(strip, values, seen);
  }
}

void Flash::score(int strip, int count) {
  const float* queries = queries_ + strip * kPanel * key_dim_;
  const int64_t pitch = key_pitch_, depth = key_dim_;
  for_runs<kTileRows>(count, [&](int first, auto rows) FDVL_INLINE_LAMBDA {
    const float* keys = keys_ + first * pitch;
    float* scores = scores_ + first * kPanel;
    Tile<rows, kPanelVecs> tile = {};
    _Pragma("GCC unroll 2") for (int64_t d = 0; d < depth; ++d) {
      tile.add_outer_product([&](int r) FDVL_INLINE_LAMBDA { return keys[r * pitch + d]; },
                             [&](int v)
                                 FDVL_INLINE_LAMBDA { return load(queries + d * kPanel + v * kLanes); });
    }
    tile.each([&](int r, int v, Vec sum)
                  FDVL_INLINE_LAMBDA { store(scores + r * kPanel + v * kLanes, sum); });
  });
}

void Flash::mask(int strip, int count, int position) {
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const Ints horizons = read_as<Ints>(horizons_ + strip * kPanel + lane);
    for (int key = 0; key < count; ++key) {
      float* scores = scores_ + key * kPanel + lane;
      store(scores, horizons > position + key ? load(scores) : splat(kUnseen));
    }
  }
}

void Flash::add_values(int strip, const float* values, int count) {
  float* weights = scores_;
  float *peaks = peaks_ + strip * kPanel, *totals = totals_ + strip * kPanel;
  Vec peak[kPanelVecs], fade[kPanelVecs], total[kPanelVecs] = {};
  FDVL_UNROLL for (int v = 0; v < kPanelVecs; ++v) peak[v] = load(peaks + v * kLanes);
  for (int key = 0; key < count; ++key) {
    FDVL_UNROLL for (int v = 0; v < kPanelVecs; ++v) {
      peak[v] = at_least(peak[v], load(weights + key * kPanel + v * kLanes));
    }
  }
  for (int key = 0; key < count; ++key) {
    FDVL_UNROLL for (int v = 0; v < kPanelVecs; ++v) {
      const Vec weight = exp2(load(weights + key * kPanel + v * kLanes) - peak[v]);
      store(weights + key * kPanel + v * kLanes, weight);
      total[v] += weight;
    }
  }
  FDVL_UNROLL for (int v = 0; v < kPanelVecs; ++v) {
    fade[v] = exp2(load(peaks + v * kLanes) - peak[v]);
    store(peaks + v * kLanes, peak[v]);
    store(totals + v * kLanes, fma(load(totals + v * kLanes), fade[v], total[v]));
  }

  const int64_t pitch = key_pitch_;
  for_runs<kTileRows>(value_dim_, [&](int first, auto rows) FDVL_INLINE_LAMBDA {
    float* outputs = outputs_ + (strip * value_dim_ + first) * kPanel;
    Tile<rows, kPanelVecs> tile = {};
    _Pragma("GCC unroll 2") for (int64_t key = 0; key < count; ++key) {
      tile.add_outer_product([&](int r) FDVL_INLINE_LAMBDA { return values[key * pitch + first + r]; },
                             [&](int v)
                                 FDVL_INLINE_LAMBDA { return load(weights + key * kPanel + v * kLanes); });
    }
    tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA {
      float* output = outputs + r * kPanel + v * kLanes;
      store(output, fma(load(output), fade[v], sum));
    });
  });
}

}  // namespace fdvl
