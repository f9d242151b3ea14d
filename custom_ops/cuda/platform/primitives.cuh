// Wraps all that the kernels need of CUDA beyond the language. The tests replace this folder with an
// emulator, so nothing else may use PTX, intrinsics, the runtime or static shared memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "fdvl_ops.h"

#define FDVL_DEVICE __device__ __forceinline__
#define FDVL_UNROLL _Pragma("unroll")
#define FDVL_UNROLL_8 _Pragma("unroll 8")
#define FDVL_NO_UNROLL _Pragma("unroll 1")

namespace fdvl::cuda {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// A register holds two 16-bit values, the first in the low half. Packing rounds to nearest even.
// The unnamed first argument of `pack`, `unpack` and `mma` only selects the 16-bit type.
FDVL_DEVICE uint32_t pack(BFloat16, float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

FDVL_DEVICE uint32_t pack(Float16, float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

FDVL_DEVICE float2 unpack(BFloat16, uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

FDVL_DEVICE float2 unpack(Float16, uint32_t pair) { return __half22float2(reinterpret_cast<__half2&>(pair)); }

// Builds a float from the bytes of `low`, numbered 0 to 3, and of `high`, numbered 4 to 7. Nibble i of
// `selector` is the number of the result's byte i.
FDVL_DEVICE float float_of_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __uint_as_float(__byte_perm(low, high, selector));
}

FDVL_DEVICE float float_of_bits(int bits) { return __int_as_float(bits); }
FDVL_DEVICE int bits_of(float value) { return __float_as_int(value); }

// `by` must be below 2^126.
FDVL_DEVICE float fast_divide(float x, float by) { return __fdividef(x, by); }

FDVL_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Returns the block's dynamic shared memory, aligned to 16 bytes.
FDVL_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

FDVL_DEVICE void sync_block() { __syncthreads(); }
FDVL_DEVICE int atomic_add(int* counter, int amount) { return atomicAdd(counter, amount); }

constexpr unsigned kAllLanes = 0xffffffff;

// From here on, all 32 lanes of a warp must make each call together.
FDVL_DEVICE void sync_warp() { __syncwarp(); }
FDVL_DEVICE float shuffle_xor(float value, int mask) { return __shfl_xor_sync(kAllLanes, value, mask); }
FDVL_DEVICE int shuffle_xor(int value, int mask) { return __shfl_xor_sync(kAllLanes, value, mask); }

FDVL_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Loads four 8 x 8 matrices. `row` is 16 bytes of shared memory: row lane % 8 of matrix lane / 8.
FDVL_DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

FDVL_DEVICE void load_matrices_transposed(uint32_t (&to)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(shared_address(row))
               : "memory");
}

// `mma` adds the product of a 16 x 16 and a 16 x 8 operand to float32 sums, on the tensor cores.
#define FDVL_DEFINE_MMA(Type, name)                                                                \
  FDVL_DEVICE void mma(Type, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." name "." name                                     \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                           \
  }
FDVL_DEFINE_MMA(BFloat16, "bf16")
FDVL_DEFINE_MMA(Float16, "f16")
#undef FDVL_DEFINE_MMA

// The next four functions need not be called by a whole warp together.
//
// Starts to copy 16 aligned bytes from global to shared memory. If not `valid`, it reads nothing and writes
// zeros. The bytes may land at any time until they are waited for.
FDVL_DEVICE void copy_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

// Does the same for 4 aligned bytes.
FDVL_DEVICE void copy_word_async(void* to, const void* from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 4 : 0)
               : "memory");
}

// Makes one group of the copies that this thread has started since its last commit.
FDVL_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the latest `Pending` committed groups of this thread are unfinished.
template <int Pending>
FDVL_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

inline thread_local cudaError_t last_error = cudaSuccess;

inline const char* last_error_text() { return cudaGetErrorString(last_error); }

// Turns a CUDA result into a status, and keeps it for `last_error_text`.
inline FdvlStatus status_of(cudaError_t error) {
  last_error = error;
  return error == cudaSuccess ? FDVL_OK : FDVL_LAUNCH_FAILED;
}

inline FdvlStatus use_device(int device) { return status_of(cudaSetDevice(device)); }

// Asking for a kernel's attributes makes the driver load its code, without a launch.
template <class Parameters>
FdvlStatus load_kernel(void (*kernel)(Parameters)) {
  cudaFuncAttributes attributes;
  return status_of(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)));
}

// Makes a CUDA graph of the kernels that calls(stream) launches on a new stream.
template <class Calls>
FdvlStatus capture(Calls calls, void** graph) {
  cudaStream_t stream;
  FdvlStatus status = status_of(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  if (status != FDVL_OK) return status;
  cudaGraph_t nodes = nullptr;
  status = status_of(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  if (status == FDVL_OK) {
    status = calls(stream);
    const cudaError_t ended = cudaStreamEndCapture(stream, &nodes);
    if (status == FDVL_OK) status = status_of(ended);
  }
  if (status == FDVL_OK) {
    status = status_of(cudaGraphInstantiateWithFlags(reinterpret_cast<cudaGraphExec_t*>(graph), nodes, 0));
  }
  if (nodes) cudaGraphDestroy(nodes);
  cudaStreamDestroy(stream);
  return status;
}

inline FdvlStatus replay(void* graph, void* stream) {
  return status_of(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph), static_cast<cudaStream_t>(stream)));
}

inline void free_graph(void* graph) { cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(graph)); }

// Queues a copy on the stream. A source in pageable host memory has been read by the time that this returns.
inline FdvlStatus copy_memory(void* to, const void* from, size_t bytes, void* stream) {
  return status_of(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)));
}

inline FdvlStatus wait_for(void* stream) {
  return status_of(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
}

// A kernel must opt in to more dynamic shared memory than this.
constexpr int kDefaultMaxSharedBytes = 48 * 1024;

// Blocks are one-dimensional, of whole warps. An empty grid launches nothing.
template <class Parameters>
FdvlStatus launch(void (*kernel)(Parameters), dim3 grid, int threads, int shared_bytes, void* stream,
                  Parameters parameters) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return FDVL_OK;
  const void* function = reinterpret_cast<const void*>(kernel);
  if (shared_bytes > kDefaultMaxSharedBytes) {
    const FdvlStatus status =
        status_of(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    if (status != FDVL_OK) return status;
  }
  void* arguments[] = {&parameters};
  return status_of(
      cudaLaunchKernel(function, grid, threads, arguments, shared_bytes, static_cast<cudaStream_t>(stream)));
}

}  // namespace fdvl::cuda
