// Computes attention for the vision towers, over packed sequences of any lengths and with no KV cache.
//
// The input is [tokens, 3, heads, head_dim], and the output [tokens, heads, head_dim]. Sequences are done one
// after another, and a task runs flash attention for a run of one head's queries. With int16, the keys and
// values of a few heads are first rounded into [heads, blocks] of RoundedBlock, which all their tasks share.
// So the kernel holds no more than a block's scores, and a few heads' rounded keys and values.
#include "../parallel.h"
#include "../vector_math.h"
#include "int16_flash.h"

using namespace fdvl;

namespace {

constexpr size_t kRoundedBytes = 4 << 20;  // Heads are rounded together up to this size.
constexpr int kMinTasksPerThread = 8;      // This holds if there are enough strips of queries.
constexpr int kPrefetchRows = 4;           // rows by which the prefetches of queries and outputs lead

// Many queries in a task amortise reading the keys, but they and their outputs must stay in the L2 cache.
constexpr int kMaxTaskQueries = 1024;
constexpr int kMaxTaskQueryFloats = 32768;

// Returns the largest number of queries in a task.
int capacity(int head_dim) {
  return round_up(std::clamp(kMaxTaskQueryFloats / head_dim, 1, kMaxTaskQueries), kPanel);
}

struct Buffers {
  Buffers(Workspace& workspace, const FdvlVarlenAttention& args, int threads)
      : thread_bytes(flash_bytes(args.head_dim, args.head_dim, capacity(args.head_dim))),
        block_bytes(workspace_bytes<RoundedBlock>(args.head_dim, args.head_dim)),
        rounded_bytes(std::max(kRoundedBytes, block_bytes * divide_up(args.tokens, kKvBlock))),
        thread_biases(size_t{2} * args.window * capacity(args.head_dim)),
        flash(workspace.take<char>(thread_bytes * threads)),
        rounded(workspace.take<char>(rounded_bytes)),
        biases(workspace.take<float>(thread_biases * threads)) {}

  size_t thread_bytes;
  size_t block_bytes;    // of one RoundedBlock
  size_t rounded_bytes;  // enough for at least one head
  size_t thread_biases;  // floats
  char* flash;           // [threads, thread_bytes]
  char* rounded;         // [heads, blocks, block_bytes]
  float* biases;         // [threads, thread_biases]
};

// Describes `count` heads of one sequence. Its methods count heads from `first_head`, and rows from `start`.
struct Heads {
  const FdvlVarlenAttention& args;
  const Buffers& buffers;
  int start;
  int length;
  int first_head;
  int count;

  int blocks() const { return divide_up(length, kKvBlock); }
  int64_t width() const { return args.heads * args.head_dim; }
  int64_t column(int head) const { return (first_head + head) * args.head_dim; }
  const float* query(int head, int row) const {
    return static_cast<const float*>(args.qkv) + (start + row) * 3 * width() + column(head);
  }
  const float* key(int head, int row) const { return query(head, row) + width(); }
  const float* value(int head, int row) const { return key(head, row) + width(); }
  float* out(int head, int row) const {
    return static_cast<float*>(args.out) + (start + row) * width() + column(head);
  }
  int rows_from(int row) const { return std::min(kKvBlock, length - row); }

  // Returns how many keys the query in this row sees.
  int horizon(int row) const {
    return args.prefix > 0 ? std::min(length, std::max(args.prefix, row + 1)) : length;
  }

  // The first token stands for all.
  bool has_outliers(int head) const {
    const int dim = args.head_dim;
    return has_outlier(query(head, 0), dim) || has_outlier(key(head, 0), dim) ||
           has_outlier(value(head, 0), dim);
  }

  Prefetcher keys_from(int head, int row) const {
    return {key(head, row), 3 * width(), width(), args.head_dim, rows_from(row)};
  }

