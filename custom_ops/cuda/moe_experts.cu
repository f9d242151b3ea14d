// Runs the routed experts of an MoE layer. gemm.cuh explains picks.
//
// Method: `sort_picks` groups the picks by expert with a counting sort, and cuts them into tiles of rows.
//         Two grouped GEMMs then apply gate_up with SwiGLU, and down. `combine` adds each token's weighted
//         results to the shared experts' result, in a fixed order.
// Shapes: x, shared and out are [tokens, hidden]. ids and weights are [tokens, top_k].
//         gate_up is [experts, hidden, 2 * inner], and down is [experts, inner, hidden].
// Layout: `sort_picks` is one block of kSortThreads threads, with a count and a cursor for each expert in
//         shared memory. The grid of `combine` is (tokens, pieces of kCombineThreads chunks), and its blocks
//         have kCombineThreads threads and no shared memory. grouped_gemm.cuh has the GEMMs' layout.
#include <algorithm>

#include "gemm.cuh"

namespace fdvl::cuda {
namespace {

constexpr int kMaxExperts = FDVL_CUDA_MAX_EXPERTS;
constexpr int kSortThreads = 512;
constexpr int kSortBytes = 2 * kMaxExperts * int{sizeof(int)};
constexpr int kCombineThreads = 128;
// For up to this many tokens, sorting would cost more than it saves.
constexpr int kMaxUnsortedTokens = 2;
// The two smaller tiles serve up to this many picks per expert, on average.
constexpr int kMaxPicksForFewRows = 16;
constexpr int kMaxPicksForSomeRows = 96;

int choose_tile_rows(int picks, int experts) {
  if (picks <= kMaxPicksForFewRows * experts) return kFewRows;
  if (picks <= kMaxPicksForSomeRows * experts) return kSomeRows;
  return kManyRows;
}

// Chooses the tiles, and takes the arrays from the workspace.
struct Plan {
  Plan(Workspace& workspace, const FdvlMoeExperts& given) : args(given) {
    picks = args.tokens * args.top_k;
    experts = args.down.groups;
    sorting = args.tokens > kMaxUnsortedTokens;
    if (sorting) {
      tile_rows = choose_tile_rows(picks, experts);
      row_tiles = picks / tile_rows + std::min(experts, picks);  // These are enough for any routing.
    } else {
      tile_rows = kFewRows;
      row_tiles = picks;
    }
    sorted = workspace.take<int32_t>(picks);
    tiles = workspace.take<RowTile>(row_tiles);
    inner = workspace.take<uint16_t>(size_t{1} * picks * args.down.in);
    results = workspace.take<uint16_t>(size_t{1} * picks * args.down.out);
    const int max_ranks = std::max(2 * args.gate_up_low_rank.rank, args.down_low_rank.rank);
    shrunk = workspace.take<float>(size_t{1} * picks * max_ranks);
  }

  FdvlMoeExperts args;
  int picks;
  int experts;
  bool sorting;
  int tile_rows;
  int row_tiles;
  int32_t* sorted;    // [picks]
  RowTile* tiles;     // [row_tiles]
  uint16_t* inner;    // [picks, inner]
  uint16_t* results;  // [picks, hidden]
  float* shrunk;      // The two GEMMs use this in turn.
};

// Fills `sorted` and `tiles`. The order within an expert varies from run to run, but no result depends on it.
__global__ void __launch_bounds__(kSortThreads) sort_picks(Plan plan) {
  int* counts = reinterpret_cast<int*>(shared_memory());
  int* cursors = counts + kMaxExperts;
  const int thread = thread_index();
  if (thread < plan.experts) counts[thread] = 0;
  for (int tile = thread; tile < plan.row_tiles; tile += kSortThreads) plan.tiles[tile] = {0, 0, 0};
  sync_block();
  for (int pick = thread; pick < plan.picks; pick += kSortThreads)
    atomic_add(counts + plan.args.ids[pick], 1);
  sync_block();

  // Each expert's thread finds where its picks and tiles start, and writes those tiles.
  if (thread < plan.experts) {
    int first = 0;
    int tile = 0;
    for (int earlier = 0; earlier < thread; ++earlier) {
      first += counts[earlier];
      tile += divide_up(counts[earlier], plan.tile_rows);
    }
    cursors[thread] = first;
    for (int row = 0; row < counts[thread]; row += plan.tile_rows) {
      plan.tiles[tile] = {thread, first + row, min(plan.tile_rows, counts[thread] - row)};
      ++tile;
    }
  }
  sync_block();
  for (int pick = thread; pick < plan.picks; pick += kSortThreads) {
    const int place = atomic_add(cursors + plan.args.ids[pick], 1);
    plan.sorted[place] = pick;
  }
}

// Adds up each token's results. Each thread has one chunk of the output.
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

// Returns a GEMM over all picks, with the fields that both projections share.
Gemm describe_gemm(const Plan& plan, const void* x, const FdvlMatrix& weights, FdvlActivation activation,
                   void* out) {
  Gemm gemm{x, weights, out, plan.args.dtype, activation, plan.picks, plan.tile_rows, plan.row_tiles};
  gemm.ids = plan.args.ids;
  gemm.sorted = plan.sorting ? plan.sorted : nullptr;
  gemm.tiles = plan.tiles;
  gemm.picks_per_token = plan.args.top_k;
  gemm.shrunk = plan.shrunk;
  return gemm;
}

template <class T>
FdvlStatus run(const Plan& plan, void* stream) {
  const FdvlMoeExperts& args = plan.args;
  if (plan.sorting) {
    const FdvlStatus status = launch(sort_picks, dim3(1), kSortThreads, kSortBytes, stream, plan);
    if (status != FDVL_OK) return status;
  }

  Gemm gate_up = describe_gemm(plan, args.x, args.gate_up, FDVL_SILU, plan.inner);
  gate_up.low_rank = args.gate_up_low_rank;
  gate_up.picks_per_row = args.top_k;
  FdvlStatus status = launch_gemm(gate_up, stream);
  if (status != FDVL_OK) return status;

  Gemm down = describe_gemm(plan, plan.inner, args.down, FDVL_IDENTITY, plan.results);
  down.low_rank = args.down_low_rank;
  status = launch_gemm(down, stream);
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
  const FdvlDType dtype = args->dtype;
  if (!is_supported(args->gate_up, dtype) || !is_supported(args->gate_up_low_rank, dtype))
    return FDVL_UNSUPPORTED;
  if (!is_supported(args->down, dtype) || !is_supported(args->down_low_rank, dtype)) return FDVL_UNSUPPORTED;
  if (plan.experts > kMaxExperts || plan.row_tiles > kMaxGridYZ) return FDVL_UNSUPPORTED;
  if (!aligned(args->x, args->shared, args->out)) return FDVL_UNSUPPORTED;
  return with_type(dtype, [&](auto type) { return run<decltype(type)>(plan, context->stream); });
}
