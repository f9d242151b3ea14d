// Computes attention for decoding, where a key has too few query heads to fill the lanes of flash.h.
//
// Here a head's entries lie along the lanes, so the head size must be a multiple of kLanes. Keys and values
// are read straight from a block of the KV cache, as [kKvBlock, dim], and the queries of a tile share each
// converted one. Scores are [queries, kKvBlock]. Each query keeps an online softmax, and adds up its weighted
// values in its own output of [dim].
#pragma once

#include "../vector_math.h"
#include "flash.h"

namespace fdvl {

constexpr int kTileVecs = 4;                               // vectors in a row of a tile
constexpr int kMaxTileQueries = kRegisters == 32 ? 4 : 3;  // queries in a tile

// Holds one query and the state of its online softmax.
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
  float peak = kMaskedScore;
  float total = 0;
};

// Describes the first `count` rows of a cache block.
template <class T>
struct KeyBlock {
  const T* keys;
  const T* values;
  const T* next_keys;
  int count;
  int dim;
  float scale;  // for exp2
};

// Prefetches `count` entries. Keys are read several rows at a time, which the processor cannot foresee.
template <class T>
FDVL_INLINE void prefetch_keys(const T* keys, int count) {
  for (int i = 0; i < count; i += kCacheLine / sizeof(T)) __builtin_prefetch(keys + i);
}

// Writes each query's scores for the block, and prefetches the block's values meanwhile. It may read unused
// rows of the block, whose lanes are dropped.
template <int Count, class T>
FDVL_INLINE void score_keys(const Query* queries, const KeyBlock<T>& block,
                            float (&scores)[Count][kKvBlock]) {
  constexpr int kKeys = Count == 1 ? kLanes : 4;  // keys in a tile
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
      const Ints is_key = lane_numbers() < block.count - first;
      store(scores[q] + first, is_key ? sum_each(dots[q]) * block.scale : splat(kMaskedScore));
    }
  }
}

// Turns scores into weights, and returns what earlier weights shrink by.
FDVL_INLINE Vec weigh_scores(Query& query, float* scores, int count) {
  Vec peaks = splat(query.peak);
  Vec totals = {};
  for (int first = 0; first < count; first += kLanes) peaks = maximum(peaks, load(scores + first));
  const Vec peak = fold_lanes(peaks, [](Vec a, Vec b) { return maximum(a, b); });
  const Vec rescale = exp2(query.peak - peak);
  for (int first = 0; first < count; first += kLanes) {
    const Vec weight = exp2(load(scores + first) - peak);
    store(scores + first, weight);
    totals += weight;
  }
  query.peak = peak[0];
  query.total = query.total * rescale[0] + fold_lanes(totals, [](Vec a, Vec b) { return a + b; })[0];
  return rescale;
}

// Lets `Count` queries take in one block, and prefetches the next block's keys meanwhile.
template <int Count, class T>
__attribute__((noinline)) void attend_few(Query* queries, const KeyBlock<T>& block) {
  float weights[Count][kKvBlock];
  Vec rescales[Count];
  score_keys(queries, block, weights);
  FDVL_EACH(q, Count) rescales[q] = weigh_scores(queries[q], weights[q], block.count);
  const T* const values = block.values;
  const T* const next_keys = block.next_keys;
  const int count = block.count;
  const int dim = block.dim;
  constexpr int kVecs = Count == 1 ? 2 * kTileVecs : kTileVecs;
  for (int first = 0; first < dim; first += kVecs * kLanes) {
    const auto add = [&](auto vecs) FDVL_INLINE_LAMBDA {
      constexpr size_t kWidth = vecs * kLanes;
      Tile<Count, vecs> tile = {};
      int64_t offset = first;
      for (int64_t key = 0; key < count; ++key) {
        FDVL_UNROLL for (size_t i = 0; i < kWidth; i += kCacheLine / sizeof(T)) {
          __builtin_prefetch(next_keys + offset + i);
        }
        tile.add_outer_product([&](int q) FDVL_INLINE_LAMBDA { return weights[q][key]; },
                               [&](int v) FDVL_INLINE_LAMBDA { return load(values + offset + v * kLanes); });
        offset += dim;
      }
      tile.each([&](int q, int v, Vec sum) FDVL_INLINE_LAMBDA {
        float* out = queries[q].out + first + v * kLanes;
        store(out, fma(load(out), rescales[q], sum));
      });
    };
    with_constant<kVecs>((dim - first) / kLanes, add);
  }
}

}  // namespace fdvl
