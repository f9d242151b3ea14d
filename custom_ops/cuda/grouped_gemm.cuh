// Implements a tensor-core GEMM in which each tile of rows is multiplied by its own expert's matrix.
// A dense layer's experts are its groups. gemm.cuh explains picks.
//
// Method: A block computes one tile of the result. It walks along the depth in steps, while asynchronous
//         copies keep the next Shape::kStages - 1 steps in flight. The sums stay in registers, and then pass
//         through shared memory, so that each thread runs the epilogue on whole chunks.
// Shapes: x [picks / picks_per_row, in], weights [experts, in, out] (2 * out if gated), out [picks, out].
// Layout: The grid is (tiles of columns, tiles of rows, splits of the depth). A block has Shape::kThreads
//         threads. Shared memory holds the tile's picks and then the stages. A stage has rows of x, followed
//         by weights. At the end, float32 sums [depth warps, rows, columns] replace the stages.
#pragma once

#include "gemm_weights.cuh"

namespace fdvl::cuda {

// Divides a block's shared memory.
template <class Shape, class Weights>
struct GemmMemory {
  static constexpr int kPickBytes = Shape::kRows * int{sizeof(int32_t)};
  static constexpr int kXBytes = Shape::kRows * Weights::kXPitch * int{sizeof(uint16_t)};
  static constexpr int kStageBytes = kXBytes + Weights::kStageBytes;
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

// Returns a tile of sorted picks, of a single unsorted pick, or of a dense layer's rows.
FDVL_DEVICE RowTile row_tile(const Gemm& gemm, int index) {
  if (gemm.sorted) return gemm.tiles[index];
  if (gemm.ids) return {gemm.ids[index], index, 1};
  const int groups = gemm.weights.groups;
  const int first = index / groups * gemm.tile_rows;
  const int rows = min(gemm.tile_rows, gemm.picks / groups - first);
  return {index % groups, first, rows};
}

FDVL_DEVICE int pick_at(const Gemm& gemm, RowTile tile, int row) {
  const int place = tile.first + row;
  if (gemm.sorted) return gemm.sorted[place];
  if (gemm.ids) return place;
  return place * gemm.weights.groups + tile.expert;
}

// Writes the tile's results from the warps' sums in shared memory. A thread takes a chunk at a time.
template <class T, class Shape, class Memory>
FDVL_DEVICE void write_tile(const Gemm& gemm, int rows) {
  const int gated = gemm.weights.gated;
  const int row_chunks = (Shape::kColumns / kChunk) >> gated;
  const int column = thread_index() % row_chunks * kChunk;
  const int out = TileColumn<Shape>(gemm.weights, column).out;
  if (out >= gemm.weights.out) return;
  FDVL_NO_UNROLL for (int row = thread_index() / row_chunks; row < rows;
                      row += Shape::kThreads / row_chunks) {
    ChunkSums sums = {};
    ChunkSums up_sums = {};
    FDVL_UNROLL for (int warp = 0; warp < Shape::kDepthWarps; ++warp) {
      add_floats(sums, Memory::sums(warp, row, column));
      if (gated) add_floats(up_sums, Memory::sums(warp, row, column + Shape::kColumns / 2));
    }
    const int pick = Memory::picks()[row];
    const int split = static_cast<int>(blockIdx.z);
    if (gemm.splits == 1) {
      finish_chunk<T>(gemm, pick, out, sums, up_sums);
    } else {
      store_floats(gemm.partial_sums(split, pick, 0) + out, sums);
      if (gated) store_floats(gemm.partial_sums(split, pick, 1) + out, up_sums);
    }
  }
}

template <class T, class Shape, class Weights>
__global__ void __launch_bounds__(Shape::kThreads) grouped_gemm(Gemm gemm) {
  using Memory = GemmMemory<Shape, Weights>;
  constexpr int kDepth = Shape::kDepth;
  constexpr int kStages = Shape::kStages;
  constexpr int kThreads = Shape::kThreads;
  const RowTile tile = row_tile(gemm, static_cast<int>(blockIdx.y));
  if (tile.rows == 0) return;

  const int depth_warp = warp_index() / (Shape::kRowWarps * Shape::kColumnWarps);
  const int warp_row = warp_index() / Shape::kColumnWarps % Shape::kRowWarps * Shape::kWarpRows;
  const int warp_column = warp_index() % Shape::kColumnWarps * Shape::kWarpColumns;
  const Weights weights(gemm.weights, tile.expert, warp_column);

  int32_t* picks = Memory::picks();
  for (int r = thread_index(); r < Shape::kRows; r += kThreads) {
    picks[r] = pick_at(gemm, tile, min(r, tile.rows - 1));
  }
  sync_block();

  // A thread copies the same chunk of the same rows at every depth.
  constexpr int kRowChunks = kDepth / kChunk;
  constexpr int kRowCopies = divide_up(Shape::kRows * kRowChunks, kThreads);
  const int x_row = thread_index() / kRowChunks;
  const int x_column = thread_index() % kRowChunks * kChunk;
  const T* x_rows[kRowCopies];
  FDVL_UNROLL for (int i = 0; i < kRowCopies; ++i) {
    const int tile_row = min(x_row + i * kThreads / kRowChunks, Shape::kRows - 1);
    const int64_t row = picks[tile_row] / gemm.picks_per_row;
    x_rows[i] = static_cast<const T*>(gemm.x) + row * gemm.weights.in;
  }

  // A stage has the rows of x, and after them the weights.
  const auto staged = [&](int step, int row) {
    return reinterpret_cast<T*>(Memory::stage(step)) + row * Weights::kXPitch;
  };
  const int steps = divide_up(gemm.weights.in, kDepth);
  const int split = static_cast<int>(blockIdx.z);
  const int begin = split * steps / gemm.splits;
  const int end = (split + 1) * steps / gemm.splits;
  const auto fetch = [&](int step) {
    if (step < end) {
      weights.fetch(staged(step, Shape::kRows), step);
      FDVL_UNROLL for (int i = 0; i < kRowCopies; ++i) {
        const int row = x_row + i * kThreads / kRowChunks;
        const int column = step * kDepth + x_column;
        const bool valid = row < tile.rows && column < gemm.weights.in;
        if (row < Shape::kRows) {
          copy_async(staged(step, row) + x_column, x_rows[i] + (valid ? column : 0), valid);
        }
      }
    }
    commit_copies();
  };

  typename Shape::WarpSums sums = {};
  FDVL_NO_UNROLL for (int step = begin; step < begin + kStages - 1; ++step) fetch(step);
  FDVL_NO_UNROLL for (int step = begin; step < end; ++step) {
    wait_for_copies<kStages - 2>();
    sync_block();
    fetch(step + kStages - 1);  // This fills the stage that the last step has just left.
    if (warp_row >= tile.rows) continue;
    FDVL_UNROLL for (int depth = 0; depth < Shape::kWarpDepth; depth += Weights::kDepth) {
      weights.multiply(sums, staged(step, warp_row), staged(step, Shape::kRows),
                       depth_warp * Shape::kWarpDepth + depth, warp_column);
    }
  }

  sync_block();  // Every copy has landed, and now no warp needs the stages.
  sums.for_pairs([&](int, int row, int column, float left, float right) {
    float* to = Memory::sums(depth_warp, warp_row + row, warp_column + column);
    *reinterpret_cast<float2*>(to) = {left, right};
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
