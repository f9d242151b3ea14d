// Holds what all CUDA kernels share: 16-bit loads and stores, warp reductions, and lookups in a step.
//
// Each .cu file implements ops of fdvl_ops.h, and opens with their method, shapes and memory layout.
// The headers have the parts that several ops use:
//   tiles.cuh                                  shared-memory tiles and tensor-core fragments
//   softmax.cuh, flash.cuh, paged.cuh          attention
//   gemm.cuh, gemm_weights.cuh,
//   grouped_gemm.cuh, low_rank.cuh             matrix products
//   platform/                                  PTX, intrinsics and the CUDA runtime
//
// A "chunk" is eight 16-bit values, which one 16-byte access moves. A "pair" is two such values.
// A "block" is a thread block, unless it is called a cache block.
#pragma once

#include <cmath>
#include <cstdint>

#include "fdvl_ops.h"
#include "primitives.cuh"
#include "workspace.h"

namespace fdvl::cuda {

constexpr int kWarpSize = 32;
constexpr int kCacheBlock = FDVL_BLOCK_SIZE;      // tokens
constexpr int kChunk = FDVL_CUDA_WIDTH_MULTIPLE;  // values
constexpr int kChunkBytes = 16;
constexpr int kMaxGridYZ = 65535;  // CUDA allows this many blocks along y, and along z.
// An H100 has this many. The number is fixed, so that results do not depend on the GPU.
constexpr int kMultiprocessors = 132;
constexpr float kLog2E = 1.44269504089f;

FDVL_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
FDVL_DEVICE int lane_index() { return thread_index() % kWarpSize; }
FDVL_DEVICE int warp_index() { return thread_index() / kWarpSize; }

// Calls `body` with a value of the 16-bit type that `dtype` names.
template <class Body>
FdvlStatus with_type(FdvlDType dtype, Body body) {
  if (dtype == FDVL_BFLOAT16) return body(BFloat16{});
  if (dtype == FDVL_FLOAT16) return body(Float16{});
  return FDVL_UNSUPPORTED;
}

// Tells whether every pointer allows 16-byte accesses. A null pointer does.
template <class... Pointers>
bool aligned(const Pointers*... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % kChunkBytes == 0) && ...);
}

template <class T>
FDVL_DEVICE float2 load_pair(const T* from) {
  return unpack(T{}, *reinterpret_cast<const uint32_t*>(from));
}

template <class T>
FDVL_DEVICE void store_pair(T* to, float low, float high) {
  *reinterpret_cast<uint32_t*>(to) = pack(T{}, low, high);
}

// Converts a chunk to float32.
template <class T>
FDVL_DEVICE void widen(uint4 chunk, float (&values)[kChunk]) {
  const uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  FDVL_UNROLL for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack(T{}, pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

// Rounds float32 values to a chunk.
template <class T>
FDVL_DEVICE uint4 narrow(const float (&v)[kChunk]) {
  return {pack(T{}, v[0], v[1]), pack(T{}, v[2], v[3]), pack(T{}, v[4], v[5]), pack(T{}, v[6], v[7])};
}

template <class T>
FDVL_DEVICE uint4 load_chunk(const T* from) {
  return *reinterpret_cast<const uint4*>(from);
}

template <class T>
FDVL_DEVICE void store_chunk(T* to, uint4 chunk) {
  *reinterpret_cast<uint4*>(to) = chunk;
}

// These two reduce each aligned run of `Lanes` lanes. Every lane gets its run's result.
template <int Lanes = kWarpSize>
FDVL_DEVICE float warp_sum(float value) {
  FDVL_UNROLL for (int mask = Lanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

template <int Lanes = kWarpSize>
FDVL_DEVICE float warp_max(float value) {
  FDVL_UNROLL for (int mask = Lanes / 2; mask > 0; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

// Returns the last index below `count` whose start(index) is at most `target`, or 0. The starts must ascend.
template <class Start>
FDVL_DEVICE int last_at_most(int count, int target, Start start) {
  int low = 0;
  int high = count;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (start(middle) <= target) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// Returns the slot that owns a packed token, or -1 for padding.
FDVL_DEVICE int slot_of(const FdvlStep& step, int token) {
  if (step.slots == 0) return -1;
  const int slot = last_at_most(step.slots, token, [&](int s) { return step.cu_seqlens_q[s]; });
  const int offset = token - step.cu_seqlens_q[slot];
  return offset >= 0 && offset < step.seq_lens_this_time[slot] ? slot : -1;
}

// Returns the row of a [blocks, kv_heads, kCacheBlock, width] KV cache that holds a slot's position.
FDVL_DEVICE int64_t cache_row(const FdvlStep& step, int slot, int position, int kv_heads, int head) {
  const int64_t block = step.block_tables[int64_t{slot} * step.max_blocks + position / kCacheBlock];
  return (block * kv_heads + head) * kCacheBlock + position % kCacheBlock;
}

}  // namespace fdvl::cuda
