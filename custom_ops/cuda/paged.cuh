// Holds what paged attention and MLA share. Each is three launches over the same step:
//   prefill  takes the slots with several tokens, in tiles of queries;
//   decode   takes the slots with one token. It splits their keys into "spans" (split-KV), so that small
//            batches fill the GPU;
//   merge    joins the spans' results, and zeroes the padding. Its kernel, `merge_spans`, is here.
//
// Method: The merge weighs each span's result by its share of the softmax, which its log-sum-exp (lse) gives.
// Shapes: partials [decoders, heads, max_spans, value_dim], lse [decoders, heads, max_spans],
//         out [tokens, heads, value_dim].
// Layout: A "piece" is kMergeColumns columns of one head, four to a lane. The merge's grid is (tokens, blocks
//         of pieces), and a block has kMergeWarps warps. Each warp has its own piece, or all share one and
//         add their sums through shared memory, which then holds a float4 for each thread.
#pragma once

#include <algorithm>

#include "flash.cuh"

namespace fdvl::cuda {

constexpr int kMaxSpans = 4 * kWarpSize;  // This is about one for each multiprocessor.

// The decode grid aims at this many blocks per multiprocessor. Several rounds of blocks make the last one
// cost little. MLA gets fewer, since a span's results there are as large as 30 keys.
constexpr int kDecodeBlocks = 16;
constexpr int kMlaDecodeBlocks = 4;
constexpr int kMlaSmallBatchDecodeBlocks = 2;
constexpr int kMlaMaxSmallBatch = 8;  // decoding slots

// Describes one call of attention over the paged KV cache.
struct Paged {
  const void* query;
  const void* keys;
  const void* values;  // MLA has none, since its keys hold its values.
  void* out;
  FdvlStep step;
  int heads;
  int kv_heads;
  int key_dim;
  int value_dim;
  float scale;    // This includes log2(e).
  int span_unit;  // The decode kernel takes this many keys at a time.
  int max_spans = 0;
  float* lse = nullptr;       // [decoders, heads, max_spans]
  float* partials = nullptr;  // [decoders, heads, max_spans, value_dim]

  // Returns how many query heads share a key head.
  FDVL_ANYWHERE int group() const { return heads / kv_heads; }

  // Decoding slots are numbered by slot or by token, whichever there are fewer of.
  FDVL_ANYWHERE int decoders() const { return step.tokens < step.slots ? step.tokens : step.slots; }

  // Returns a span's index in `lse`, which is also its row in `partials`.
  FDVL_DEVICE int64_t partial(int slot, int head, int span) const {
    const int64_t decoder = step.tokens < step.slots ? step.cu_seqlens_q[slot] : slot;
    return (decoder * heads + head) * max_spans + span;
  }

  // Returns the number of keys in each span: the fewest whole `span_unit`s with which `max_spans` spans cover
  // all the keys.
  FDVL_DEVICE int span_length(int keys_seen) const {
    const int units = divide_up(keys_seen, span_unit);
    return span_unit * max(1, divide_up(units, max_spans));
  }

  int blocks_per_multiprocessor() const {
    if (values) return kDecodeBlocks;
    return decoders() > kMlaMaxSmallBatch ? kMlaDecodeBlocks : kMlaSmallBatchDecodeBlocks;
  }

  // Chooses `max_spans` without reading the lengths, which are on the device, and takes `lse` and `partials`
  // from the workspace.
  void plan(Workspace& workspace) {
    const int wanted_blocks = kMultiprocessors * blocks_per_multiprocessor();
    const int blocks_per_span = std::max(decoders() * kv_heads, 1);
    const int max_units = step.max_blocks * (kCacheBlock / span_unit);
    const int span_limit = std::clamp(max_units, 1, kMaxSpans);
    max_spans = std::clamp(wanted_blocks / blocks_per_span, 1, span_limit);
    const size_t results = size_t{1} * decoders() * heads * max_spans;
    lse = workspace.take<float>(results);
    partials = workspace.take<float>(results * value_dim);
  }

  size_t workspace_bytes() {
    Workspace counter;
    plan(counter);
    return counter.used();
  }

