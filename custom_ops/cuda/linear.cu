// Implements dense layers, and launches the GEMMs that the experts share with them.
//
// Method: Up to three kernels run in turn. `shrink` (low_rank.cuh) runs if there are LoRA adapters.
//         `grouped_gemm` (grouped_gemm.cuh) multiplies, with a tile shape that suits the number of rows.
//         If it split the depth (split-K), `finish_splits` adds the partial sums and runs the epilogue.
// Shapes: x [rows, groups, in], weight [groups, in, out] (2 * out if gated), out [rows, groups, out].
// Layout: The first two kernels' files give theirs. The grid of `finish_splits` is (pieces of kFinishThreads
//         chunks, picks). Its blocks have kFinishThreads threads and no shared memory.
#include <algorithm>
#include <type_traits>

#include "grouped_gemm.cuh"
#include "low_rank.cuh"

namespace fdvl::cuda {
namespace {

// The arguments are row warps, column warps, strips, a warp's columns, depth, stages and depth warps.
//
// With few rows the weights' bandwidth is the limit, so narrow tiles with deep pipelines spread the reads
// over the whole GPU. Sorted experts have enough tiles for wider ones.
using PlainFew = GemmShape<1, 2, 1, 32, 64, 6>;
using PlainFewSorted = GemmShape<1, 4, 1, 32, 64, 3>;
using PlainSome = GemmShape<2, 2, 2, 64, 32, 4>;
using PlainMany = GemmShape<2, 2, 4, 64, 32, 4>;
// A warp has all of a tile's rows, so that a block dequantizes each weight once.
using PackedFew = GemmShape<1, 2, 1, 32, 128, 4, 2>;
using PackedSome = GemmShape<1, 4, 4, 32, 32, 5>;
using PackedMany = GemmShape<1, 4, 8, 32, 32, 5>;

constexpr int kMinSplitDepth = 256;  // A split gets at least this many inputs.
constexpr int kFinishThreads = 128;

// Calls `body` with the shape of the GEMM's tiles, and whether its weights are packed.
template <class Body>
auto with_shape(const Gemm& gemm, Body body) {
  const int rows = gemm.tile_rows;
  if (quantized(gemm.weights)) {
    constexpr std::true_type packed{};
    if (rows == kFewRows) return body(PackedFew{}, packed);
    if (rows == kSomeRows) return body(PackedSome{}, packed);
    return body(PackedMany{}, packed);
  }
  constexpr std::false_type packed{};
  if (rows == kFewRows && gemm.sorted) return body(PlainFewSorted{}, packed);
  if (rows == kFewRows) return body(PlainFew{}, packed);
  if (rows == kSomeRows) return body(PlainSome{}, packed);
  return body(PlainMany{}, packed);
}

int choose_tile_rows(int rows) {
  if (rows <= kFewRows) return kFewRows;
  if (rows <= kSomeRows) return kSomeRows;
  return kManyRows;
}

// Returns how many blocks a multiprocessor is taken to run at once.
int blocks_per_multiprocessor(const Gemm& gemm) {
  if (gemm.tile_rows > kFewRows) return 2;
  return quantized(gemm.weights) ? 4 : 3;
}

// If the tiles alone cannot fill the GPU, the depth is split as far as one wave of blocks allows.
int choose_splits(const Gemm& gemm) {
  const int wave = kMultiprocessors * blocks_per_multiprocessor(gemm);
  const int column_tiles =
      with_shape(gemm, [&](auto shape, auto) { return shape.column_tiles(gemm.weights); });
  const int splits_in_wave = wave / column_tiles / std::max(1, gemm.row_tiles);
  const int max_splits = gemm.weights.in / kMinSplitDepth;
  return std::max(1, std::min(splits_in_wave, max_splits));
}

// Describes a dense layer as a GEMM, and takes its arrays from the workspace.
struct Plan {
  Plan(Workspace& workspace, const FdvlLinear& args) {
    const FdvlMatrix& weight = args.weight;
    const int picks = args.rows * weight.groups;
    const int tile_rows = choose_tile_rows(args.rows);
    const int row_tiles = divide_up(args.rows, tile_rows) * weight.groups;
    gemm = {args.x, weight, args.out, args.dtype, args.activation, picks, tile_rows, row_tiles};
    gemm.bias = args.bias;
    gemm.residual = args.residual;
    gemm.float_out = args.float_out;
    gemm.low_rank = args.low_rank;
    gemm.picks_per_token = weight.groups;
    gemm.shrunk = workspace.take<float>(size_t{1} * picks * args.low_rank.parts * args.low_rank.rank);
    gemm.splits = choose_splits(gemm);
    if (gemm.splits > 1) {
      const size_t rows = (size_t{1} * gemm.splits * picks) << weight.gated;
      gemm.partial = workspace.take<float>(rows * round_up(weight.out, kChunk));
    }
  }

  Gemm gemm;
};

// Adds the splits in their order. Each thread has one chunk of the result.
template <class T>
__global__ void __launch_bounds__(kFinishThreads) finish_splits(Gemm gemm) {
  const int pick = static_cast<int>(blockIdx.y);
  const int column = (static_cast<int>(blockIdx.x) * kFinishThreads + thread_index()) * kChunk;
  if (column >= gemm.weights.out) return;
  ChunkSums sums = {};
  ChunkSums up_sums = {};
  for (int split = 0; split < gemm.splits; ++split) {
    add_floats(sums, gemm.partial_sums(split, pick, 0) + column);
    add_floats(up_sums, gemm.partial_sums(split, pick, gemm.weights.gated) + column);
  }
  finish_chunk<T>(gemm, pick, column, sums, up_sums);
}

template <class T, class Shape, bool Packed>
FdvlStatus launch_shape(const Gemm& gemm, void* stream) {
  if constexpr (Packed) {
    if (gemm.weights.dtype == FDVL_UINT4) {
      return launch_tiles<T, Shape, PackedWeights<T, Shape, 4>>(gemm, stream);
    }
    return launch_tiles<T, Shape, PackedWeights<T, Shape, 8>>(gemm, stream);
  } else {
    return launch_tiles<T, Shape, PlainWeights<T, Shape>>(gemm, stream);
  }
}

}  // namespace

FdvlStatus launch_gemm(const Gemm& gemm, void* stream) {
  return with_type(gemm.dtype, [&](auto type) {
    using T = decltype(type);
    FdvlStatus status = launch_shrink<T>(gemm, stream);  // Its grid is empty without adapters.
    if (status != FDVL_OK) return status;
    status = with_shape(gemm, [&](auto shape, auto packed) {
      return launch_shape<T, decltype(shape), decltype(packed)::value>(gemm, stream);
    });
    if (status != FDVL_OK || gemm.splits == 1) return status;
    const dim3 grid(divide_up(gemm.weights.out, kFinishThreads * kChunk), gemm.picks);
    return launch(finish_splits<T>, grid, kFinishThreads, 0, stream, gemm);
  });
}

}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_linear_workspace(const FdvlLinear* args, int32_t) {
  return fdvl::workspace_bytes<Plan>(*args);
}

FdvlStatus fdvl_cuda_linear(const FdvlLinear* args, const FdvlContext* context) {
  fdvl::Workspace workspace(context->workspace);
  const Plan plan(workspace, *args);
  if (!is_supported(args->weight, args->dtype) || !is_supported(args->low_rank, args->dtype) ||
      !aligned(args->x, args->residual, args->out) || plan.gemm.row_tiles > kMaxGridYZ) {
    return FDVL_UNSUPPORTED;
  }
  return launch_gemm(plan.gemm, context->stream);
}
