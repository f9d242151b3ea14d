// Implements flash attention for one tile of queries. The towers and prefill use it.
//
// Method: The block keeps its queries in shared memory, and walks over the keys in tiles with an online
//         softmax. Values are copied while the scores are computed, and the next keys while the values are
//         added. Scores never leave the registers.
// Shapes: queries [kFlashRows, Dim], keys [any, Dim], values [any, ValueDim], out [kFlashRows, ValueDim].
//         Smaller heads are padded with zeros.
// Layout: The caller chooses the grid. A block has four warps, each with kFlashWarpRows queries.
//         Shared memory holds the queries, then kFlashKeys keys, then as many values.
#pragma once

#include "softmax.cuh"

namespace fdvl::cuda {

constexpr int kFlashThreads = 128;
constexpr int kFlashStrips = 2;  // per warp
constexpr int kFlashWarpRows = kStripRows * kFlashStrips;
constexpr int kFlashRows = kFlashThreads / kWarpSize * kFlashWarpRows;

// Sequences are cut into tiles without the host knowing their lengths: sequence s owns the tiles
// from first_tile(s) on, which leaves room for all of its rows and at most one tile idle.
struct Tiling {
  const int32_t* starts;  // Each sequence starts at this token.
  int rows_per_token;
  int rows_per_tile;

  FDVL_DEVICE int first_tile(int sequence) const {
    return static_cast<int>(int64_t{starts[sequence]} * rows_per_token / rows_per_tile) + sequence;
  }

  FDVL_DEVICE int sequence_of(int tile, int sequences) const {
    return last_at_most(sequences, tile, [&](int s) { return first_tile(s); });
  }

  unsigned tiles(int tokens, int sequences) const {
    if (sequences == 0) return 0;
    return static_cast<unsigned>(int64_t{tokens} * rows_per_token / rows_per_tile + sequences);
  }
};

// A tile has this many keys. The widest heads take half a cache block, or their scores would not fit the
// registers.
template <int Dim>
constexpr int kFlashKeys = Dim > 80 ? kCacheBlock / 2 : kCacheBlock;

template <class T, int Dim, int ValueDim = Dim>
constexpr int kFlashBytes =
    SharedTile<T, Dim>::bytes(kFlashRows + kFlashKeys<Dim>) + SharedTile<T, ValueDim>::bytes(kFlashKeys<Dim>);

// `Work` describes the block's tile:
//   rows, dim, value_dim        its queries, and the unpadded sizes of a key and a value
//   query(r), out(r)            pointers to a row
//   visible_keys(r)             how many keys a row sees; it never falls as r grows
//   keys(first), values(first)  those that start there, as sources for `SharedTile::fill`
template <class T, int Dim, int ValueDim = Dim, class Work>
FDVL_DEVICE void flash_attention(const Work& work, float scale) {
  constexpr int kKeys = kFlashKeys<Dim>;
  const SharedTile<T, Dim> queries{reinterpret_cast<T*>(shared_memory())};
  const SharedTile<T, Dim> keys = queries.from(kFlashRows);
  const SharedTile<T, ValueDim> values{keys.at(kKeys, 0)};
  const int first_row = warp_index() * kFlashWarpRows;
  const int min_visible = work.visible_keys(0);  // Every row sees this many keys.
  const int end = work.visible_keys(work.rows - 1);
  const auto fetch = [&](auto tile, auto source, int first, int columns) {
    tile.template fill<kKeys, kFlashThreads>(end - first, columns, source);
    commit_copies();
  };

  queries.template fill<kFlashRows, kFlashThreads>(work.rows, work.dim,
                                                   [&](int r, int column) { return work.query(r) + column; });
  fetch(keys, work.keys(0), 0, work.dim);
  OnlineSoftmax<kFlashStrips, ValueDim> softmax;
  for (int first = 0; first < end; first += kKeys) {
    wait_for_copies<0>();
    sync_block();
    fetch(values, work.values(first), first, work.value_dim);
    Sums<kFlashStrips, kKeys> scores = {};
    FDVL_UNROLL for (int depth = 0; depth < Dim; depth += kMmaDepth) {
      uint32_t left[kFlashStrips][4];
      FDVL_UNROLL for (int s = 0; s < kFlashStrips; ++s) {
        queries.load_left(left[s], first_row + kStripRows * s, depth);
      }
      scores.template add_product<T>(
          left, [&](uint32_t (&to)[4], int key) { keys.load_right_transposed(to, depth, key); });
    }
    if (first + kKeys > min_visible) {
      mask(scores, first, [&](int r) { return work.visible_keys(min(first_row + r, work.rows - 1)); });
    }
    wait_for_copies<0>();
    sync_block();
    if (first + kKeys < end) fetch(keys, work.keys(first + kKeys), first + kKeys, work.dim);
    softmax.add(scores, scale, values);
  }

  // The results pass through the warp's own rows of `queries`, so that it writes whole chunks.
  softmax.finish();
  softmax.out.for_pairs([&](int, int row, int column, float left, float right) {
    store_pair(queries.at(first_row + row, column), left, right);
  });
  sync_warp();
  constexpr int kRowChunks = ValueDim / kChunk;
  for (int i = lane_index(); i < kFlashWarpRows * kRowChunks; i += kWarpSize) {
    const int row = first_row + i / kRowChunks;
    const int column = i % kRowChunks * kChunk;
    if (row < work.rows && column < work.value_dim) {
      store_chunk(work.out(row) + column, load_chunk(queries.at(row, column)));
    }
  }
}

}  // namespace fdvl::cuda
