// A tensor-core GEMM in which every tile of rows meets its own expert's matrix.
//
// A pick is one of a token's top_k experts, numbered token * top_k + k. Results are stored by pick,
// so they do not depend on where a pick falls in its tile.
#pragma once

#include "tiles.cuh"

namespace fdvl::cuda {

struct RowTile {
  int32_t expert, first, rows;  // `first` counts sorted picks; a spare tile has no rows
};

struct GroupedGemm {
  const void* x;  // a pick reads row pick / picks_per_row
  const void* weights;
  void* out;  // [picks, out_width]
  const int32_t* ids;
  const int32_t* sorted;  // the picks by expert; if null, each pick is a tile of its own
  const RowTile* tiles;
  int in_width, out_width, picks_per_row;
};

// Warps form a grid of RowWarps x ColumnWarps, each with 16 * Strips rows and `Columns` of the weights.
template <int RowWarps, int ColumnWarps, int Strips, int Columns, int Depth, int Stages>
struct GemmShape {
  static constexpr int kColumnWarps = ColumnWarps, kStrips = Strips, kWarpColumns = Columns;
  static constexpr int kRows = RowWarps * Strips * 16, kColumns = ColumnWarps * Columns;
  static constexpr int kDepth = Depth, kStages = Stages, kThreads = RowWarps * ColumnWarps * kWarp;
  static constexpr int kStageValues = kRows * (Depth + kChunk) + Depth * (kColumns + kChunk);
  static constexpr int kBytes = Stages * kStageValues * 2 + kRows * int{sizeof(int32_t)};
};

// Grid: tiles of columns, tiles of rows. Gated, the left half of the tile of weights is the gate's
// and the right half its partners', and a warp has the same columns of both.
template <class T, class Shape, bool Gated>
__global__ void __launch_bounds__(Shape::kThreads) grouped_gemm(GroupedGemm gemm) {
  constexpr int kDepth = Shape::kDepth, kStages = Shape::kStages, kThreads = Shape::kThreads;
  constexpr int kOutColumns = Shape::kColumns >> Gated, kWarpOutColumns = Shape::kWarpColumns >> Gated;
  const int index = static_cast<int>(blockIdx.y);
  const RowTile tile = gemm.sorted ? gemm.tiles[index] : RowTile{gemm.ids[index], index, 1};
  if (tile.rows == 0) return;

  T* stages = reinterpret_cast<T*>(shared_memory());
  int32_t* picks = reinterpret_cast<int32_t*>(stages + kStages * Shape::kStageValues);
  for (int r = thread_index(); r < Shape::kRows; r += kThreads) {
    picks[r] = gemm.sorted ? gemm.sorted[tile.first + min(r, tile.rows - 1)] : tile.first;
  }
  sync_block();

  // A thread copies the same chunk of the same rows at every depth.
  constexpr int kRowChunks = kDepth / kChunk, kRowCopies = divide_up(Shape::kRows * kRowChunks, kThreads);
  constexpr int kWeightChunks = Shape::kColumns / kChunk;
  const int x_row = thread_index() / kRowChunks, x_column = thread_index() % kRowChunks * kChunk;
  const T* x_rows[kRowCopies];
  FDVL_UNROLL for (int i = 0; i < kRowCopies; ++i) {
    const int64_t row = picks[min(x_row + i * kThreads / kRowChunks, Shape::kRows - 1)] / gemm.picks_per_row;
    x_rows[i] = static_cast<const T*>(gemm.x) + row * gemm.in_width;
  }
  const int first_column = static_cast<int>(blockIdx.x) * kOutColumns, pitch = gemm.out_width << Gated;
  const int weight_row = thread_index() / kWeightChunks,
            tile_column = thread_index() % kWeightChunks * kChunk;
  const int out_column = first_column + tile_column % kOutColumns;
  const T* expert = static_cast<const T*>(gemm.weights) + int64_t{tile.expert} * gemm.in_width * pitch;
  const T* weights = expert + tile_column / kOutColumns * gemm.out_width + out_column;

  const auto x_stage = [&](int step) {
    return SharedTile<T, kDepth>{stages + step % kStages * Shape::kStageValues};
  };
  const auto weight_stage = [&](int step) {
    return SharedTile<T, Shape::kColumns>{x_stage(step).at(Shape::kRows, 0)};
  };
  const int steps = divide_up(gemm.in_width, kDepth);
  const auto fetch = [&](int step) {
    if (step < steps) {
      FDVL_UNROLL for (int i = 0; i < kRowCopies; ++i) {
        const int row = x_row + i * kThreads / kRowChunks, column = step * kDepth + x_column;
        const bool valid = row < tile.rows && column < gemm.in_width;
        if (row < Shape::kRows)
          copy_async(x_stage(step).at(row, x_column), x_rows[i] + (valid ? column : 0), valid);
      }
      FDVL_UNROLL for (int first = 0; first < kDepth; first += kThreads / kWeightChunks) {
        const int row = step * kDepth + first + weight_row;
        const bool valid = row < gemm.in_width && out_column < gemm.out_width;
        copy_async(weight_stage(step).at(first + weight_row, tile_column),
                   valid ? weights + int64_t{row} * pitch : expert, valid);
      }
    }
    commit_copies();
  };

  const int warp_row = warp_index() / Shape::kColumnWarps * Shape::kStrips * 16;
  const int warp_column = warp_index() % Shape::kColumnWarps * kWarpOutColumns;
  Sums<Shape::kStrips, kWarpOutColumns> sums[1 + Gated] = {};
  for (int step = 0; step < kStages - 1; ++step) fetch(step);
  for (int step = 0; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    sync_block();
    fetch(step + kStages - 1);  // into the stage that the last step has just left
    if (warp_row >= tile.rows) continue;
    FDVL_UNROLL for (int depth = 0; depth < kDepth; depth += 16) {
      uint32_t left[Shape::kStrips][4];
      FDVL_UNROLL for (int s = 0; s < Shape::kStrips; ++s) x_stage(step).load_left(left[s], warp_row + 16 * s,
                                                                                   depth);
      FDVL_UNROLL for (int half = 0; half <= Gated; ++half) {
        sums[half].template add_product<T>(left, [&](uint32_t (&to)[4], int column) {
          weight_stage(step).load_right(to, depth, half * kOutColumns + warp_column + column);
        });
      }
    }
  }

  if constexpr (Gated) {
    FDVL_UNROLL for (int i = 0; i < Shape::kStrips * kWarpOutColumns / 2; ++i) {
      const int strip = i / (kWarpOutColumns / 2), part = i / 4 % (kWarpOutColumns / 8);
      float& gate = sums[0].values[strip][part][i % 4];
      gate = gate / (1 + fast_exp2(fminf(-kLog2E * gate, 64.f))) * sums[1].values[strip][part][i % 4];
    }
  }
  sums[0].for_pairs([&](int, int row, int column, float left, float right) {
    column += first_column + warp_column;
    if (warp_row + row < tile.rows && column < gemm.out_width) {
      store_pair(static_cast<T*>(gemm.out) + int64_t{picks[warp_row + row]} * gemm.out_width + column, left,
                 right);
    }
  });
}

template <class T, class Shape, bool Gated>
FdvlStatus launch_gemm(const GroupedGemm& gemm, int row_tiles, void* stream) {
  const dim3 grid(divide_up(gemm.out_width, Shape::kColumns >> Gated), row_tiles);
  return launch(grouped_gemm<T, Shape, Gated>, grid, Shape::kThreads, Shape::kBytes, stream, gemm);
}

}  // namespace fdvl::cuda
