// Attention with the head's entries along the lanes: the form for decoding with too few heads per key to
// fill Flash's lanes. The queries share each converted key and value. The head size is a multiple of kLanes.
#pragma once

#include "../vector_math.h"
#include "flash.h"

namespace fdvl {

constexpr int kFewVecs = 4, kMaxTogether = kRegisters == 32 ? 4 : 3;  // a tile's width, and its queries

struct Query {
  Query() = default;
  Query(const float* query, float* result, int dim) : entries(query), out(result) {
    std::fill_n(out, dim, 0.f);
  }

  // Completes the result, and returns log2 of the softmax denominator.
  float finish(int dim) const {
    for (int d = 0; d < dim; d += kLanes) store(out + d, load(out + d) * (1 / total));
    return peak + std::log2(total);
  }

  const float* entries = nullptr;
  float* out = nullptr;
  float peak = kUnseen, total = 0;
};

// The first `count` rows of a cache block.
template <class T>
struct KeyBlock {
  const T *keys, *values, *next_keys;
  int count, dim;
  float scale;  // for exp2
};

// Keys are read several rows at a time, which the processor cannot foresee.
template <class T>
FDVL_INLINE void prefetch_keys(const T* keys, int count) {
  for (int i = 0; i < count; i += kCacheLine / sizeof(T)) __builtin_prefetch(keys + i);
}

// It may read unused rows of the block, whose lanes are dropped.
template <int Count, class T>
FDVL_INLINE void score_keys(const Query* queries, const KeyBlock<T>& block, float (&scores)[Count][kBlock]) {
  constexpr int kKeys = Count == 1 ? kLanes : 4;
  const int64_t dim = block.dim;
  for (int first = 0; first < block.count; first += kLanes) {
    Vec dots[Count][kLanes];
    FDVL_EACH(run, kLanes / kKeys) {
      const int64_t offset = (first + run * kKeys) * dim;
      Vec sums[Count][kKeys] = {};
      for (int64_t d = 0; d < dim; d += kLanes) {
        FDVL_UNROLL for (size_t i = 0; i < kKeys * kLanes; i += kCacheLine / sizeof(T)) {
          __builtin_prefetch(block.values + offset + d * kKeys + i);
        }
        FDVL_EACH(i, kKeys) {
          const Vec key = load(block.keys + offset + i * dim + d);
          FDVL_EACH(q, Count) sums[q][i] = fma(load(queries[q].entries + d), key, sums[q][i]);
        }
      }
      FDVL_EACH(q, Count) FDVL_EACH(i, kKeys) dots[q][run * kKeys + i] = sums[q][i];
    }
    FDVL_EACH(q, Count) {
      store(scores[q] + first,
            lane_numbers() < block.count - first ? sum_each(dots[q]) * block.scale : splat(kUnseen));
    }
  }
}

// Turns scores into weights, and returns what earlier weights shrink by.
FDVL_INLINE Vec weigh_scores(Query& query, float* scores, int count) {
  Vec peaks = splat(query.peak), totals = {};
  for (int first = 0; first < count; first += kLanes) peaks = at_least(peaks, load(scores + first));
  const Vec peak = fold_lanes(peaks, [](Vec a, Vec b) { return at_least(a, b); });
  const Vec fade = exp2(query.peak - peak);
  for (int first = 0; first < count; first += kLanes) {
    const Vec weight = exp2(load(scores + first) - peak);
    store(scores + first, weight);
    totals += weight;
  }
  query.peak = peak[0];
  query.total = query.total * fade[0] + fold_lanes(totals, [](Vec a, Vec b) { return a + b; })[0];
  return fade;
}

template <int Count, class T>
__attribute__((noinline)) void attend_few(Query* queries, const KeyBlock<T>& block) {
  float weights[Count][kBlock];
  Vec fades[Count];
  score_keys(queries, block, weights);
  FDVL_EACH(q, Count) fades[q] = weigh_scores(queries[q], weights[q], block.count);
  const T *const values = block.values, *const next_keys = block.next_keys;
  const int count = block.count, dim = block.dim;
  constexpr int kVecs = Count == 1 ? 2 * kFewVecs : kFewVecs;
  for (int first = 0; first < dim; first += kVecs * kLanes) {
    const auto add = [&](auto vecs) FDVL_INLINE_LAMBDA {
      constexpr size_t kWidth = vecs * kLanes;
      Tile<Count, vecs> tile = {};
      for (int64_t key = 0, offset = first; key < count; ++key, offset += dim) {
        FDVL_UNROLL for (size_t i = 0; i < kWidth; i += kCacheLine / sizeof(T)) {
          __builtin_prefetch(next_keys + offset + i);
        }
        tile.add_outer_product([&](int q) FDVL_INLINE_LAMBDA { return weights[q][key]; },
                               [&](int v) FDVL_INLINE_LAMBDA { return load(values + offset + v * kLanes); });
      }
      tile.each([&](int q, int v, Vec sum) FDVL_INLINE_LAMBDA {
        float* out = queries[q].out + first + v * kLanes;
        store(out, fma(load(out), fades[q], sum));
      });
    };
    with_constant<kVecs>((dim - first) / kLanes, add);
  }
}

}  // namespace fdvl
