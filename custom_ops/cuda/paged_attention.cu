// Implements causal attention over the paged KV cache, for any number of query heads per key head (GQA).
//
// Method: Three kernels run, as paged.cuh describes. `prefill` is flash.cuh's. In `decode`, a key head's
//         queries form one strip, so the cache is read once. Each warp takes 16 keys of every cache block,
//         while the next cache block is being copied. The warps' results are joined at the end.
// Shapes: query and out are [tokens, heads, head_dim].
//         Each cache is [blocks, kv_heads, kCacheBlock, head_dim].
// Layout: The grid of `prefill` is (tiles of queries, kv_heads), with the blocks of flash.cuh.
//         The grid of `decode` is (kv_heads * strips, spans, slots), and a block has kDecodeWarps warps.
//         Its shared memory has two stages, each with one cache block of keys and one of values.
#include "paged.cuh"

namespace fdvl::cuda {
namespace {

template <class T, int Dim>
__global__ void __launch_bounds__(kFlashThreads) prefill(Paged problem) {
  const auto work = PagedWork<T>::prefill(problem, kFlashRows);
  if (work.rows > 0) flash_attention<T, Dim>(work, problem.scale);
}

constexpr int kDecodeRows = kStripRows;
constexpr int kWarpKeys = 16;  // of each cache block
constexpr int kDecodeWarps = kCacheBlock / kWarpKeys;
constexpr int kDecodeThreads = kDecodeWarps * kWarpSize;
constexpr int kStages = 2;
constexpr int kStageRows = 2 * kCacheBlock;  // The keys come first, and then the values.

template <class T, int Dim>
constexpr int kDecodeBytes = SharedTile<T, Dim>::bytes(kStages * kStageRows);

// Joins the warps' results in shared memory, and writes the span's.
template <class T, int Dim>
FDVL_DEVICE void write_span(const PagedWork<T>& work, OnlineSoftmax<1, Dim>& softmax) {
  float* lse = reinterpret_cast<float*>(shared_memory());  // [warps, rows]
  float* results = lse + kDecodeWarps * kDecodeRows;       // [warps, rows, Dim]
  softmax.finish();
  softmax.out.for_pairs([&](int i, int row, int column, float left, float right) {
    if (row >= work.rows) return;
    const int index = warp_index() * kDecodeRows + row;
    *reinterpret_cast<float2*>(results + index * Dim + column) = {left, right};
    if (column == 0) lse[index] = softmax.log_sum_exp(i);
  });
  sync_block();
  for (int i = thread_index(); i < work.rows * work.dim; i += kDecodeThreads) {
    const int row = i / work.dim;
    const int column = i % work.dim;
    float maximum = kInitialMax;
    FDVL_UNROLL for (int w = 0; w < kDecodeWarps; ++w) {
      maximum = fmaxf(maximum, lse[w * kDecodeRows + row]);
    }
    float total = 0;
    float sum = 0;
    FDVL_UNROLL for (int w = 0; w < kDecodeWarps; ++w) {
      const float share = fast_exp2(lse[w * kDecodeRows + row] - maximum);
      total += share;
      sum += share * results[(w * kDecodeRows + row) * Dim + column];
    }
    work.problem.partials[work.partial(row) * work.dim + column] = sum / total;
    if (column == 0) work.problem.lse[work.partial(row)] = maximum + log2f(total);
  }
}

template <class T, int Dim>
__global__ void __launch_bounds__(kDecodeThreads) decode(Paged problem) {
  const auto work = PagedWork<T>::decode(problem, kDecodeRows);
  if (work.rows <= 0) return;
  const SharedTile<T, Dim> stages{reinterpret_cast<T*>(shared_memory())};
  const auto staged_keys = [&](int first) { return stages.from(first / kCacheBlock % kStages * kStageRows); };
  const auto staged_values = [&](int first) { return staged_keys(first).from(kCacheBlock); };
  const auto fetch = [&](int first) {
    const int count = work.end_key - first;
    if (count > 0) {
      staged_keys(first).template fill<kCacheBlock, kDecodeThreads>(count, work.dim, work.keys(first));
      staged_values(first).template fill<kCacheBlock, kDecodeThreads>(count, work.dim, work.values(first));
    }
    commit_copies();
  };

  fetch(work.first_key);
  uint32_t queries[Dim / kMmaDepth][1][4];
  load_queries(queries, work.dim, [&](int r) { return r < work.rows ? work.query(r) : nullptr; });
  OnlineSoftmax<1, Dim> softmax;
  for (int first = work.first_key; first < work.end_key; first += kCacheBlock) {
    fetch(first + kCacheBlock);
    wait_for_copies<1>();
    sync_block();
    const auto keys = staged_keys(first).from(kWarpKeys * warp_index());
    Sums<1, kWarpKeys> scores = {};
    FDVL_UNROLL for (int i = 0; i < Dim / kMmaDepth; ++i) {
      scores.template add_product<T>(queries[i], [&](uint32_t (&to)[4], int key) {
        keys.load_right_transposed(to, kMmaDepth * i, key);
      });
    }
    mask(scores, first + kWarpKeys * warp_index(), [&](int) { return work.end_key; });
    const auto values = keys.from(kCacheBlock);
    softmax.add(scores, problem.scale, values);
    sync_block();
  }
  write_span(work, softmax);
}

Paged describe(const FdvlPagedAttention& args) {
  Paged problem{};
  problem.query = args.query;
  problem.keys = args.key_cache;
  problem.values = args.value_cache;
  problem.out = args.out;
  problem.step = args.step;
  problem.heads = args.heads;
  problem.kv_heads = args.kv_heads;
  problem.key_dim = args.head_dim;
  problem.value_dim = args.head_dim;
  problem.scale = args.scale * kLog2E;
  problem.span_unit = kCacheBlock;
  return problem;
}

template <class T, int Dim>
FdvlStatus attend(const Paged& problem, void* stream) {
  FdvlStatus status = launch(prefill<T, Dim>, prefill_grid(problem, kFlashRows), kFlashThreads,
                             kFlashBytes<T, Dim>, stream, problem);
  if (status != FDVL_OK) return status;
  status = launch(decode<T, Dim>, decode_grid(problem, kDecodeRows), kDecodeThreads, kDecodeBytes<T, Dim>,
                  stream, problem);
  if (status != FDVL_OK) return status;
  return launch_merge<T>(problem, stream);
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_paged_attention_workspace(const FdvlPagedAttention* args, int32_t) {
  return describe(*args).workspace_bytes();
}

FdvlStatus fdvl_cuda_paged_attention(const FdvlPagedAttention* args, const FdvlContext* context) {
  Paged problem = describe(*args);
  if (args->cache_dtype != args->dtype || !is_supported(problem)) return FDVL_UNSUPPORTED;
  fdvl::Workspace workspace(context->workspace);
  problem.plan(workspace);
  return with_type(args->dtype, [&](auto type) {
    return with_head_size(args->head_dim, [&](auto size) {
      return attend<decltype(type), decltype(size)::value>(problem, context->stream);
    });
  });
}
