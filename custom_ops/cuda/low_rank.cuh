// Computes the first half of LoRA updates: each pick's row times its adapter's `down` factor.
// `finish_chunk` in gemm.cuh multiplies the result by `up`.
//
// Method: A block computes a strip of FDVL_RANK_STEP ranks for one pick. Each pair of threads walks down the
//         depth with one row of the strip at a time. Their sums are added in each warp, then across warps.
// Shapes: x [picks / picks_per_row, in], down [adapters, groups, parts, strips, in, FDVL_RANK_STEP],
//         shrunk [picks, parts, rank].
// Layout: The grid is (picks, the strips of all parts). A block has kShrinkThreads threads.
//         Shared memory holds float32 sums [warps, FDVL_RANK_STEP].
#pragma once

#include "gemm.cuh"

namespace fdvl::cuda {

constexpr int kShrinkThreads = 256;
constexpr int kShrinkWarps = kShrinkThreads / kWarpSize;
constexpr int kShrinkBytes = kShrinkWarps * FDVL_RANK_STEP * int{sizeof(float)};

template <class T>
__global__ void __launch_bounds__(kShrinkThreads) shrink(Gemm gemm) {
  static_assert(FDVL_RANK_STEP == 2 * kChunk);
  const FdvlLowRank& factors = gemm.low_rank;
  const int pick = static_cast<int>(blockIdx.x);
  const int first = static_cast<int>(blockIdx.y) * FDVL_RANK_STEP;
  const int adapter = gemm.adapter_of(pick);
  const int depth = gemm.weights.in;
  const int half = thread_index() % 2 * kChunk;  // The thread has this half of the strip.
  if (adapter < 0 || first % factors.rank >= factors.ranks[adapter]) return;

  const int64_t width = factors.parts * factors.rank;
  const T* x = static_cast<const T*>(gemm.x) + int64_t{pick / gemm.picks_per_row} * depth;
  const T* down = static_cast<const T*>(factors.down) + (gemm.factors_of(pick) * width + first) * depth;
  ChunkSums sums = {};
  FDVL_UNROLL_8 for (int k = thread_index() / 2; k < depth; k += kShrinkThreads / 2) {
    ChunkSums weights;
    widen<T>(load_chunk(down + int64_t{k} * FDVL_RANK_STEP + half), weights);
    const float value = unpack(T{}, x[k].bits).x;
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) sums[i] += value * weights[i];
  }

  // The shuffles leave out mask 1, since even and odd lanes have different ranks.
  FDVL_UNROLL for (float& sum : sums) {
    FDVL_UNROLL for (int mask = kWarpSize / 2; mask > 1; mask /= 2) sum += shuffle_xor(sum, mask);
  }
  float* warp_sums = reinterpret_cast<float*>(shared_memory());
  if (lane_index() < 2) store_floats(warp_sums + warp_index() * FDVL_RANK_STEP + half, sums);
  sync_block();
  if (thread_index() >= 2) return;
  ChunkSums total = {};
  FDVL_UNROLL for (int warp = 0; warp < kShrinkWarps; ++warp) {
    add_floats(total, warp_sums + warp * FDVL_RANK_STEP + half);
  }
  store_floats(gemm.shrunk + pick * width + first + half, total);
}

template <class T>
FdvlStatus launch_shrink(const Gemm& gemm, void* stream) {
  const dim3 grid(gemm.picks, gemm.low_rank.parts * gemm.low_rank.rank / FDVL_RANK_STEP);
  return launch(shrink<T>, grid, kShrinkThreads, kShrinkBytes, stream, gemm);
}

}  // namespace fdvl::cuda
