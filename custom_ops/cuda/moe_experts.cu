// The routed experts: sort the picks, two grouped GEMMs, and a weighted sum in a fixed order.
#include <algorithm>

#include "gemm.cuh"

namespace fdvl::cuda {
namespace {

constexpr int kMaxExperts = FDVL_CUDA_MAX_EXPERTS, kSortThreads = 512, kCombineThreads = 128;

struct Plan {
  Plan(Workspace& workspace, const FdvlMoeExperts& given)
      : args(given),
        picks(args.tokens * args.top_k),
        experts(args.down.groups),
        sorting(args.tokens > 2),
        tile_rows(!sorting || picks <= 16 * experts ? kFewRows
                  : picks <= 96 * experts           ? kSomeRows
                                                    : kManyRows),
        row_tiles(sorting ? picks / tile_rows + std::min(experts, picks) : picks),
        sorted(workspace.take<int32_t>(picks)),
        tiles(workspace.take<RowTile>(row_tiles)),
        inner(workspace.take<uint16_t>(size_t{1} * picks * args.down.in)),
        results(workspace.take<uint16_t>(size_t{1} * picks * args.down.out)),
        shrunk(workspace.take<float>(size_t{1} * picks *
                                     std::max(2 * args.gate_up_low_rank.rank, args.down_low_rank.rank))) {}

  FdvlMoeExperts args;
  int picks, experts;
  bool sorting;              // for a few tokens it would cost more than it saves
  int tile_rows, row_tiles;  // enough tiles for any routing
  int32_t* sorted;
  RowTile* tiles;
  uint16_t *inner, *results;  // by pick
  float* shrunk;
};

// One block. The order within an expert varies from run to run, which no result depends on.
__global__ void __launch_bounds__(kSortThreads) sort_picks(Plan plan) {
  int* counts = reinterpret_cast<int*>(shared_memory());
  int* cursors = counts + kMaxExperts;
  const int self = thread_index();
  if (self < plan.experts) counts[self] = 0;
  for (int tile = self; tile < plan.row_tiles; tile += kSortThreads) plan.tiles[tile] = {0, 0, 0};
  sync_block();
  for (int pick = self; pick < plan.picks; pick += kSortThreads) atomic_add(counts + plan.args.ids[pick], 1);
  sync_block();
  if (self < plan.experts) {
    int first = 0, tile = 0;
    for (int e = 0; e < self; ++e) first += counts[e], tile += divide_up(counts[e], plan.tile_rows);
    cursors[self] = first;
    for (int row = 0; row < counts[self]; row += plan.tile_rows) {
      plan.tiles[tile++] = {self, first + row, min(plan.tile_rows, counts[self] - row)};
    }
  }
  sync_block();
  for (int pick = self; pick < plan.picks; pick += kSortThreads) {
    plan.sorted[atomic_add(cursors + plan.args.ids[pick], 1)] = pick;
  }
}

// A thread per chunk of the output.
template <class T>
__global__ void __launch_bounds__(kCombineThreads) combine(Plan plan) {
  const FdvlMoeExperts& args = plan.args;
  const int hidden = args.down.out;
  const int64_t token = blockIdx.x;
  const int column = (static_cast<int>(blockIdx.y) * kCombineThreads + thread_index()) * kChunk;
  if (column >= hidden) return;
  float sums[kChunk] = {};
  if (args.shared) widen<T>(load_chunk(static_cast<const T*>(args.shared) + token * hidden + column), sums);
  for (int64_t pick = token * args.top_k; pick < (token + 1) * args.top_k; ++pick) {
    float result[kChunk];
    widen<T>(load_chunk(plan.results + pick * hidden + column), result);
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) sums[i] += args.weights[pick] * result[i];
  }
  store_chunk(static_cast<T*>(args.out) + token * hidden + column, narrow<T>(sums));
}

FdvlStatus multiply(const Plan& plan, Gemm gemm, const FdvlLowRank& low_rank, int picks_per_row,
                    void* stream) {
  gemm.low_rank = low_rank, gemm.picks_per_token = plan.args.top_k, gemm.shrunk = plan.shrunk;
  gemm.picks_per_row = picks_per_row;
  gemm.ids = plan.args.ids;
  gemm.sorted = plan.sorting ? plan.sorted : nullptr;
  gemm.tiles = plan.tiles;
  return launch_gemm(gemm, stream);
}

template <class T>
FdvlStatus run(const Plan& plan, void* stream) {
  FdvlStatus status =
      launch(sort_picks, dim3(plan.sorting), kSortThreads, 2 * kMaxExperts * int{sizeof(int)}, stream, plan);
  if (status != FDVL_OK) return status;
  const FdvlMoeExperts& args = plan.args;
  const Gemm up{args.x,    args.gate_up, plan.inner,     args.dtype,
                FDVL_SILU, plan.picks,   plan.tile_rows, plan.row_tiles};
  Gemm down = up;
  down.x = plan.inner, down.weights = args.down, down.out = plan.results, down.activation = FDVL_IDENTITY;
  status = multiply(plan, up, args.gate_up_low_rank, args.top_k, stream);
  if (status == FDVL_OK) status = multiply(plan, down, args.down_low_rank, 1, stream);
  if (status != FDVL_OK) return status;
  const dim3 grid(args.tokens, divide_up(args.down.out, kCombineThreads * kChunk));
  return launch(combine<T>, grid, kCombineThreads, 0, stream, plan);
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_moe_experts_workspace(const FdvlMoeExperts* args, int32_t) {
  return fdvl::workspace_bytes<Plan>(*args);
}

FdvlStatus fdvl_cuda_moe_experts(const FdvlMoeExperts* args, const FdvlContext* context) {
  fdvl::Workspace workspace(context->workspace);
  const Plan plan(workspace, *args);
  if (!takes(args->gate_up, args->dtype) || !takes(args->down, args->dtype) || plan.experts > kMaxExperts ||
      !takes(args->gate_up_low_rank, args->dtype) || !takes(args->down_low_rank, args->dtype) ||
      !aligned(args->x, args->shared, args->out) || plan.row_tiles > 65535) {
    return FDVL_UNSUPPORTED;
  }
  return with_type(args->dtype, [&](auto type) { return run<decltype(type)>(plan, context->stream); });
}
