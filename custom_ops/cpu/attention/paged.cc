// Computes causal attention over the paged KV cache. MLA is the case of one key head that is also the value.
//
// Queries are [tokens, heads, key_dim], the caches [blocks, kv_heads, kKvBlock, key_dim], and the output
// [tokens, heads, value_dim]. A task runs flash attention for some queries of one slot and one key head.
//
// A prefilling slot is shared out by queries. A decoding slot has too few, so it is shared out by spans of
// keys, as in flash-decoding. Each span leaves a partial result and its softmax denominator, and a second
// pass merges them. Spans depend only on the slot's own length, so results do not depend on the batch.
//
// A slot is one sequence of the batch. MLA is multi-head latent attention.
#include "../parallel.h"
#include "few_queries.h"
#include "int16_flash.h"

using namespace fdvl;

namespace {

constexpr int kMaxSpans = 16;           // in a decoding slot
constexpr int kMinSpan = 4 * kKvBlock;  // keys
// With more heads per key than this, flash.h is faster than few_queries.h.
constexpr int kMaxFewQueries = kPanel / 2;

// A task has enough queries to amortise copying the keys, and few enough for the L2 cache. So it has fewer if
// a key and a value together have more than kMaxNarrowDims entries.
constexpr int kMaxNarrowDims = 256;
constexpr int kNarrowTaskQueries = 256;
constexpr int kWideTaskQueries = 96;

// Describes a call of either kernel.
struct Problem {
  const float* query;
  const void* keys;
  const void* values;  // null: each key's first value_dim entries
  float* out;
  FdvlStep step;
  FdvlDType cache_dtype;
  int heads;
  int kv_heads;
  int key_dim;
  int value_dim;
  float scale;
  bool use_int16 = false;  // for prefilling slots

  int heads_per_key() const { return heads / kv_heads; }

  // Returns the largest number of queries in a task.
  int capacity() const {
    return key_dim + value_dim <= kMaxNarrowDims ? kNarrowTaskQueries : kWideTaskQueries;
  }
};

// Describes one sequence of the step, and how it is cut into tasks.
struct Slot {
  Slot(const Problem& problem, int slot)
      : index(slot),
        first_token(problem.step.cu_seqlens_q[slot]),
        tokens(problem.step.seq_lens_this_time[slot]),
        cached(problem.step.seq_lens_decoder[slot]),
        decoding(tokens == 1 && problem.step.seq_lens_encoder[slot] == 0),
        span(std::max(kMinSpan, round_up(divide_up(cached + tokens, kMaxSpans), kKvBlock))),
        spans(decoding ? divide_up(cached + 1, span) : 1),
        query_groups(divide_up(tokens * problem.heads_per_key(), problem.capacity())) {}

  int index;
  int first_token;
  int tokens;  // new in this step
  int cached;  // tokens from earlier steps
  bool decoding;
  int span;  // keys in each span
  int spans;
  int query_groups;
};

struct Buffers {
  Buffers(Workspace& workspace, const Problem& problem, int threads)
      : flash_bytes(fdvl::flash_bytes(problem.key_dim, problem.value_dim, problem.capacity())),
        flash(workspace.take<char>(flash_bytes * threads)),
        task_ends(workspace.take<int>(problem.step.slots)),
        log_totals(workspace.take<float>(size_t{kMaxSpans} * problem.step.slots * problem.heads)),
        partials(workspace.take<float>(size_t{kMaxSpans} * problem.step.slots * problem.heads *
                                       problem.value_dim)) {}

  size_t flash_bytes;
  char* flash;        // [threads, flash_bytes]
  int* task_ends;     // [slots]
  float* log_totals;  // [slots, spans, heads]: log2 of each span's softmax denominator
  float* partials;    // [slots, spans, heads, value_dim]
};

int64_t partial_index(const Problem& problem, int slot, int span, int head) {
  return (int64_t{slot} * kMaxSpans + span) * problem.heads + head;
}

// Runs some queries of one key head against one span of keys. Queries are numbered by token, and within a
// token by the heads that share this key head.
template <class T>
class Task {
 public:
  Task(const Problem& problem, const Buffers& buffers, const Slot& slot, int index)
      : problem_(problem), buffers_(buffers), slot_(slot) {
    kv_head_ = index % problem.kv_heads;
    index /= problem.kv_heads;
    span_ = index % slot.spans;
    // The last queries see the most keys, so their tasks come first.
    const int query_group = slot.query_groups - 1 - index / slot.spans;
    first_query_ = query_group * problem.capacity();
    queries_ = std::min(problem.capacity(), slot.tokens * problem.heads_per_key() - first_query_);
    first_key_ = span_ * slot.span;
    end_key_ = slot.decoding ? std::min(first_key_ + slot.span, slot.cached + 1) : horizon(queries_ - 1);
  }

