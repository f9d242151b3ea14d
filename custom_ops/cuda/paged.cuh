// What paged attention and MLA share. Each is three launches over the same step:
//   prefill  slots with several tokens, in tiles of queries;
//   decode   slots with one token, split over spans of keys so that short batches fill the GPU;
//   merge    joins the spans' results, and zeroes the padding.
#pragma once

#include <algorithm>

#include "flash.cuh"

namespace fdvl::cuda {

constexpr int kMaxSpans = 4 * kWarp;  // about one for each multiprocessor

struct Paged {
  const void* query;
  const void* keys;
  const void* values;
  void* out;
  FdvlStep step;
  int heads, kv_heads, key_dim, value_dim;
  float scale;    // times log2(e)
  int span_unit;  // the keys that the decode kernel takes at a time
  int max_spans = 0;
  float* log_totals = nullptr;  // [decoders, heads, max_spans]
  float* partials = nullptr;    // [decoders, heads, max_spans, value_dim]

  FDVL_ANYWHERE int group() const { return heads / kv_heads; }

  // Decoding slots are numbered by slot or by token, whichever there are fewer of.
  FDVL_ANYWHERE int decoders() const { return step.tokens < step.slots ? step.tokens : step.slots; }

  FDVL_DEVICE int64_t partial(int slot, int head, int span) const {
    const int64_t decoder = step.tokens < step.slots ? step.cu_seqlens_q[slot] : slot;
    return (decoder * heads + head) * max_spans + span;
  }

  FDVL_DEVICE int span_length(int keys_seen) const {
    return span_unit * max(1, divide_up(divide_up(keys_seen, span_unit), max_spans));
  }

  // Chooses the spans from what the host knows, and takes their arrays.
  void plan(Workspace& workspace) {
    // Several rounds of blocks, so that the last costs little. But MLA's results are as large as 30 keys.
    const int wanted_blocks = kMultiprocessors * (values ? 16 : decoders() > 8 ? 4 : 2);
    const int most = std::clamp(step.max_blocks * (kBlock / span_unit), 1, kMaxSpans);
    max_spans = std::clamp(wanted_blocks / std::max(decoders() * kv_heads, 1), 1, most);
    const size_t results = size_t{1} * decoders() * heads * max_spans;
    log_totals = workspace.take<float>(results);
    partials = workspace.take<float>(results * value_dim);
  }

  size_t workspace_bytes() {
    Workspace counter;
    plan(counter);
    return counter.used();
  }

  FDVL_ANYWHERE Tiling tiling(int rows_per_tile) const { return {step.cu_seqlens_q, group(), rows_per_tile}; }
};

// Some queries of one slot and key head, and the keys that they see. Rows count (token, head of the group).
template <class T>
struct PagedWork {
  const Paged& problem;
  int slot, kv_head, first_row, rows, cached, first_key, end_key;
  int dim, value_dim;

  // The block's tile in a grid of (tiles, kv_heads). Late tiles see the most keys, so they go first.
  static FDVL_DEVICE PagedWork prefill(const Paged& problem, int rows_per_tile) {
    const Tiling tiling = problem.tiling(rows_per_tile);
    const int tile = static_cast<int>(gridDim.x - 1 - blockIdx.x);
    const int slot = tiling.sequence_of(tile, problem.step.slots);
    const int tokens = problem.step.seq_lens_this_time[slot], cached = problem.step.seq_lens_decoder[slot];
    const int first_row = (tile - tiling.first_tile(slot)) * rows_per_tile;
    const int rows =
        tokens > 1 && first_row >= 0 ? min(rows_per_tile, tokens * problem.group() - first_row) : 0;
    const int end_key = cached + (first_row + rows - 1) / problem.group() + 1;
    return {problem,
            slot,
            static_cast<int>(blockIdx.y),
            first_row,
            rows,
            cached,
            0,
            end_key,
            problem.key_dim,
            problem.value_dim};
  }

  // The block's span in a grid of (kv_heads * tiles of the group, spans, slots).
  static FDVL_DEVICE PagedWork decode(const Paged& problem, int rows_per_tile) {
    const int slot = static_cast<int>(blockIdx.z), tile = static_cast<int>(blockIdx.x);
    const int cached = problem.step.seq_lens_decoder[slot], length = problem.span_length(cached + 1);
    const int first_key = static_cast<int>(blockIdx.y) * length,
              first_row = tile / problem.kv_heads * rows_per_tile;
    const bool busy = problem.step.seq_lens_this_time[slot] == 1 && first_key <= cached;
    return {problem,
            slot,
            tile % problem.kv_heads,
            first_row,
            busy ? min(rows_per_tile, problem.group() - first_row) : 0,
            cached,
            first_key,
            min(first_key + length, cached + 1),
            problem.key_dim,
            problem.value_dim};
  }

