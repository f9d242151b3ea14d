// Describes a GEMM: its arguments, its tile shapes, and the epilogue that turns its sums into results.
// The kernel itself is in grouped_gemm.cuh.
//
// A "pick" is one row of the product. In an MoE layer it is one of a token's top_k experts, numbered
// token * top_k + k. In a dense layer it is row * groups + group. Results are stored by pick, so they do not
// depend on where a pick falls in its tile.
//
// A "chunk" is kChunk consecutive values of a row, and a "strip" is kStripRows rows. `gated` is 0 or 1, so a
// shift by it doubles or halves a count for a matrix that holds both a gate and an up projection.
#pragma once

#include "tiles.cuh"

namespace fdvl::cuda {

// A tile has one of these numbers of rows.
constexpr int kFewRows = 16;
constexpr int kSomeRows = 64;
constexpr int kManyRows = 128;

// Names a run of picks that share an expert.
struct RowTile {
  int32_t expert;
  int32_t first;  // This counts sorted picks.
  int32_t rows;   // A spare tile has none.
};

// out = activation(x @ weights + bias) + residual
struct Gemm {
  const void* x;  // A pick reads row pick / picks_per_row.
  FdvlMatrix weights;
  void* out;  // [picks, weights.out]
  FdvlDType dtype;
  FdvlActivation activation;
  int picks;
  int tile_rows;
  int row_tiles;
  int picks_per_row = 1;
  const int32_t* ids = nullptr;     // These are the picks' experts. A dense layer has none.
  const int32_t* sorted = nullptr;  // These are the picks by expert. If null, each is a tile of its own.
  const RowTile* tiles = nullptr;
  const float* bias = nullptr;
  const void* residual = nullptr;
  bool float_out = false;
  // If the depth is split among several blocks (split-K), they write only `partial`:
  // [splits, picks, halves, weights.out in whole chunks].
  int splits = 1;
  float* partial = nullptr;
  FdvlLowRank low_rank = {};
  int picks_per_token = 1;
  float* shrunk = nullptr;  // [picks, parts, rank]: the rows times LoRA's `down`

  // Returns the index of the pick's LoRA adapter, or -1 if it has none.
  FDVL_DEVICE int adapter_of(int pick) const {
    return low_rank.adapters[low_rank.one_adapter ? 0 : pick / picks_per_token];
  }

  // Returns the pick's index along the first two axes of the low-rank factors, [adapters, groups].
  FDVL_DEVICE int64_t factors_of(int pick) const {
    const int64_t first = int64_t{adapter_of(pick)} * weights.groups;
    const int group = ids ? ids[pick] : pick % weights.groups;
    return first + group;
  }

  // Returns a row of `partial`. If gated, half 0 is the gate's and half 1 is the up projection's.
  FDVL_DEVICE float* partial_sums(int split, int pick, int half) const {
    const int64_t row = ((int64_t{split} * picks + pick) << weights.gated) + half;
    return partial + row * round_up(weights.out, kChunk);
  }
};

// Gives the sizes of a block's tile. Warps form a grid of DepthWarps x RowWarps x ColumnWarps. Each has
// `Strips` strips of rows, `Columns` of the weights, and its share of the `Depth` of every pipeline stage.
template <int RowWarps, int ColumnWarps, int Strips, int Columns, int Depth, int Stages, int DepthWarps = 1>
struct GemmShape {
  static constexpr int kRowWarps = RowWarps;
  static constexpr int kColumnWarps = ColumnWarps;
  static constexpr int kDepthWarps = DepthWarps;
  static constexpr int kStrips = Strips;
  static constexpr int kWarpRows = Strips * kStripRows;
  static constexpr int kWarpColumns = Columns;
  static constexpr int kWarpDepth = Depth / DepthWarps;
  static constexpr int kRows = RowWarps * kWarpRows;
  static constexpr int kColumns = ColumnWarps * Columns;
  static constexpr int kDepth = Depth;
  static constexpr int kStages = Stages;
  static constexpr int kThreads = DepthWarps * RowWarps * ColumnWarps * kWarpSize;

  using WarpSums = Sums<Strips, Columns>;

  static int column_tiles(const FdvlMatrix& matrix) {
    return divide_up(matrix.out, kColumns >> matrix.gated);
  }
};

// Locates a column of the block's tile. If gated, the tile's left half belongs to the gate and its right half
// to the up projection.
template <class Shape>
struct TileColumn {
  FDVL_DEVICE TileColumn(const FdvlMatrix& matrix, int column) {
    const int half = matrix.gated ? column / (Shape::kColumns / 2) : 0;
    const int tile_start = static_cast<int>(blockIdx.x) * (Shape::kColumns >> matrix.gated);
    out = tile_start + column - half * Shape::kColumns / 2;
    stored = half * matrix.out + out;
  }

