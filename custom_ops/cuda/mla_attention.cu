// Attention on MLA's latent cache, for any number of heads, in decode and for a few new tokens.
//
// A strip of 16 queries is too wide for one warp's registers, so four share it by columns. Each
// scores a quarter of the keys' width; they add those up, and each takes a quarter of the values.
#include "paged.cuh"

namespace fdvl::cuda {
namespace {

constexpr int kRank = FDVL_CUDA_LATENT_RANK, kRope = FDVL_CUDA_LATENT_ROPE_DIM, kWidth = kRank + kRope;
constexpr int kKeys = 32;  // at a time: two such tiles fit the 99 KiB that every supported GPU has
constexpr int kShares = 4, kKeyShare = kWidth / kShares, kValueShare = kRank / kShares;

template <class T, int Strips>
constexpr int kBytes =
    SharedTile<T, kWidth>::bytes(2 * kKeys) + Strips * kShares * 16 * kKeys * int{sizeof(float)};

// Gives each warp of a strip the sum of their scores, added in the same order.
FDVL_DEVICE void add_shares(Sums<1, kKeys>& scores, float4* exchange) {
  constexpr int kTiles = kKeys / 8;
  const auto place = [&](int warp, int tile) {
    return exchange + (warp * kTiles + tile) * kWarp + lane_index();
  };
  FDVL_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
    const float (&own)[4] = scores.values[0][tile];
    *place(warp_index(), tile) = {own[0], own[1], own[2], own[3]};
  }
  sync_block();
  scores = {};
  FDVL_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
    FDVL_UNROLL for (int share = 0; share < kShares; ++share) {
      const float4 part = *place(warp_index() / kShares * kShares + share, tile);
      float (&sums)[4] = scores.values[0][tile];
      sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
    }
  }
}

template <class T, int Strips, bool Decoding>
__global__ void __launch_bounds__(Strips * kShares * kWarp) attend(Paged problem) {
  const auto work =
      Decoding ? PagedWork<T>::decode(problem, 16 * Strips) : PagedWork<T>::prefill(problem, 16 * Strips);
  if (work.rows <= 0) return;
  const SharedTile<T, kWidth> stages{reinterpret_cast<T*>(shared_memory())};
  const auto stage = [&](int first) { return stages.from(first / kKeys % 2 * kKeys); };
  const auto fetch = [&](int first) {
    if (const int count = work.end_key - first; count > 0) {
      stage(first).template fill<kKeys, Strips * kShares * kWarp>(count, kWidth, work.keys(first));
    }
    commit_copies();
  };
  const int share = warp_index() % kShares, first_row = warp_index() / kShares * 16;

  fetch(work.first_key);
  uint32_t queries[kKeyShare / 16][1][4];
  load_queries(queries, kKeyShare, [&](int r) {
    return first_row + r < work.rows ? work.query(first_row + r) + share * kKeyShare : nullptr;
  });
  RunningSoftmax<1, kValueShare> softmax;
  const int nearest = work.horizon(0);
  for (int first = work.first_key; first < work.end_key; first += kKeys) {
    fetch(first + kKeys);
    wait_for_copies<1>();
    sync_block();
    const auto keys = stage(first).from(0, share * kKeyShare);
    Sums<1, kKeys> scores = {};
    FDVL_UNROLL for (int i = 0; i < kKeyShare / 16; ++i) {
      scores.template add_product<T>(
          queries[i], [&](uint32_t (&to)[4], int key) { keys.load_right_transposed(to, 16 * i, key); });
    }
    add_shares(scores, reinterpret_cast<float4*>(stages.at(2 * kKeys, 0)));
    if (first + kKeys > nearest) mask(scores, first, [&](int r) { return work.horizon(first_row + r); });
    softmax.add(scores, problem.scale, stage(first).from(0, share * kValueShare));
    sync_block();
  }

  softmax.finish();
  int64_t places[2];
  FDVL_UNROLL for (int i = 0; i < 2; ++i) {
    const int row = first_row + 8 * i + fragment_row();
    places[i] = Decoding ? work.partial(row) : work.index(row);
  }
  softmax.out.for_pairs([&](int i, int row, int column, float left, float right) {
    if (first_row + row >= work.rows) return;
    const int64_t offset = places[i] * kRank + share * kValueShare + column;
    if constexpr (Decoding) {
      *reinterpret_cast<float2*>(problem.partials + offset) = {left, right};
      if (share == 0 && column == 0) problem.log_totals[places[i]] = softmax.log_total(i);
    } else {
      store_pair(static_cast<T*>(problem.out) + offset, left, right);
    }
  });
}

template <class T, int Strips, bool Decoding>
FdvlStatus launch_attend(const Paged& problem, void* stream) {
  const dim3 grid = Decoding ? decode_grid(problem, 16 * Strips) : prefill_grid(problem, 16 * Strips);
  return launch(attend<T, Strips, Decoding>, grid, Strips * kShares * kWarp, kBytes<T, Strips>, stream,
                problem);
}

Paged describe(const FdvlMlaAttention& args) {
  return {args.query, args.cache,          nullptr, args.out, args.step, args.heads, 1, kWidth,
          kRank,      args.scale * kLog2E, kKeys};
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_mla_attention_workspace(const FdvlMlaAttention* args, int32_t) {
  return describe(*args).workspace_bytes();
}

FdvlStatus fdvl_cuda_mla_attention(const FdvlMlaAttention* args, const FdvlContext* context) {
  Paged problem = describe(*args);
  if (args->cache_dtype != args->dtype || args->rank != kRank || args->rope_dim != kRope || !takes(problem)) {
    return FDVL_UNSUPPORTED;
  }
  fdvl::Workspace workspace(context->workspace);
  problem.plan(workspace);
  return with_type(args->dtype, [&](auto type) {
    using T = decltype(type);
    FdvlStatus status = launch_attend<T, 2, false>(problem, context->stream);
    if (status != FDVL_OK) return status;
    status = args->heads <= 16 ? launch_attend<T, 1, true>(problem, context->stream)
                               : launch_attend<T, 2, true>(problem, context->stream);
    return status == FDVL_OK ? launch_merge<T>(problem, context->stream) : status;
  });
}
