// The first half of adapters' updates: each pick's row times `down`. `finish_chunk` does the second.
#pragma once

#include "gemm.cuh"

namespace fdvl::cuda {

constexpr int kShrinkThreads = 256, kShrinkWarps = kShrinkThreads / kWarp;

// Grid: picks, and the strips of all parts. A pair of threads has a strip's row of `down`.
template <class T>
__global__ void __launch_bounds__(kShrinkThreads) shrink(Gemm gemm) {
  static_assert(FDVL_RANK_STEP == 2 * kChunk);
  const FdvlLowRank& factors = gemm.low_rank;
  const int pick = static_cast<int>(blockIdx.x), first = static_cast<int>(blockIdx.y) * FDVL_RANK_STEP;
  const int adapter = gemm.adapter_of(pick), depth = gemm.weights.in, half = thread_index() % 2 * kChunk;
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
  FDVL_UNROLL for (float& sum : sums) {
    FDVL_UNROLL for (int mask = kWarp / 2; mask > 1; mask /= 2) sum += shuffle_xor(sum, mask);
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
  return launch(shrink<T>, grid, kShrinkThreads, kShrinkWarps * FDVL_RANK_STEP * int{sizeof(float)}, stream,
                gemm);
}

}  // namespace fdvl::cuda
