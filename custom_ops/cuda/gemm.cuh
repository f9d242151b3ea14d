// What a GEMM is given, how it is tiled, and what becomes of its sums.
//
// A pick is one of a token's top_k experts, numbered token * top_k + k; in a dense layer it is
// row * groups + group. Results are stored by pick, so they do not depend on where a pick falls in its tile.
#pragma once

#include "tiles.cuh"

namespace fdvl::cuda {

struct RowTile {
  int32_t expert, first, rows;  // `first` counts sorted picks; a spare tile has no rows
};

// out = activation(x @ weights + bias) + residual
struct Gemm {
  const void* x;  // a pick reads row pick / picks_per_row
  FdvlMatrix weights;
  void* out;  // [picks, weights.out]
  FdvlDType dtype;
  FdvlActivation activation;
  int picks, tile_rows, row_tiles;
  int picks_per_row = 1;
  const int32_t* ids = nullptr;     // the picks' experts; null for a dense layer
  const int32_t* sorted = nullptr;  // the picks by expert; if null, each is a tile of its own
  const RowTile* tiles = nullptr;
  const float* bias = nullptr;
  const void* residual = nullptr;
  bool float_out = false;
  // With the depth split among several blocks, they write only `partial`:
  // [splits, picks, halves, weights.out in whole chunks].
  int splits = 1;
  float* partial = nullptr;
  FdvlLowRank low_rank = {};
  int picks_per_token = 1;
  float* shrunk = nullptr;  // [picks, parts, rank]

  FDVL_DEVICE int adapter_of(int pick) const {
    return low_rank.adapters[low_rank.one_adapter ? 0 : pick / picks_per_token];
  }

  // The pick's place along the factors' first two axes.
  FDVL_DEVICE int64_t factors_of(int pick) const {
    return int64_t{adapter_of(pick)} * weights.groups + (ids ? ids[pick] : pick % weights.groups);
  }

  FDVL_DEVICE float* partial_sums(int split, int pick, int half) const {
    const int64_t row = ((int64_t{split} * picks + pick) << weights.gated) + half;
    return partial + row * round_up(weights.out, kChunk);
  }
};

// Warps form a grid of DepthWarps x RowWarps x ColumnWarps. Each has 16 * Strips rows, `Columns` of
// the weights, and its share of the `Depth` of every stage.
template <int RowWarps, int ColumnWarps, int Strips, int Columns, int Depth, int Stages, int DepthWarps = 1>
struct GemmShape {
  static constexpr int kRowWarps = RowWarps, kColumnWarps = ColumnWarps, kDepthWarps = DepthWarps;
  static constexpr int kStrips = Strips, kWarpColumns = Columns, kWarpDepth = Depth / DepthWarps;
  static constexpr int kRows = RowWarps * Strips * 16, kColumns = ColumnWarps * Columns;
  static constexpr int kDepth = Depth, kStages = Stages;
  static constexpr int kThreads = DepthWarps * RowWarps * ColumnWarps * kWarp;

  using WarpSums = Sums<Strips, Columns>;

  static int column_tiles(const FdvlMatrix& matrix) {
    return divide_up(matrix.out, kColumns >> matrix.gated);
  }
};

// Where a column of the block's tile lies. Gated, the left half of the tile is the gate's and the
// right half its partners'.
template <class Shape>
struct TileColumn {
  FDVL_DEVICE TileColumn(const FdvlMatrix& matrix, int column) {
    const int half = matrix.gated ? column / (Shape::kColumns / 2) : 0;
    out = static_cast<int>(blockIdx.x) * (Shape::kColumns >> matrix.gated) + column -
          half * Shape::kColumns / 2;
    stored = half * matrix.out + out;
  }