  void run(int thread) const {
    const bool few = problem_.heads_per_key() <= kMaxFewQueries && problem_.key_dim % kLanes == 0;
    if (slot_.decoding && few && problem_.values) return run_few();
    const bool use_int16 = problem_.use_int16 && !slot_.decoding && !has_outliers();
    if (use_int16) {
      run_flash<Int16FlashAttention>(thread);
    } else {
      run_flash<FlashAttention>(thread);
    }
  }

 private:
  int token(int query) const { return (first_query_ + query) / problem_.heads_per_key(); }
  // Returns the position of the first key that the query does not see.
  int horizon(int query) const { return slot_.cached + token(query) + 1; }

  int head(int query) const {
    return kv_head_ * problem_.heads_per_key() + (first_query_ + query) % problem_.heads_per_key();
  }

  int64_t row(int query) const {
    return int64_t{slot_.first_token + token(query)} * problem_.heads + head(query);
  }
  int64_t partial(int query) const { return partial_index(problem_, slot_.index, span_, head(query)); }

  // Returns where a query's result goes: to the output, unless there are spans to merge first.
  float* destination(int query) const {
    return slot_.spans > 1 ? buffers_.partials + partial(query) * problem_.value_dim
                           : problem_.out + row(query) * problem_.value_dim;
  }

  // Returns the row of `cache` that holds `position`, or null if there is no such cache.
  const T* block(const void* cache, int position) const {
    if (!cache) return nullptr;
    const int64_t row_index = cache_row(problem_.step, slot_.index, position, problem_.kv_heads, kv_head_);
    return static_cast<const T*>(cache) + row_index * problem_.key_dim;
  }

  // Returns whether an entry is so large that int16 would lose the others. Only the task's first query and
  // the slot's first key and value are looked at. Those two stand for all, since every query sees them.
  bool has_outliers() const {
    const int dim = problem_.key_dim;
    return has_outlier(problem_.query + row(0) * dim, dim) || has_outlier(block(problem_.keys, 0), dim) ||
           (problem_.values && has_outlier(block(problem_.values, 0), dim));
  }

  template <class AnyFlash>
  void run_flash(int thread) const {
    Workspace workspace(buffers_.flash + thread * buffers_.flash_bytes);
    AnyFlash flash(workspace, problem_.key_dim, problem_.value_dim, problem_.capacity());
    flash.begin(queries_);
    for (int q = 0; q < queries_; ++q) {
      flash.set_query(q, problem_.query + row(q) * problem_.key_dim, problem_.scale, horizon(q));
    }
    for (int key = first_key_; key < end_key_; key += kKvBlock) {
      flash.attend(block(problem_.keys, key), block(problem_.values, key), problem_.key_dim,
                   std::min(kKvBlock, end_key_ - key), key);
    }
    for (int q = 0; q < queries_; ++q) {
      const float log_total = flash.finish(q, destination(q));
      if (slot_.spans > 1) buffers_.log_totals[partial(q)] = log_total;
    }
  }

  // Runs a decoding slot's queries with the kernel of few_queries.h.
  void run_few() const {
    const int dim = problem_.key_dim;
    const int tiles = divide_up(queries_, kMaxTileQueries);
    const int tile_queries = divide_up(queries_, tiles);
    Query queries[kMaxFewQueries];
    prefetch_keys(block(problem_.keys, first_key_), std::min(kKvBlock, end_key_ - first_key_) * dim);
    for (int q = 0; q < queries_; ++q) queries[q] = {problem_.query + row(q) * dim, destination(q), dim};
    for (int key = first_key_; key < end_key_; key += kKvBlock) {
      const T* keys = block(problem_.keys, key);
      const T* values = block(problem_.values, key);
      const T* next = key + kKvBlock < end_key_ ? block(problem_.keys, key + kKvBlock) : keys;
      const int key_count = std::min(kKvBlock, end_key_ - key);
      const KeyBlock<T> key_block{keys, values, next, key_count, dim, problem_.scale * kLog2E};
      for (int q = 0; q < queries_; q += tile_queries) {
        with_constant<kMaxTileQueries>(std::min(tile_queries, queries_ - q),
                                       [&](auto count) { attend_few<count>(queries + q, key_block); });
      }
    }
    for (int q = 0; q < queries_; ++q) buffers_.log_totals[partial(q)] = queries[q].finish(dim);
  }

