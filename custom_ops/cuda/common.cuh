// What all CUDA kernels share: types, warps, and finding a token's sequence.
#pragma once

#include <cmath>
#include <cstdint>

#include "fdvl_ops.h"
#include "primitives.cuh"
#include "workspace.h"

namespace fdvl::cuda {

constexpr int kWarp = 32;
constexpr int kBlock = FDVL_BLOCK_SIZE;
constexpr int kChunk = FDVL_CUDA_WIDTH_MULTIPLE;  // 16-bit values in a 16-byte access
constexpr int kMultiprocessors = 132;  // of an H100; fixed, so that results do not depend on the GPU
constexpr float kLog2E = 1.44269504089f;

FDVL_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
FDVL_DEVICE int lane_index() { return thread_index() % kWarp; }
FDVL_DEVICE int warp_index() { return thread_index() / kWarp; }

// Calls `body` with a value of the 16-bit type that `dtype` names.
template <class Body>
FdvlStatus with_type(FdvlDType dtype, Body body) {
  if (dtype == FDVL_BFLOAT16) return body(BFloat16{});
  if (dtype == FDVL_FLOAT16) return body(Float16{});
  return FDVL_UNSUPPORTED;
}

template <class... Pointers>
bool aligned(const Pointers*... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % 16 == 0) && ...);
}

template <class T>
FDVL_DEVICE float2 load_pair(const T* from) {
  return unpack(T{}, *reinterpret_cast<const uint32_t*>(from));
}

template <class T>
FDVL_DEVICE void store_pair(T* to, float low, float high) {
  *reinterpret_cast<uint32_t*>(to) = pack(T{}, low, high);
}

template <class T>
FDVL_DEVICE void widen(uint4 chunk, float (&values)[kChunk]) {
  const uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
  FDVL_UNROLL for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack(T{}, pairs[i]);
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }
}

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

// Over each aligned run of `Lanes` lanes; every lane gets the result.
template <int Lanes = kWarp>
FDVL_DEVICE float warp_sum(float value) {
  FDVL_UNROLL for (int mask = Lanes / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

template <int Lanes = kWarp>
FDVL_DEVICE float warp_max(float value) {
  FDVL_UNROLL for (int mask = Lanes / 2; mask > 0; mask /= 2) value = fmaxf(value, shuffle_xor(value, mask));
  return value;
}

// The last index below `count` whose start(index) is at most `target`, or 0. Starts ascend.
template <class Start>
FDVL_DEVICE int last_at_most(int count, int target, Start start) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (start(middle) <= target) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// The slot that owns a packed token, or -1 for padding.
FDVL_DEVICE int slot_of(const FdvlStep& step, int token) {
  if (step.slots == 0) return -1;
  const int slot = last_at_most(step.slots, token, [&](int s) { return step.cu_seqlens_q[s]; });
  const int offset = token - step.cu_seqlens_q[slot];
  return offset >= 0 && offset < step.seq_lens_this_time[slot] ? slot : -1;
}

// The row of a [blocks, kv_heads, kBlock, width] cache that holds a position of a slot.
FDVL_DEVICE int64_t cache_row(const FdvlStep& step, int slot, int position, int kv_heads, int head) {
  const int64_t block = step.block_tables[int64_t{slot} * step.max_blocks + position / kBlock];
  return (block * kv_heads + head) * kBlock + position % kBlock;
}

}  // namespace fdvl::cuda