  FDVL_ANYWHERE Tiling tiling(int rows_per_tile) const { return {step.cu_seqlens_q, group(), rows_per_tile}; }
};

// Describes a block's work: some queries of one slot and key head, and the keys that they see.
// Rows count (token, head of the group). This is a `Work` of `flash_attention`.
template <class T>
struct PagedWork {
  const Paged& problem;
  int slot;
  int kv_head;
  int first_row;
  int rows;    // An idle block has zero or fewer.
  int cached;  // The cache held this many tokens before this step.
  int first_key;
  int end_key;
  int dim;
  int value_dim;

  // Returns the block's tile in a grid of (tiles, kv_heads). Late tiles see the most keys, so they go first.
  static FDVL_DEVICE PagedWork prefill(const Paged& problem, int rows_per_tile) {
    const Tiling tiling = problem.tiling(rows_per_tile);
    const int tile = static_cast<int>(gridDim.x - 1 - blockIdx.x);
    const int slot = tiling.sequence_of(tile, problem.step.slots);
    const int tokens = problem.step.seq_lens_this_time[slot];
    const int cached = problem.step.seq_lens_decoder[slot];
    const int first_row = (tile - tiling.first_tile(slot)) * rows_per_tile;
    const bool busy = tokens > 1 && first_row >= 0;
    const int rows = busy ? min(rows_per_tile, tokens * problem.group() - first_row) : 0;
    const int last_token = (first_row + rows - 1) / problem.group();
    const int first_key = 0;
    const int end_key = cached + last_token + 1;
    const int kv_head = static_cast<int>(blockIdx.y);
    return {problem, slot,      kv_head, first_row,       rows,
            cached,  first_key, end_key, problem.key_dim, problem.value_dim};
  }

  // Returns the block's span in a grid of (kv_heads * tiles of the group, spans, slots).
  static FDVL_DEVICE PagedWork decode(const Paged& problem, int rows_per_tile) {
    const int slot = static_cast<int>(blockIdx.z);
    const int tile = static_cast<int>(blockIdx.x);
    const int cached = problem.step.seq_lens_decoder[slot];
    const int length = problem.span_length(cached + 1);
    const int first_key = static_cast<int>(blockIdx.y) * length;
    const int first_row = tile / problem.kv_heads * rows_per_tile;
    const bool busy = problem.step.seq_lens_this_time[slot] == 1 && first_key <= cached;
    const int kv_head = tile % problem.kv_heads;
    const int rows = busy ? min(rows_per_tile, problem.group() - first_row) : 0;
    const int end_key = min(first_key + length, cached + 1);
    return {problem, slot,      kv_head, first_row,       rows,
            cached,  first_key, end_key, problem.key_dim, problem.value_dim};
  }

  FDVL_DEVICE int token(int r) const { return (first_row + r) / problem.group(); }
  FDVL_DEVICE int head(int r) const { return kv_head * problem.group() + (first_row + r) % problem.group(); }
  FDVL_DEVICE int visible_keys(int r) const { return min(cached + token(r) + 1, end_key); }

  // Returns a row's index in [tokens, heads].
  FDVL_DEVICE int64_t index(int r) const {
    return int64_t{problem.step.cu_seqlens_q[slot] + token(r)} * problem.heads + head(r);
  }

  // Returns where a key starts in the cache, in values.
  FDVL_DEVICE int64_t offset(int key) const {
    return cache_row(problem.step, slot, key, problem.kv_heads, kv_head) * dim;
  }

  FDVL_DEVICE int64_t partial(int r) const {
    return problem.partial(slot, head(r), static_cast<int>(blockIdx.y));
  }

  FDVL_DEVICE const T* query(int r) const { return static_cast<const T*>(problem.query) + index(r) * dim; }
  FDVL_DEVICE T* out(int r) const { return static_cast<T*>(problem.out) + index(r) * problem.value_dim; }

  FDVL_DEVICE Rows<T> keys(int first) const {
    return {static_cast<const T*>(problem.keys) + offset(first), dim};
  }

