// Adds a residual and applies RMSNorm, or LayerNorm if there is a bias.
//
// Method: A row is read once and stays in registers. The block sums it for the mean (LayerNorm only), and
//         then sums its squares. The norm is that of x + residual after rounding to 16 bits.
// Shapes: x, residual, sum and out are [rows, width]. weight and bias are [width].
// Layout: The grid is (rows). A block has kThreads threads, each with up to kChunksPerThread chunks.
//         Shared memory holds one float per warp for each of the two sums.
#include "common.cuh"

namespace fdvl::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kChunksPerThread = FDVL_CUDA_MAX_NORM_WIDTH / kThreads / kChunk;
constexpr int kSharedBytes = 2 * kWarps * int{sizeof(float)};

// Returns the sum over all threads. `scratch` has a place per warp, and serves one call only.
FDVL_DEVICE float block_sum(float value, float* scratch) {
  value = warp_sum(value);
  if (lane_index() == 0) scratch[warp_index()] = value;
  sync_block();
  return warp_sum<kWarps>(scratch[lane_index() % kWarps]);
}

template <class T>
__global__ void __launch_bounds__(kThreads) norm(FdvlNorm args) {
  const int64_t row = int64_t{blockIdx.x} * args.width;
  float values[kChunksPerThread][kChunk];
  const auto for_chunks = [&](auto body) {
    FDVL_UNROLL for (int c = 0; c < kChunksPerThread; ++c) {
      const int column = (c * kThreads + thread_index()) * kChunk;
      if (column < args.width) body(values[c], column);
    }
  };

  float total = 0;
  for_chunks([&](float (&x)[kChunk], int column) {
    widen<T>(load_chunk(static_cast<const T*>(args.x) + row + column), x);
    if (args.residual) {
      float residual[kChunk];
      widen<T>(load_chunk(static_cast<const T*>(args.residual) + row + column), residual);
      FDVL_UNROLL for (int i = 0; i < kChunk; ++i) x[i] += residual[i];
      const uint4 rounded = narrow<T>(x);
      store_chunk(static_cast<T*>(args.sum) + row + column, rounded);
      widen<T>(rounded, x);
    }
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) total += x[i];
  });

  float* scratch = reinterpret_cast<float*>(shared_memory());
  const float width = static_cast<float>(args.width);
  const float mean = args.bias ? block_sum(total, scratch) / width : 0;
  float squares = 0;
  for_chunks([&](float (&x)[kChunk], int) {
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) {
      x[i] -= mean;
      squares += x[i] * x[i];
    }
  });

  const float variance = block_sum(squares, scratch + kWarps) / width;
  const float scale = 1 / sqrtf(variance + args.epsilon);
  for_chunks([&](float (&x)[kChunk], int column) {
    FDVL_UNROLL for (int i = 0; i < kChunk; i += 4) {
      const float4 w = *reinterpret_cast<const float4*>(args.weight + column + i);
      const float4 b =
          args.bias ? *reinterpret_cast<const float4*>(args.bias + column + i) : float4{0, 0, 0, 0};
      x[i] = x[i] * scale * w.x + b.x;
      x[i + 1] = x[i + 1] * scale * w.y + b.y;
      x[i + 2] = x[i + 2] * scale * w.z + b.z;
      x[i + 3] = x[i + 3] * scale * w.w + b.w;
    }
    store_chunk(static_cast<T*>(args.out) + row + column, narrow<T>(x));
  });
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_norm_workspace(const FdvlNorm*, int32_t) { return 0; }

FdvlStatus fdvl_cuda_norm(const FdvlNorm* args, const FdvlContext* context) {
  if (args->width % kChunk || args->width > FDVL_CUDA_MAX_NORM_WIDTH) return FDVL_UNSUPPORTED;
  if (!aligned(args->x, args->residual, args->weight, args->bias, args->out)) return FDVL_UNSUPPORTED;
  if (args->residual && !aligned(args->sum)) return FDVL_UNSUPPORTED;
  return with_type(args->dtype, [&](auto type) {
    return launch(norm<decltype(type)>, dim3(args->rows), kThreads, kSharedBytes, context->stream, *args);
  });
}