  RoundedBlock rounded(int head, int row) const {
    Workspace workspace(buffers.rounded + (head * blocks() + row / kKvBlock) * buffers.block_bytes);
    return {workspace, args.head_dim, args.head_dim};
  }
};

// Lets the queries take in the block of keys that starts at `row`, and prefetches the next block.
void take_block(FlashAttention& flash, const Heads& heads, int head, int row) {
  flash.attend(heads.key(head, row), heads.value(head, row), 3 * heads.width(), heads.rows_from(row), row,
               heads.keys_from(head, row + kKvBlock));
}

void take_block(Int16FlashAttention& flash, const Heads& heads, int head, int row) {
  // A rounded block is one piece of memory that begins with `key_units`. It is prefetched two runs at a time.
  constexpr int kRun = 64;  // floats
  const int fetches = int(heads.buffers.block_bytes / sizeof(float) / kRun / 2);
  const Prefetcher next{heads.rounded(head, row + kKvBlock).key_units, 2 * kRun, kRun, kRun, fetches};
  flash.attend(heads.rounded(head, row), heads.rows_from(row), row, next);
}

float dot(const float* left, const float* right, int count) {
  Vec sums = {};
  const auto add = [&](int i, int n)
                       FDVL_INLINE_LAMBDA { sums = fma(load(left + i, n), load(right + i, n), sums); };
  for_vectors(count, add);
  return sum_lanes(sums);
}

// Writes the biases of `count` queries from row `first` on, in the layout that `set_biases` takes.
void find_biases(const Heads& heads, int head, int first, int count, float* biases) {
  const FdvlVarlenAttention& args = heads.args;
  const int window = args.window;
  const int dim = args.head_dim;
  const int strip_size = 2 * window * kPanel;
  std::fill_n(biases + (count - 1) / kPanel * strip_size, strip_size, 0.f);  // for any spare lanes
  for (int i = 0; i < count; ++i) {
    const float* query = heads.query(head, first + i);
    // These are the tables' entries for a key in the first row and the first column.
    const float* row_entry = args.row_table + ((first + i) / window + window - 1) * dim;
    const float* column_entry = args.column_table + ((first + i) % window + window - 1) * dim;
    float* lane = biases + i / kPanel * strip_size + i % kPanel;
    for (int step = 0; step < window; ++step) {
      lane[step * kPanel] = kLog2E * dot(query, row_entry - step * dim, dim);
      lane[(window + step) * kPanel] = kLog2E * dot(query, column_entry - step * dim, dim);
    }
  }
}

// Computes the `count` queries of one head from row `first` on.
template <class AnyFlash>
void attend_queries(const Heads& heads, int head, int first, int count, int thread) {
  const int dim = heads.args.head_dim;
  Workspace workspace(heads.buffers.flash + thread * heads.buffers.thread_bytes);
  AnyFlash flash(workspace, dim, dim, capacity(dim));
  flash.begin(count);
  for (int i = 0; i < count; ++i) {
    prefetch_row(heads.query(head, first + i + kPrefetchRows), dim);
    flash.set_query(i, heads.query(head, first + i), heads.args.scale, heads.horizon(first + i));
  }
  if (heads.args.window) {
    float* biases = heads.buffers.biases + thread * heads.buffers.thread_biases;
    find_biases(heads, head, first, count, biases);
    flash.set_biases(biases, heads.args.window);
  }
  const int farthest = heads.horizon(first + count - 1);
  for (int row = 0; row < farthest; row += kKvBlock) take_block(flash, heads, head, row);
  for (int i = 0; i < count; ++i) {
    prefetch_row(heads.out(head, first + i + kPrefetchRows), dim);
    flash.finish(i, heads.out(head, first + i));
  }
}

// Computes all queries of the heads. With `use_int16`, their blocks must have been rounded.
void attend(const Heads& heads, bool use_int16, int threads) {
  const int length = heads.length;
  const int groups_for_cache = divide_up(length, capacity(heads.args.head_dim));
  const int groups_for_threads = divide_up(kMinTasksPerThread * threads, heads.count);
  const int min_groups = std::max(groups_for_cache, groups_for_threads);
  const int size = round_up(divide_up(length, min_groups), kPanel);
  const int groups = divide_up(length, size);
  parallel_for(threads, heads.count * groups, [&](int task, int thread) {
    const int head = task / groups;
    const int first = task % groups * size;
    const int count = std::min(size, length - first);
    if (use_int16 && !heads.has_outliers(head)) {
      attend_queries<Int16FlashAttention>(heads, head, first, count, thread);
    } else {
      attend_queries<FlashAttention>(heads, head, first, count, thread);
    }
  });
}

// Rounds the heads' keys and values. A task takes one block of all the heads, which lie side by side.
void round_blocks(const Heads& heads, int threads) {
  parallel_for(threads, heads.blocks(), [&](int block, int) {
    const int row = block * kKvBlock;
    for (int head = 0; head < heads.count; ++head) {
      // After the last head, this thread is likely to take the block that lies `threads` further on.
      const Prefetcher next = head + 1 < heads.count ? heads.keys_from(head + 1, row)
                                                     : heads.keys_from(0, row + threads * kKvBlock);
      const RoundedBlock rounded = heads.rounded(head, row);
      rounded.fill(heads.key(head, row), heads.value(head, row), 3 * heads.width(), heads.rows_from(row),
                   next);
    }
  });
}

}  // namespace

size_t fdvl_cpu_varlen_attention_workspace(const FdvlVarlenAttention* args, int32_t threads) {
  return workspace_bytes<Buffers>(*args, threads);
}

FdvlStatus fdvl_cpu_varlen_attention(const FdvlVarlenAttention* args, const FdvlContext* context) {
  if (args->dtype != FDVL_FLOAT32) return FDVL_UNSUPPORTED;
  Workspace workspace(context->workspace);
  const Buffers buffers(workspace, *args, context->threads);
  for (int sequence = 0; sequence < args->sequences; ++sequence) {
    const int start = args->cu_seqlens[sequence];
    const int length = args->cu_seqlens[sequence + 1] - start;
    if (length == 0) continue;
    Heads heads{*args, buffers, start, length, 0, args->heads};
    if (!context->use_int16) {
      attend(heads, false, context->threads);
      continue;
    }
    // The heads go in nearly equal passes, each of which fits the room for rounded blocks.
    const int max_heads = int(buffers.rounded_bytes / (heads.blocks() * buffers.block_bytes));
    const int passes = divide_up(args->heads, max_heads);
    const int step = divide_up(args->heads, passes);
    for (; heads.first_head < args->heads; heads.first_head += step) {
      heads.count = std::min(step, args->heads - heads.first_head);
      round_blocks(heads, context->threads);
      attend(heads, true, context->threads);
    }
  }
  return FDVL_OK;
}