  FDVL_DEVICE Rows<T> values(int first) const {
    return {static_cast<const T*>(problem.values) + offset(first), dim};
  }
};

inline dim3 prefill_grid(const Paged& problem, int rows_per_tile) {
  const FdvlStep& step = problem.step;
  const unsigned tiles = step.tokens > 1 ? problem.tiling(rows_per_tile).tiles(step.tokens, step.slots) : 0;
  return dim3(tiles, problem.kv_heads);
}

inline dim3 decode_grid(const Paged& problem, int rows_per_tile) {
  const int tiles_per_group = divide_up(problem.group(), rows_per_tile);
  return dim3(problem.kv_heads * tiles_per_group, problem.max_spans, problem.step.slots);
}

constexpr int kMergeWarps = 8;
constexpr int kMergeThreads = kMergeWarps * kWarpSize;
constexpr int kMergeColumns = 4 * kWarpSize;
// Up to this many tokens, all warps of a block share one piece. Such a batch has many spans, and too
// few pieces to fill the GPU with one warp for each.
constexpr int kMaxTeamMergeTokens = 16;

// Joins the spans' results. `Team` warps share a piece's spans.
template <class T, int Team>
__global__ void __launch_bounds__(kMergeThreads) merge_spans(Paged problem) {
  const int token = static_cast<int>(blockIdx.x);
  const int slot = slot_of(problem.step, token);
  const int dim = problem.value_dim;
  const int piece = (static_cast<int>(blockIdx.y) * kMergeWarps + warp_index()) / Team;
  const int pieces_per_head = divide_up(dim, kMergeColumns);
  const int head = piece / pieces_per_head;
  const int column = piece % pieces_per_head * kMergeColumns + 4 * lane_index();
  if (head >= problem.heads) return;
  if (slot >= 0 && problem.step.seq_lens_this_time[slot] > 1) return;  // Prefill has written this token.

  // Padding has no slot and so no spans, which makes its sums zero.
  const int keys = slot < 0 ? 0 : problem.step.seq_lens_decoder[slot] + 1;
  const int spans = divide_up(keys, problem.span_length(keys));
  const int64_t first = slot < 0 ? 0 : problem.partial(slot, head, 0);

  const float* lse = problem.lse + first;
  float maximum = kInitialMax;
  for (int span = lane_index(); span < spans; span += kWarpSize) maximum = fmaxf(maximum, lse[span]);
  maximum = warp_max(maximum);
  float total = 0;
  for (int span = lane_index(); span < spans; span += kWarpSize) total += fast_exp2(lse[span] - maximum);
  total = warp_sum(total);

  float4 sum = {0, 0, 0, 0};
  const auto add = [&](float share, float4 part) {
    sum = {sum.x + share * part.x, sum.y + share * part.y, sum.z + share * part.z, sum.w + share * part.w};
  };
  if (column < dim) {
    FDVL_UNROLL_8 for (int span = warp_index() % Team; span < spans; span += Team) {
      const float share = fast_divide(fast_exp2(lse[span] - maximum), total);
      const float4 part = *reinterpret_cast<const float4*>(problem.partials + (first + span) * dim + column);
      add(share, part);
    }
  }
  if constexpr (Team > 1) {
    static_assert(Team == kMergeWarps, "all warps must reach the barrier");
    float4* sums = reinterpret_cast<float4*>(shared_memory());
    sums[thread_index()] = sum;
    sync_block();
    if (warp_index() > 0) return;
    FDVL_UNROLL for (int warp = 1; warp < Team; ++warp) add(1, sums[warp * kWarpSize + lane_index()]);
  }
  if (column >= dim) return;
  T* out = static_cast<T*>(problem.out) + (int64_t{token} * problem.heads + head) * dim + column;
  store_pair(out, sum.x, sum.y);
  store_pair(out + 2, sum.z, sum.w);
}

template <class T>
FdvlStatus launch_merge(const Paged& problem, void* stream) {
  const int tokens = problem.step.tokens;
  const int pieces = problem.heads * divide_up(problem.value_dim, kMergeColumns);
  if (tokens <= kMaxTeamMergeTokens) {
    constexpr int kSharedBytes = kMergeThreads * int{sizeof(float4)};
    return launch(merge_spans<T, kMergeWarps>, dim3(tokens, pieces), kMergeThreads, kSharedBytes, stream,
                  problem);
  }
  const dim3 grid(tokens, divide_up(pieces, kMergeWarps));
  return launch(merge_spans<T, 1>, grid, kMergeThreads, 0, stream, problem);
}

inline bool is_supported(const Paged& problem) {
  return aligned(problem.query, problem.keys, problem.values, problem.out) && problem.scale > 0 &&
         problem.step.slots <= kMaxGridYZ;
}

}  // namespace fdvl::cuda
