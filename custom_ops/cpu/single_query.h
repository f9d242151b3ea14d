// Attention for one query, with the head's entries along the lanes: the form for decoding with too
// few heads per key to fill Flash's lanes. The head size must be a multiple of kLanes.
#pragma once

#include <limits>

#include "step.h"
#include "tile.h"
#include "vector_math.h"
#include "workspace.h"

namespace fdvl {

class SingleQuery {
 public:
  SingleQuery() = default;
  SingleQuery(const float* query, float scale, int dim, float* out)
      : query_(query), out_(out), scale_(scale * kLog2E), dim_(dim) {
    std::fill_n(out, dim, 0.f);
  }

  // For the first keys: they are read several rows at a time, which the processor cannot foresee.
  template <class T>
  static void prefetch_block(const T* keys, int count) {
    for (int i = 0; i < count; i += kCacheLine / sizeof(T)) __builtin_prefetch(keys + i);
  }

  // Takes in the first `count` rows of a cache block, and prefetches the keys that come next.
  template <class T>
  void attend(const T* keys, const T* values, int count, const T* next_keys) {
    const int64_t dim = dim_;
    float weights[kBlock];
    Vec peaks = splat(peak_);
    for (int first = 0; first < count; first += kLanes) {
      Vec dots[kLanes] = {};  // may read unused rows of the block, whose lanes are dropped below
      for (int d = 0; d < dim; d += kLanes) {
        prefetch<T, kLanes * kLanes>(values + first * dim + d * kLanes);
        const Vec query = load(query_ + d);
        FDVL_UNROLL for (int i = 0; i < kLanes; ++i) {
          dots[i] = fma(query, load(keys + (first + i) * dim + d), dots[i]);
        }
      }
      const Vec scores = lane_numbers() < count - first ? sum_each(dots) * scale_ : splat(kUnseen);
      store(weights + first, scores);
      peaks = at_least(peaks, scores);
    }

    const float peak = max_lane(peaks);
    const Vec fade = exp2(splat(peak_ - peak));
    Vec totals = {};
    for (int first = 0; first < count; first += kLanes) {
      const Vec weight = exp2(load(weights + first) - peak);
      store(weights + first, weight);
      totals += weight;
    }
    peak_ = peak;
    total_ = total_ * fade[0] + sum_lanes(totals);

    for_runs<8>(dim_ / kLanes, [&](int first, auto vecs) FDVL_INLINE_LAMBDA {
      Tile<1, vecs> tile = {};
      for (int key = 0; key < count; ++key) {
        const int64_t offset = key * dim + first * kLanes;
        prefetch<T, vecs * kLanes>(next_keys + offset);
        tile.add_outer_product([&](int) FDVL_INLINE_LAMBDA { return weights[key]; },
                               [&](int v) FDVL_INLINE_LAMBDA { return load(values + offset + v * kLanes); });
      }
      tile.each([&](int, int v, Vec sum) FDVL_INLINE_LAMBDA {
        float* out = out_ + (first + v) * kLanes;
        store(out, fma(load(out), fade, sum));
      });
    });
  }

  // Completes the result, and returns log2 of the softmax denominator.
  float finish() {
    for (int d = 0; d < dim_; d += kLanes) store(out_ + d, load(out_ + d) * (1 / total_));
    return peak_ + std::log2(total_);
  }

 private:
  static constexpr float kUnseen = -std::numeric_limits<float>::infinity();

  template <class T, int Count>
  static FDVL_INLINE void prefetch(const T* from) {
    FDVL_UNROLL for (size_t i = 0; i < Count; i += kCacheLine / sizeof(T)) __builtin_prefetch(from + i);
  }

  const float* query_ = nullptr;
  float* out_ = nullptr;
  float scale_ = 0, peak_ = kUnseen, total_ = 0;
  int dim_ = 0;
};

}  // namespace fdvl