  FDVL_DEVICE int token(int r) const { return (first_row + r) / problem.group(); }
  FDVL_DEVICE int head(int r) const { return kv_head * problem.group() + (first_row + r) % problem.group(); }
  FDVL_DEVICE int horizon(int r) const { return min(cached + token(r) + 1, end_key); }

  FDVL_DEVICE int64_t index(int r) const {
    return int64_t{problem.step.cu_seqlens_q[slot] + token(r)} * problem.heads + head(r);
  }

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
  return dim3(step.tokens > 1 ? problem.tiling(rows_per_tile).tiles(step.tokens, step.slots) : 0,
              problem.kv_heads);
}

inline dim3 decode_grid(const Paged& problem, int rows_per_tile) {
  return dim3(problem.kv_heads * divide_up(problem.group(), rows_per_tile), problem.max_spans,
              problem.step.slots);
}

constexpr int kMergeWarps = 8, kMergeColumns = 4 * kWarp;

// Grid: tokens, then the pieces of kMergeColumns of all heads. `Team` warps share a piece's spans.
template <class T, int Team>
__global__ void __launch_bounds__(kMergeWarps* kWarp) merge_spans(Paged problem) {
  const int token = static_cast<int>(blockIdx.x), slot = slot_of(problem.step, token),
            dim = problem.value_dim;
  const int piece = (static_cast<int>(blockIdx.y) * kMergeWarps + warp_index()) / Team;
  const int head = piece / divide_up(dim, kMergeColumns);
  const int column = piece % divide_up(dim, kMergeColumns) * kMergeColumns + 4 * lane_index();
  if (head >= problem.heads || (slot >= 0 && problem.step.seq_lens_this_time[slot] > 1)) return;
  const int keys = slot < 0 ? 0 : problem.step.seq_lens_decoder[slot] + 1;
  const int spans = divide_up(keys, problem.span_length(keys));
  const int64_t first = slot < 0 ? 0 : problem.partial(slot, head, 0);

  const float* log_totals = problem.log_totals + first;
  float peak = kNoPeak, total = 0;
  for (int span = lane_index(); span < spans; span += kWarp) peak = fmaxf(peak, log_totals[span]);
  peak = warp_max(peak);
  for (int span = lane_index(); span < spans; span += kWarp) total += fast_exp2(log_totals[span] - peak);
  total = warp_sum(total);

  float4 sum = {0, 0, 0, 0};
  const auto add = [&](float share, float4 part) {
    sum = {sum.x + share * part.x, sum.y + share * part.y, sum.z + share * part.z, sum.w + share * part.w};
  };
  if (column < dim) {
    FDVL_UNROLL_8 for (int span = warp_index() % Team; span < spans; span += Team) {
      add(fast_divide(fast_exp2(log_totals[span] - peak), total),
          *reinterpret_cast<const float4*>(problem.partials + (first + span) * dim + column));
    }
  }
  if constexpr (Team > 1) {
    static_assert(Team == kMergeWarps, "all warps must reach the barrier");
    float4* sums = reinterpret_cast<float4*>(shared_memory());
    sums[thread_index()] = sum;
    sync_block();
    if (warp_index() > 0) return;
    FDVL_UNROLL for (int warp = 1; warp < Team; ++warp) add(1, sums[warp * kWarp + lane_index()]);
  }
  if (column >= dim) return;
  T* out = static_cast<T*>(problem.out) + (int64_t{token} * problem.heads + head) * dim + column;
  store_pair(out, sum.x, sum.y);
  store_pair(out + 2, sum.z, sum.w);
}

// A few tokens have many spans, and too few pieces to fill the GPU with a warp for each.
template <class T>
FdvlStatus launch_merge(const Paged& problem, void* stream) {
  constexpr int kThreads = kMergeWarps * kWarp;
  const int tokens = problem.step.tokens,
            pieces = problem.heads * divide_up(problem.value_dim, kMergeColumns);
  return tokens <= 16 ? launch(merge_spans<T, kMergeWarps>, dim3(tokens, pieces), kThreads,
                               kThreads * int{sizeof(float4)}, stream, problem)
                      : launch(merge_spans<T, 1>, dim3(tokens, divide_up(pieces, kMergeWarps)), kThreads, 0,
                               stream, problem);
}

inline bool takes(const Paged& problem) {
  return aligned(problem.query, problem.keys, problem.values, problem.out) && problem.scale > 0 &&
         problem.step.slots <= 65535;
}

}  // namespace fdvl::cuda