  int out, stored;  // in the result, whose width it may exceed; in a row of the matrix
};

using ChunkSums = float[kChunk];

FDVL_DEVICE void add_floats(ChunkSums& sums, const float* from) {
  FDVL_UNROLL for (int i = 0; i < kChunk; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(from + i);
    sums[i] += four.x, sums[i + 1] += four.y, sums[i + 2] += four.z, sums[i + 3] += four.w;
  }
}

FDVL_DEVICE void store_floats(float* to, const ChunkSums& sums) {
  FDVL_UNROLL for (int i = 0; i < kChunk; i += 4) {
    *reinterpret_cast<float4*>(to + i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }
}

FDVL_DEVICE void activate(FdvlActivation activation, ChunkSums& values) {
  if (activation == FDVL_GELU) {
    FDVL_UNROLL for (float& x : values) x *= 0.5f + 0.5f * erff(0.70710678f * x);
  } else if (activation != FDVL_IDENTITY) {
    // The others are all x * sigmoid(x * (linear + cubic * x * x)).
    float linear = 1;
    float cubic = 0;
    if (activation == FDVL_QUICK_GELU) linear = 1.702f;
    if (activation == FDVL_GELU_TANH) {
      linear = 1.59576912f;
      cubic = 0.07135482f;
    }
    FDVL_UNROLL for (float& x : values) {
      x = fast_divide(x, 1 + fast_exp2(fminf(-kLog2E * x * (linear + cubic * x * x), 64.f)));
    }
  }
}

// Adds the update of the pick's adapter to a chunk, which starts at `column` of the matrix as it is stored.
template <class T>
FDVL_DEVICE void add_update(const Gemm& gemm, int pick, int column, ChunkSums& sums) {
  const FdvlLowRank& factors = gemm.low_rank;
  const int64_t pitch = round_up(gemm.weights.out << gemm.weights.gated, FDVL_RANK_STEP);
  const int part = (column >= factors.second_part) + (column >= factors.third_part);
  const float* shrunk = gemm.shrunk + (int64_t{pick} * factors.parts + part) * factors.rank;
  const T* up = static_cast<const T*>(factors.up) + gemm.factors_of(pick) * factors.rank * pitch + column;
  const int rank = factors.ranks[gemm.adapter_of(pick)];
  FDVL_UNROLL_8 for (int k = 0; k < rank; ++k) {
    ChunkSums weights;
    widen<T>(load_chunk(up + k * pitch), weights);
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) sums[i] += shrunk[k] * weights[i];
  }
}

// Writes a chunk of the result from its complete sums. `partners` count only if gated.
template <class T>
FDVL_DEVICE void finish_chunk(const Gemm& gemm, int pick, int column, ChunkSums& sums, ChunkSums& partners) {
  const int width = gemm.weights.out;
  if (gemm.low_rank.adapters && gemm.adapter_of(pick) >= 0) {
    add_update<T>(gemm, pick, column, sums);
    if (gemm.weights.gated) add_update<T>(gemm, pick, width + column, partners);
  }
  if (gemm.bias) {
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) {
      const float* bias = gemm.bias + min(column + i, width - 1);
      sums[i] += bias[0], partners[i] += bias[gemm.weights.gated * width];
    }
  }
  activate(gemm.activation, sums);
  if (gemm.weights.gated) {
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) sums[i] *= partners[i];
  }
  const int64_t at = int64_t{pick} * width + column;
  const T* residual = static_cast<const T*>(gemm.residual);
  T* out = static_cast<T*>(gemm.out) + at;
  float* floats = static_cast<float*>(gemm.out) + at;
  if (width % kChunk == 0) {
    ChunkSums added = {};
    if (residual) widen<T>(load_chunk(residual + at), added);
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) sums[i] += added[i];
    return gemm.float_out ? store_floats(floats, sums) : store_chunk(out, narrow<T>(sums));
  }
  FDVL_UNROLL for (int i = 0; i < kChunk; ++i) {  // rows are not aligned
    if (column + i >= width) break;
    const float added = residual ? unpack(T{}, residual[at + i].bits).x : 0;
    if (gemm.float_out) {
      floats[i] = sums[i] + added;
    } else {
      out[i].bits = static_cast<uint16_t>(pack(T{}, sums[i] + added, 0));
    }
  }
}

inline bool quantized(const FdvlMatrix& matrix) {
  return matrix.dtype == FDVL_UINT8 || matrix.dtype == FDVL_UINT4;
}

inline bool takes(const FdvlMatrix& matrix, FdvlDType activations) {
  return matrix.layout == FDVL_IN_OUT && (matrix.dtype == activations || quantized(matrix)) &&
         matrix.in % kChunk == 0 && aligned(matrix.data);
}

inline bool takes(const FdvlLowRank& factors, FdvlDType activations) {
  return !factors.adapters || (factors.dtype == activations && aligned(factors.down, factors.up) &&
                               (factors.parts < 2 || factors.second_part % kChunk == 0) &&
                               (factors.parts < 3 || factors.third_part % kChunk == 0));
}

constexpr int kFewRows = 16, kSomeRows = 64, kManyRows = 128;  // what a tile may have

// It is in linear.cu, so that its kernels are compiled once.
FdvlStatus launch_gemm(const Gemm& gemm, void* stream);

}  // namespace fdvl::cuda
