// A tensor-core GEMM in which every tile of rows meets its own expert's matrix. A dense layer's experts
// are its groups.
#pragma once

#include "gemm_weights.cuh"

namespace fdvl::cuda {

// Shared memory holds the tile's picks and then the stages, which the sums replace at the end.
template <class Shape, class Weights>
struct GemmMemory {
  static constexpr int kPickBytes = Shape::kRows * int{sizeof(int32_t)};
  static constexpr int kStageBytes = Shape::kRows * Weights::kXPitch * 2 + Weights::kStageBytes;
  static constexpr int kSumPitch = Shape::kColumns + kChunk;
  static constexpr int kSumBytes = Shape::kDepthWarps * Shape::kRows * kSumPitch * int{sizeof(float)};
  static constexpr int kPipelineBytes = Shape::kStages * kStageBytes;
  static constexpr int kBytes = kPickBytes + (kSumBytes > kPipelineBytes ? kSumBytes : kPipelineBytes);

  static FDVL_DEVICE int32_t* picks() { return reinterpret_cast<int32_t*>(shared_memory()); }

  static FDVL_DEVICE char* stage(int step) {
    return shared_memory() + kPickBytes + step % Shape::kStages * kStageBytes;
  }

  static FDVL_DEVICE float* sums(int depth_warp, int row, int column) {
    return reinterpret_cast<float*>(stage(0)) + (depth_warp * Shape::kRows + row) * kSumPitch + column;
  }
};

FDVL_DEVICE RowTile row_tile(const Gemm& gemm, int index) {
  if (gemm.sorted) return gemm.tiles[index];
  if (gemm.ids) return {gemm.ids[index], index, 1};
  const int groups = gemm.weights.groups, first = index / groups * gemm.tile_rows;
  return {index % groups, first, min(gemm.tile_rows, gemm.picks / groups - first)};
}

FDVL_DEVICE int pick_at(const Gemm& gemm, RowTile tile, int row) {
  const int place = tile.first + row;
  return gemm.sorted ? gemm.sorted[place] : gemm.ids ? place : place * gemm.weights.groups + tile.expert;
}

// From the warps' sums in shared memory, a thread per chunk of the result.
template <class T, class Shape, class Memory>
FDVL_DEVICE void write_tile(const Gemm& gemm, int rows) {
  const int gated = gemm.weights.gated, row_chunks = Shape::kColumns / kChunk >> gated;
  const int column = thread_index() % row_chunks * kChunk;
  const int out = TileColumn<Shape>(gemm.weights, column).out;
  if (out >= gemm.weights.out) return;
  FDVL_NO_UNROLL for (int row = thread_index() / row_chunks; row < rows;
                      row += Shape::kThreads / row_chunks) {
    ChunkSums sums = {}, partners = {};
    FDVL_UNROLL for (int warp = 0; warp < Shape::kDepthWarps; ++warp) {
      add_floats(sums, Memory::sums(warp, row, column));
      if (gated) add_floats(partners, Memory::sums(warp, row, column + Shape::kColumns / 2));
    }
    const int pick = Memory::picks()[row], split = static_cast<int>(blockIdx.z);
    if (gemm.splits == 1) {
      finish_chunk<T>(gemm, pick, out, sums, partners);
    } else {
      store_floats(gemm.partial_sums(split, pick, 0) + out, sums);
      if (gated) store_floats(gemm.partial_sums(split, pick, 1) + out, partners);
    }
  }
}

// Grid: tiles of columns, tiles of rows, splits of the depth.
template <class T, class Shape, class Weights>
__global__ void __launch_bounds__(Shape::kThreads) grouped_gemm(Gemm gemm) {
  using Memory = GemmMemory<Shape, Weights>;
  constexpr int kDepth = Shape::kDepth, kStages = Shape::kStages, kThreads = Shape::kThreads;
  const RowTile tile = row_tile(gemm, static_cast<int>(blockIdx.y));
  if (tile.rows == 0) return;

  const int depth_warp = warp_index() / (Shape::kRowWarps * Shape::kColumnWarps);
  const int warp_row = warp_index() / Shape::kColumnWarps % Shape::kRowWarps * Shape::kStrips * 16;
  const int warp_column = warp_index() % Shape::kColumnWarps * Shape::kWarpColumns;
  const Weights weights(gemm.weights, tile.expert, warp_column);

  int32_t* picks = Memory::picks();
  for (int r = thread_index(); r < Shape::kRows; r += kThreads) {
    picks[r] = pick_at(gemm, tile, min(r, tile.rows - 1));
  }
  sync_block();

  // A thread copies the same chunk of the same rows at every depth.
  constexpr int kRowChunks = kDepth / kChunk, kRowCopies = divide_up(Shape::kRows * kRowChunks, kThreads);
  const int x_row = thread_index() / kRowChunks, x_column = thread_index() % kRowChunks * kChunk;
  const T* x_rows[kRowCopies];
  FDVL_UNROLL for (int i = 0; i < kRowCopies; ++i) {
    const int64_t row = picks[min(x_row + i * kThreads / kRowChunks, Shape::kRows - 1)] / gemm.picks_per_row;
    x_rows[i] = static_cast<const T*>(gemm.x) + row * gemm.weights.in;
  }

  // A stage has the rows of x, and after them the weights.
  const auto staged = [&](int step, int row) {
    return reinterpret_cast<T*>(Memory::stage(step)) + row * Weights::kXPitch;
  };
  const int steps = divide_up(gemm.weights.in, kDepth), split = static_cast<int>(blockIdx.z);
  const int begin = split * steps / gemm.splits, end = (split + 1) * steps / gemm.splits;
  const auto fetch = [&](int step) {
    if (step < end) {
      weights.fetch(staged(step, Shape::kRows), step);
      FDVL_UNROLL for (int i = 0; i < kRowCopies; ++i) {
        const int row = x_row + i * kThreads / kRowChunks, column = step * kDepth + x_column;
        const bool valid = row < tile.rows && column < gemm.weights.in;
        if (row < Shape::kRows)
          copy_async(staged(step, row) + x_column, x_rows[i] + (valid ? column : 0), valid);
      }
    }
    commit_copies();
  };

  typename Shape::WarpSums sums = {};
  FDVL_NO_UNROLL for (int step = begin; step < begin + kStages - 1; ++step) fetch(step);
  FDVL_NO_UNROLL for (int step = begin; step < end; ++step) {
    wait_for_copies<kStages - 2>();
    sync_block();
    fetch(step + kStages - 1);  // into the stage that the last step has just left
    if (warp_row >= tile.rows) continue;
    FDVL_UNROLL for (int depth = 0; depth < Shape::kWarpDepth; depth += Weights::kDepth) {
      weights.multiply(sums, staged(step, warp_row), staged(step, Shape::kRows),
                       depth_warp * Shape::kWarpDepth + depth, warp_column);
    }
  }

  sync_block();  // every copy has landed, and now no warp needs the stages
  sums.for_pairs([&](int, int row, int column, float left, float right) {
    *reinterpret_cast<float2*>(Memory::sums(depth_warp, warp_row + row, warp_column + column)) = {left,
                                                                                                  right};
  });
  sync_block();
  write_tile<T, Shape, Memory>(gemm, tile.rows);
}

template <class T, class Shape, class Weights>
FdvlStatus launch_tiles(const Gemm& gemm, void* stream) {
  const dim3 grid(Shape::column_tiles(gemm.weights), gemm.row_tiles, gemm.splits);
  return launch(grouped_gemm<T, Shape, Weights>, grid, Shape::kThreads, GemmMemory<Shape, Weights>::kBytes,
                stream, gemm);
}

}  // namespace fdvl::cuda
