// Dense layers, and the GEMMs that the experts share with them.
#include <algorithm>
#include <type_traits>

#include "grouped_gemm.cuh"
#include "low_rank.cuh"

namespace fdvl::cuda {
namespace {

// With few rows the weights' bandwidth is the limit, so narrow tiles with deep pipelines spread the reads
// over the whole GPU. Sorted experts have enough tiles for wider ones.
using PlainFew = GemmShape<1, 2, 1, 32, 64, 6>;
using PlainFewSorted = GemmShape<1, 4, 1, 32, 64, 3>;
using PlainSome = GemmShape<2, 2, 2, 64, 32, 4>;
using PlainMany = GemmShape<2, 2, 4, 64, 32, 4>;
// A warp has all of a tile's rows, so that a block expands each weight once.
using PackedFew = GemmShape<1, 2, 1, 32, 128, 4, 2>;
using PackedSome = GemmShape<1, 4, 4, 32, 32, 5>;
using PackedMany = GemmShape<1, 4, 8, 32, 32, 5>;

constexpr int kMinSplitDepth = 256, kFinishThreads = 128;

// Calls `body` with the shape of the GEMM's tiles, and whether its weights are packed.
template <class Body>
auto with_shape(const Gemm& gemm, Body body) {
  const int rows = gemm.tile_rows;
  if (constexpr std::true_type packed{}; quantized(gemm.weights)) {
    return rows == kFewRows    ? body(PackedFew{}, packed)
           : rows == kSomeRows ? body(PackedSome{}, packed)
                               : body(PackedMany{}, packed);
  }
  constexpr std::false_type packed{};
  if (rows == kFewRows) return gemm.sorted ? body(PlainFewSorted{}, packed) : body(PlainFew{}, packed);
  return rows == kSomeRows ? body(PlainSome{}, packed) : body(PlainMany{}, packed);
}

struct Plan {
  Plan(Workspace& workspace, const FdvlLinear& args) {
    const FdvlMatrix& weight = args.weight;
    const int tile_rows = args.rows <= kFewRows ? kFewRows : args.rows <= kSomeRows ? kSomeRows : kManyRows;
    const int picks = args.rows * weight.groups, row_tiles = divide_up(args.rows, tile_rows) * weight.groups;
    gemm = {args.x, weight, args.out, args.dtype, args.activation, picks, tile_rows, row_tiles};
    gemm.bias = args.bias;
    gemm.residual = args.residual;
    gemm.float_out = args.float_out;
    gemm.low_rank = args.low_rank, gemm.picks_per_token = weight.groups;
    gemm.shrunk = workspace.take<float>(size_t{1} * picks * args.low_rank.parts * args.low_rank.rank);

    // If the tiles alone cannot fill the GPU, the depth is split as far as one wave of blocks allows.
    const int wave = kMultiprocessors * (tile_rows > kFewRows ? 2 : quantized(weight) ? 4 : 3);
    const int column_tiles = with_shape(gemm, [&](auto shape, auto) { return shape.column_tiles(weight); });
    gemm.splits =
        std::max(1, std::min(wave / column_tiles / std::max(1, row_tiles), weight.in / kMinSplitDepth));
    if (gemm.splits > 1) {
      const size_t rows = size_t{1} * gemm.splits * picks << weight.gated;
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

template <class T, class Shape, bool Packed>
FdvlStatus launch_shape(const Gemm& gemm, void* stream) {
  if constexpr (Packed) {
    return gemm.weights.dtype == FDVL_UINT4
               ? launch_tiles<T, Shape, PackedWeights<T, Shape, 4>>(gemm, stream)
               : launch_tiles<T, Shape, PackedWeights<T, Shape, 8>>(gemm, stream);
  } else {
    return launch_tiles<T, Shape, PlainWeights<T, Shape>>(gemm, stream);
  }
}

}  // namespace

FdvlStatus launch_gemm(const Gemm& gemm, void* stream) {
  return with_type(gemm.dtype, [&](auto type) {
    using T = decltype(type);
    FdvlStatus status = launch_shrink<T>(gemm, stream);  // its grid is empty without adapters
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
  if (!takes(args->weight, args->dtype) || !takes(args->low_rank, args->dtype) ||
      !aligned(args->x, args->residual, args->out) || plan.gemm.row_tiles > 65535) {
    return FDVL_UNSUPPORTED;
  }
  return launch_gemm(plan.gemm, context->stream);
}
