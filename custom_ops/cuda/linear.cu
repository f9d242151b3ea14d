// Products with quantized weights: dense layers, and the GEMMs that the experts share with them.
#include <algorithm>

#include "grouped_gemm.cuh"

namespace fdvl::cuda {
namespace {

// A warp has all of a tile's rows, so that a block expands each weight once. For decoding, tiles are
// narrow and stages deep: a block has 15 or 24 KiB of weights on their way at any time.
using FewRows = GemmShape<1, 2, 1, 32, 128, 4, 2>;
using SomeRows = GemmShape<1, 4, 4, 32, 32, 5>;
using ManyRows = GemmShape<1, 4, 8, 32, 32, 5>;

constexpr int kMultiprocessors = 132;  // of an H100; fixed, so that results do not depend on the GPU
constexpr int kLeastSplitDepth = 256, kFinishThreads = 128;

// Calls `body` with the smallest shape that has this many rows, or else the largest.
template <class Body>
auto with_shape(int rows, Body body) {
  return rows <= FewRows::kRows    ? body(FewRows{})
         : rows <= SomeRows::kRows ? body(SomeRows{})
                                   : body(ManyRows{});
}

struct Plan {
  Plan(Workspace& workspace, const FdvlLinear& args) {
    const FdvlMatrix& weight = args.weight;
    const int tile_rows = with_shape(args.rows, [](auto shape) { return shape.kRows; });
    const int row_tiles = divide_up(args.rows, tile_rows);
    gemm = {args.x, weight, args.out, args.dtype, args.activation, args.rows, tile_rows, row_tiles};
    gemm.bias = args.bias;
    gemm.residual = args.residual;

    // If the tiles alone cannot fill the GPU, the depth is split as far as one wave of blocks allows.
    const int wave = kMultiprocessors * (tile_rows == FewRows::kRows ? 4 : 2);
    const int column_tiles = with_shape(args.rows, [&](auto shape) { return shape.column_tiles(weight); });
    gemm.splits =
        std::max(1, std::min(wave / column_tiles / std::max(1, row_tiles), weight.in / kLeastSplitDepth));
    if (gemm.splits > 1) {
      const size_t rows = size_t{1} * gemm.splits * args.rows << weight.gated;
      gemm.partial = workspace.take<float>(rows * round_up(weight.out, kChunk));
    }
  }

  Gemm gemm;
};

// Adds the splits in their order. A thread per chunk of the result.
template <class T>
__global__ void __launch_bounds__(kFinishThreads) finish_splits(Gemm gemm) {
  const int pick = static_cast<int>(blockIdx.y);
  const int column = (static_cast<int>(blockIdx.x) * kFinishThreads + thread_index()) * kChunk;
  if (column >= gemm.weights.out) return;
  ChunkSums sums = {}, partners = {};
  for (int split = 0; split < gemm.splits; ++split) {
    add_floats(sums, gemm.partial_sums(split, pick, 0) + column);
    add_floats(partners, gemm.partial_sums(split, pick, gemm.weights.gated) + column);
  }
  finish_chunk<T>(gemm, pick, column, sums, partners);
}

}  // namespace

FdvlStatus launch_quantized_gemm(const Gemm& gemm, void* stream) {
  return with_type(gemm.dtype, [&](auto type) {
    using T = decltype(type);
    const FdvlStatus status = with_shape(gemm.tile_rows, [&](auto shape) {
      using Shape = decltype(shape);
      return gemm.weights.dtype == FDVL_UINT4
                 ? launch_gemm<T, Shape, PackedWeights<T, Shape, 4>>(gemm, stream)
                 : launch_gemm<T, Shape, PackedWeights<T, Shape, 8>>(gemm, stream);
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
  const FdvlMatrix& weight = args->weight;
  fdvl::Workspace workspace(context->workspace);
  const Plan plan(workspace, *args);
  if (!quantized(weight) || weight.layout != FDVL_IN_OUT || weight.groups != 1 || weight.in % kChunk ||
      !aligned(args->x, weight.data, args->residual, args->out) || plan.gemm.row_tiles > 65535) {
    return FDVL_UNSUPPORTED;
  }
  return launch_quantized_gemm(plan.gemm, context->stream);
}