  int out;     // This is the column of the result, whose width it may exceed.
  int stored;  // This is the column of the matrix as it is stored.
};

using ChunkSums = float[kChunk];

FDVL_DEVICE void add_floats(ChunkSums& sums, const float* from) {
  FDVL_UNROLL for (int i = 0; i < kChunk; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(from + i);
    sums[i] += four.x;
    sums[i + 1] += four.y;
    sums[i + 2] += four.z;
    sums[i + 3] += four.w;
  }
}

FDVL_DEVICE void store_floats(float* to, const ChunkSums& sums) {
  FDVL_UNROLL for (int i = 0; i < kChunk; i += 4) {
    *reinterpret_cast<float4*>(to + i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }
}

constexpr float kInverseSqrt2 = 0.70710678f;
constexpr float kQuickGeluLinear = 1.702f;
constexpr float kGeluTanhLinear = 1.59576912f;  // 2 * sqrt(2 / pi)
constexpr float kGeluTanhCubic = 0.07135482f;   // 0.044715 * kGeluTanhLinear
constexpr float kMaxSigmoidExponent = 64.f;     // This keeps the divisor within the range of `fast_divide`.

FDVL_DEVICE void activate(FdvlActivation activation, ChunkSums& values) {
  if (activation == FDVL_GELU) {
    FDVL_UNROLL for (float& x : values) x *= 0.5f + 0.5f * erff(kInverseSqrt2 * x);
  } else if (activation != FDVL_IDENTITY) {
    // The others are all x * sigmoid(x * (linear + cubic * x * x)).
    float linear = 1;
    float cubic = 0;
    if (activation == FDVL_QUICK_GELU) linear = kQuickGeluLinear;
    if (activation == FDVL_GELU_TANH) {
      linear = kGeluTanhLinear;
      cubic = kGeluTanhCubic;
    }
    FDVL_UNROLL for (float& x : values) {
      const float exponent = -kLog2E * x * (linear + cubic * x * x);
      x = fast_divide(x, 1 + fast_exp2(fminf(exponent, kMaxSigmoidExponent)));
    }
  }
}

// Adds the LoRA update of the pick's adapter to a chunk, which starts at `column` of the stored matrix.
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

// Runs the epilogue on a chunk's complete sums, and writes the result. `up_sums` count only if gated.
template <class T>
FDVL_DEVICE void finish_chunk(const Gemm& gemm, int pick, int column, ChunkSums& sums, ChunkSums& up_sums) {
  const int width = gemm.weights.out;
  if (gemm.low_rank.adapters && gemm.adapter_of(pick) >= 0) {
    add_update<T>(gemm, pick, column, sums);
    if (gemm.weights.gated) add_update<T>(gemm, pick, width + column, up_sums);
  }
  if (gemm.bias) {
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) {
      const float* bias = gemm.bias + min(column + i, width - 1);
      sums[i] += bias[0];
      up_sums[i] += bias[gemm.weights.gated * width];
    }
  }
  activate(gemm.activation, sums);
  if (gemm.weights.gated) {
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) sums[i] *= up_sums[i];
  }

  const int64_t offset = int64_t{pick} * width + column;
  const T* residual = static_cast<const T*>(gemm.residual);
  T* out = static_cast<T*>(gemm.out) + offset;
  float* floats = static_cast<float*>(gemm.out) + offset;
  if (width % kChunk == 0) {
    ChunkSums added = {};
    if (residual) widen<T>(load_chunk(residual + offset), added);
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) sums[i] += added[i];
    if (gemm.float_out) {
      store_floats(floats, sums);
    } else {
      store_chunk(out, narrow<T>(sums));
    }
    return;
  }
  // The rows are not aligned to chunks, so values are written one by one.
  FDVL_UNROLL for (int i = 0; i < kChunk; ++i) {
    if (column + i >= width) break;
    const float added = residual ? unpack(T{}, residual[offset + i].bits).x : 0;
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

inline bool is_supported(const FdvlMatrix& matrix, FdvlDType activations) {
  const bool known_type = matrix.dtype == activations || quantized(matrix);
  return known_type && matrix.layout == FDVL_IN_OUT && matrix.in % kChunk == 0 && aligned(matrix.data);
}

inline bool is_supported(const FdvlLowRank& factors, FdvlDType activations) {
  if (!factors.adapters) return true;
  if (factors.parts >= 2 && factors.second_part % kChunk) return false;
  if (factors.parts >= 3 && factors.third_part % kChunk) return false;
  return factors.dtype == activations && aligned(factors.down, factors.up);
}

// Runs a GEMM. It is defined in linear.cu, so that its kernels are compiled once.
FdvlStatus launch_gemm(const Gemm& gemm, void* stream);

}  // namespace fdvl::cuda
