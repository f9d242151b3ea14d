// Implements attention on MLA's latent cache, for any number of heads, in decode and for a few new tokens.
//
// Method: Three kernels run, as paged.cuh describes, and `attend` serves as both prefill and decode.
//         A cached row is every head's key, and its first kRank entries are the value. A strip of 16 queries
//         is too wide for one warp's registers, so four warps share it by columns. Each scores a quarter of
//         the keys' width. They add those scores up, and each then takes a quarter of the values' width.
// Shapes: query [tokens, heads, kWidth], cache [blocks, 1, kCacheBlock, kWidth], out [tokens, heads, kRank].
// Layout: The grid is (tiles of queries) in prefill, and (tiles of heads, spans, slots) in decode. A block
//         has kShares warps for each of its one or two strips. Shared memory holds two stages of kKeys cached
//         rows, and then each warp's partial scores [16, kKeys].
#include "paged.cuh"

namespace fdvl::cuda {
namespace {

constexpr int kRank = FDVL_CUDA_LATENT_RANK;
constexpr int kRope = FDVL_CUDA_LATENT_ROPE_DIM;
constexpr int kWidth = kRank + kRope;
constexpr int kStages = 2;
constexpr int kKeys = 32;   // Two stages of this many keys fit the 99 KiB that every supported GPU has.
constexpr int kShares = 4;  // warps per strip
constexpr int kKeyShare = kWidth / kShares;   // columns per warp
constexpr int kValueShare = kRank / kShares;  // columns per warp

template <int Strips>
constexpr int kThreads = Strips * kShares * kWarpSize;

template <class T, int Strips>
constexpr int kBytes = SharedTile<T, kWidth>::bytes(kStages * kKeys) +
                       Strips * kShares * kStripRows * kKeys * int{sizeof(float)};

// Gives each warp of a strip the sum of their scores, added in the same order.
FDVL_DEVICE void add_shares(Sums<1, kKeys>& scores, float4* exchange) {
  constexpr int kTiles = kKeys / kMmaColumns;
  const auto place = [&](int warp, int tile) {
    return exchange + (warp * kTiles + tile) * kWarpSize + lane_index();
  };
  FDVL_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
    const float (&own)[4] = scores.values[0][tile];
    *place(warp_index(), tile) = {own[0], own[1], own[2], own[3]};
  }
  sync_block();
  const int first_warp = warp_index() / kShares * kShares;
  scores = {};
  FDVL_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
    FDVL_UNROLL for (int share = 0; share < kShares; ++share) {
      const float4 part = *place(first_warp + share, tile);
      float (&sums)[4] = scores.values[0][tile];
      sums[0] += part.x;
      sums[1] += part.y;
      sums[2] += part.z;
      sums[3] += part.w;
    }
  }
}

