// Causal attention over the paged cache, for any number of query heads per key head.
#include "paged.cuh"

namespace fdvl::cuda {
namespace {

template <class T, int Dim>
__global__ void __launch_bounds__(kFlashThreads) prefill(Paged problem) {
  const auto work = PagedWork<T>::prefill(problem, kFlashRows);
  if (work.rows > 0) flash_attention<T, Dim>(work, problem.scale);
}

constexpr int kDecodeRows = 16, kDecodeWarps = kBlock / 16, kDecodeThreads = kDecodeWarps * kWarp;

template <class T, int Dim>
constexpr int kDecodeBytes = SharedTile<T, Dim>::bytes(4 * kBlock);  // keys and values, twice

// Joins the warps' results in shared memory, and writes the span's.
template <class T, int Dim>
FDVL_DEVICE void write_span(const PagedWork<T>& work, RunningSoftmax<1, Dim>& softmax) {
  float* log_totals = reinterpret_cast<float*>(shared_memory());  // [warps, rows]
  float* results = log_totals + kDecodeWarps * kDecodeRows;       // [warps, rows, Dim]
  softmax.finish();
  softmax.out.for_pairs([&](int i, int row, int column, float left, float right) {
    if (row >= work.rows) return;
    const int index = warp_index() * kDecodeRows + row;
    *reinterpret_cast<float2*>(results + index * Dim + column) = {left, right};
    if (column == 0) log_totals[index] = softmax.log_total(i);
  });
  sync_block();
  for (int i = thread_index(); i < work.rows * work.dim; i += kDecodeThreads) {
    const int row = i / work.dim, column = i % work.dim;
    float peak = kNoPeak, total = 0, sum = 0;
    FDVL_UNROLL for (int w = 0; w < kDecodeWarps; ++w) peak = fmaxf(peak, log_totals[w * kDecodeRows + row]);
    FDVL_UNROLL for (int w = 0; w < kDecodeWarps; ++w) {
      const float share = fast_exp2(log_totals[w * kDecodeRows + row] - peak);
      total += share;
      sum += share * results[(w * kDecodeRows + row) * Dim + column];
    }
    work.problem.partials[work.partial(row) * work.dim + column] = sum / total;
    if (column == 0) work.problem.log_totals[work.partial(row)] = peak + log2f(total);
  }
}

// A key head's queries form one strip, so the cache is read once. Each warp takes 16 keys of a block.
template <class T, int Dim>
__global__ void __launch_bounds__(kDecodeThreads) decode(Paged problem) {
  const auto work = PagedWork<T>::decode(problem, kDecodeRows);
  if (work.rows <= 0) return;
  const SharedTile<T, Dim> stages{reinterpret_cast<T*>(shared_memory())};
  const auto stage = [&](int first) { return stages.from(first / kBlock % 2 * 2 * kBlock); };
  const auto fetch = [&](int first) {
    if (const int count = work.end_key - first; count > 0) {
      stage(first).template fill<kBlock, kDecodeThreads>(count, work.dim, work.keys(first));
      stage(first).from(kBlock).template fill<kBlock, kDecodeThreads>(count, work.dim, work.values(first));
    }
    commit_copies();
  };

  fetch(work.first_key);
  uint32_t queries[Dim / 16][1][4];
  load_queries(queries, work.dim, [&](int r) { return r < work.rows ? work.query(r) : nullptr; });
  RunningSoftmax<1, Dim> softmax;
  for (int first = work.first_key; first < work.end_key; first += kBlock) {
    fetch(first + kBlock);
    wait_for_copies<1>();
    sync_block();
    const auto keys = stage(first).from(16 * warp_index());
    Sums<1, 16> scores = {};
    FDVL_UNROLL for (int i = 0; i < Dim / 16; ++i) {
      scores.template add_product<T>(
          queries[i], [&](uint32_t (&to)[4], int key) { keys.load_right_transposed(to, 16 * i, key); });
    }
    mask(scores, first + 16 * warp_index(), [&](int) { return work.end_key; });
    softmax.add(scores, problem.scale, keys.from(kBlock));
    sync_block();
  }
  write_span(work, softmax);
}

Paged describe(const FdvlPagedAttention& args) {
  return {args.query,    args.key_cache, args.value_cache,    args.out, args.step, args.heads, args.kv_heads,
          args.head_dim, args.head_dim,  args.scale * kLog2E, kBlock};
}

template <class T, int Dim>
FdvlStatus attend(const Paged& problem, void* stream) {
  FdvlStatus status = launch(prefill<T, Dim>, prefill_grid(problem, kFlashRows), kFlashThreads,
                             kFlashBytes<T, Dim>, stream, problem);
  if (status != FDVL_OK) return status;
  status = launch(decode<T, Dim>, decode_grid(problem, kDecodeRows), kDecodeThreads, kDecodeBytes<T, Dim>,
                  stream, problem);
  return status == FDVL_OK ? launch_merge<T>(problem, stream) : status;
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_paged_attention_workspace(const FdvlPagedAttention* args, int32_t) {
  return describe(*args).workspace_bytes();
}

FdvlStatus fdvl_cuda_paged_attention(const FdvlPagedAttention* args, const FdvlContext* context) {
  Paged problem = describe(*args);
  if (args->cache_dtype != args->dtype || !takes(problem)) return FDVL_UNSUPPORTED;
  fdvl::Workspace workspace(context->workspace);
  problem.plan(workspace);
  return with_type(args->dtype, [&](auto type) {
    return with_head_size(args->head_dim, [&](auto size) {
      return attend<decltype(type), decltype(size)::value>(problem, context->stream);
    });
  });
}