  const Problem& problem_;
  const Buffers& buffers_;
  const Slot& slot_;
  int kv_head_;
  int span_;
  int first_query_;
  int queries_;
  int first_key_;
  int end_key_;
};

// Averages the spans' partial results for one head, each weighted by its softmax denominator.
void merge_spans(const Problem& problem, const Buffers& buffers, const Slot& slot, int head) {
  const int dim = problem.value_dim;
  float shares[kMaxSpans] = {};
  for (int s = 0; s < slot.spans; ++s) {
    shares[s] = buffers.log_totals[partial_index(problem, slot.index, s, head)];
  }
  const float peak = *std::max_element(shares, shares + slot.spans);
  float total = 0;
  for (int s = 0; s < slot.spans; ++s) {
    shares[s] = std::exp2(shares[s] - peak);
    total += shares[s];
  }
  float* out = problem.out + (int64_t{slot.first_token} * problem.heads + head) * dim;
  for_vectors(dim, [&](int d, int n) FDVL_INLINE_LAMBDA {
    Vec sum = {};
    for (int s = 0; s < slot.spans; ++s) {
      const float* partial = buffers.partials + partial_index(problem, slot.index, s, head) * dim;
      sum = fma(splat(shares[s]), load(partial + d, n), sum);
    }
    store(out + d, sum / total, n);
  });
}

void attend(Problem problem, const FdvlContext& context) {
  problem.use_int16 = context.use_int16;
  const FdvlStep& step = problem.step;
  Workspace workspace(context.workspace);
  const Buffers buffers(workspace, problem, context.threads);
  int tasks = 0;
  for (int s = 0; s < step.slots; ++s) {
    const Slot slot(problem, s);
    tasks += problem.kv_heads * slot.spans * slot.query_groups;
    buffers.task_ends[s] = tasks;
  }
  parallel_for(context.threads, tasks, [&](int task, int thread) {
    const GroupTask own = locate_task(buffers.task_ends, step.slots, task);
    const Slot slot(problem, own.group);
    with_type(problem.cache_dtype,
              [&](auto type) { Task<decltype(type)>(problem, buffers, slot, own.index).run(thread); });
  });

  // A second pass zeroes the padding and merges the spans.
  const int width = problem.heads * problem.value_dim;
  parallel_rows(context.threads, step.tokens, width, [&](int token, int) {
    const int s = place_of(step, token).slot;
    if (s < 0) {
      std::fill_n(problem.out + int64_t{token} * width, width, 0.f);
      return;
    }
    const Slot slot(problem, s);
    if (slot.spans <= 1) return;
    for (int head = 0; head < problem.heads; ++head) merge_spans(problem, buffers, slot, head);
  });
}

Problem describe(const FdvlPagedAttention& args) {
  Problem problem{};
  problem.query = static_cast<const float*>(args.query);
  problem.keys = args.key_cache;
  problem.values = args.value_cache;
  problem.out = static_cast<float*>(args.out);
  problem.step = args.step;
  problem.cache_dtype = args.cache_dtype;
  problem.heads = args.heads;
  problem.kv_heads = args.kv_heads;
  problem.key_dim = args.head_dim;
  problem.value_dim = args.head_dim;
  problem.scale = args.scale;
  return problem;
}

Problem describe(const FdvlMlaAttention& args) {
  Problem problem{};
  problem.query = static_cast<const float*>(args.query);
  problem.keys = args.cache;
  problem.values = nullptr;
  problem.out = static_cast<float*>(args.out);
  problem.step = args.step;
  problem.cache_dtype = args.cache_dtype;
  problem.heads = args.heads;
  problem.kv_heads = 1;
  problem.key_dim = args.rank + args.rope_dim;
  problem.value_dim = args.rank;
  problem.scale = args.scale;
  return problem;
}

}  // namespace

size_t fdvl_cpu_paged_attention_workspace(const FdvlPagedAttention* args, int32_t threads) {
  return workspace_bytes<Buffers>(describe(*args), threads);
}

FdvlStatus fdvl_cpu_paged_attention(const FdvlPagedAttention* args, const FdvlContext* context) {
  if (args->dtype != FDVL_FLOAT32) return FDVL_UNSUPPORTED;
  attend(describe(*args), *context);
  return FDVL_OK;
}

size_t fdvl_cpu_mla_attention_workspace(const FdvlMlaAttention* args, int32_t threads) {
  return workspace_bytes<Buffers>(describe(*args), threads);
}

FdvlStatus fdvl_cpu_mla_attention(const FdvlMlaAttention* args, const FdvlContext* context) {
  if (args->dtype != FDVL_FLOAT32) return FDVL_UNSUPPORTED;
  attend(describe(*args), *context);
  return FDVL_OK;
}