template <class T, int Strips, bool Decoding>
__global__ void __launch_bounds__(kThreads<Strips>) attend(Paged problem) {
  constexpr int kRows = kStripRows * Strips;
  const auto work = Decoding ? PagedWork<T>::decode(problem, kRows) : PagedWork<T>::prefill(problem, kRows);
  if (work.rows <= 0) return;
  const SharedTile<T, kWidth> stages{reinterpret_cast<T*>(shared_memory())};
  const auto stage = [&](int first) { return stages.from(first / kKeys % kStages * kKeys); };
  const auto fetch = [&](int first) {
    const int count = work.end_key - first;
    if (count > 0) {
      stage(first).template fill<kKeys, kThreads<Strips>>(count, kWidth, work.keys(first));
    }
    commit_copies();
  };
  const int share = warp_index() % kShares;
  const int first_row = warp_index() / kShares * kStripRows;

  fetch(work.first_key);
  uint32_t queries[kKeyShare / kMmaDepth][1][4];
  load_queries(queries, kKeyShare, [&](int r) {
    return first_row + r < work.rows ? work.query(first_row + r) + share * kKeyShare : nullptr;
  });
  OnlineSoftmax<1, kValueShare> softmax;
  const int min_visible = work.visible_keys(0);  // Every row sees this many keys.
  for (int first = work.first_key; first < work.end_key; first += kKeys) {
    fetch(first + kKeys);
    wait_for_copies<1>();
    sync_block();
    const auto keys = stage(first).from(0, share * kKeyShare);
    Sums<1, kKeys> scores = {};
    FDVL_UNROLL for (int i = 0; i < kKeyShare / kMmaDepth; ++i) {
      scores.template add_product<T>(queries[i], [&](uint32_t (&to)[4], int key) {
        keys.load_right_transposed(to, kMmaDepth * i, key);
      });
    }
    add_shares(scores, reinterpret_cast<float4*>(stages.at(kStages * kKeys, 0)));
    if (first + kKeys > min_visible)
      mask(scores, first, [&](int r) { return work.visible_keys(first_row + r); });
    const auto values = stage(first).from(0, share * kValueShare);
    softmax.add(scores, problem.scale, values);
    sync_block();
  }

  // Decode writes its span's result for the merge. Prefill writes the output itself.
  softmax.finish();
  int64_t out_rows[2];
  FDVL_UNROLL for (int i = 0; i < 2; ++i) {
    const int row = first_row + 8 * i + fragment_row();
    out_rows[i] = Decoding ? work.partial(row) : work.index(row);
  }
  softmax.out.for_pairs([&](int i, int row, int column, float left, float right) {
    if (first_row + row >= work.rows) return;
    const int64_t offset = out_rows[i] * kRank + share * kValueShare + column;
    if constexpr (Decoding) {
      *reinterpret_cast<float2*>(problem.partials + offset) = {left, right};
      if (share == 0 && column == 0) problem.lse[out_rows[i]] = softmax.log_sum_exp(i);
    } else {
      store_pair(static_cast<T*>(problem.out) + offset, left, right);
    }
  });
}

template <class T, int Strips, bool Decoding>
FdvlStatus launch_attend(const Paged& problem, void* stream) {
  constexpr int kRows = kStripRows * Strips;
  const dim3 grid = Decoding ? decode_grid(problem, kRows) : prefill_grid(problem, kRows);
  return launch(attend<T, Strips, Decoding>, grid, kThreads<Strips>, kBytes<T, Strips>, stream, problem);
}

Paged describe(const FdvlMlaAttention& args) {
  Paged problem{};
  problem.query = args.query;
  problem.keys = args.cache;
  problem.values = nullptr;
  problem.out = args.out;
  problem.step = args.step;
  problem.heads = args.heads;
  problem.kv_heads = 1;
  problem.key_dim = kWidth;
  problem.value_dim = kRank;
  problem.scale = args.scale * kLog2E;
  problem.span_unit = kKeys;
  return problem;
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_mla_attention_workspace(const FdvlMlaAttention* args, int32_t) {
  return describe(*args).workspace_bytes();
}

FdvlStatus fdvl_cuda_mla_attention(const FdvlMlaAttention* args, const FdvlContext* context) {
  Paged problem = describe(*args);
  if (args->cache_dtype != args->dtype || args->rank != kRank || args->rope_dim != kRope ||
      !is_supported(problem)) {
    return FDVL_UNSUPPORTED;
  }
  fdvl::Workspace workspace(context->workspace);
  problem.plan(workspace);
  return with_type(args->dtype, [&](auto type) {
    using T = decltype(type);
    FdvlStatus status = launch_attend<T, 2, false>(problem, context->stream);
    if (status != FDVL_OK) return status;
    status = args->heads <= kStripRows ? launch_attend<T, 1, true>(problem, context->stream)
                                       : launch_attend<T, 2, true>(problem, context->stream);
    if (status != FDVL_OK) return status;
    return launch_merge<T>(problem, context->stream);
  });
}
