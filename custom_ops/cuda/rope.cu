// Applies rotary position embeddings (RoPE), and appends keys and values to the paged KV cache.
//
// Method: The threads share out a token's pairs of values, and rotate them in float32.
//           rotate_qk       rotates the halves of a tower's queries and keys in place.
//           rope_cache      rotates the halves too, and writes keys and values to the cache.
//           mla_rope_cache  rotates neighbouring values, and writes the normalised latent to the cache.
//         Padding tokens get queries of zeros, and never reach the cache.
// Shapes: cos_sin is [tokens, 2, rotated width / 2]. qkv is [tokens, 3, heads, head_dim] in a tower, and
//         [tokens, heads + 2 * kv_heads, head_dim] in a decoder.
//         A cache is [blocks, kv_heads, kCacheBlock, width].
//         MLA's latent is [tokens, rank + rope_dim], and its cache has one head of that width.
// Layout: The grid is (tokens). A block has kThreads threads and no shared memory.
#include "common.cuh"

namespace fdvl::cuda {
namespace {

constexpr int kThreads = 256;

constexpr float kFloat16Overflow = 65520;  // Smaller values round to the largest number, 65504.

// What float16 cannot hold becomes NaN, which fails its request. An infinite key could go unnoticed.
FDVL_DEVICE float checked(BFloat16, float x) { return x; }
FDVL_DEVICE float checked(Float16, float x) { return fabsf(x) < kFloat16Overflow ? x : NAN; }

template <class T>
FDVL_DEVICE void store_checked(T* to, float low, float high) {
  store_pair(to, checked(T{}, low), checked(T{}, high));
}

// Rotates entries `column` and `column + 1` of a head's first half with those of its second half.
template <class T>
FDVL_DEVICE void rotate_halves(const T* head, const float* cos_sin, int half, int column, T* out) {
  const float2 low = load_pair(head + column);
  const float2 high = load_pair(head + half + column);
  const float* cos = cos_sin + column;
  const float* sin = cos + half;
  store_checked(out + column, low.x * cos[0] - high.x * sin[0], low.y * cos[1] - high.y * sin[1]);
  store_checked(out + half + column, high.x * cos[0] + low.x * sin[0], high.y * cos[1] + low.y * sin[1]);
}

// Rotates entry `column` with its neighbour.
template <class T>
FDVL_DEVICE void rotate_pair(const T* x, const float* cos_sin, int width, int column, T* out) {
  const float2 pair = load_pair(x + column);
  const float cos = cos_sin[column / 2];
  const float sin = cos_sin[(width + column) / 2];
  store_checked(out + column, pair.x * cos - pair.y * sin, pair.y * cos + pair.x * sin);
}

// Calls body(head, column) for every even column below `width`, spread over the block's threads.
template <class Body>
FDVL_DEVICE void for_pairs(int heads, int width, Body body) {
  for (int i = 2 * thread_index(); i < heads * width; i += 2 * kThreads) body(i / width, i % width);
}

template <class T>
FDVL_DEVICE void copy_pair(const T* from, T* to) {
  *reinterpret_cast<uint32_t*>(to) = *reinterpret_cast<const uint32_t*>(from);
}

template <class T>
FDVL_DEVICE void store_zeros(T* to, int count) {
  for_pairs(1, count, [&](int, int column) { store_pair(to + column, 0, 0); });
}

// Returns a packed token's position in its sequence.
FDVL_DEVICE int position_of(const FdvlStep& step, int slot, int token) {
  return step.seq_lens_decoder[slot] + token - step.cu_seqlens_q[slot];
}

template <class T>
__global__ void __launch_bounds__(kThreads) rotate_qk(FdvlRotateQk args) {
  const int dim = args.head_dim;
  T* qkv = static_cast<T*>(args.qkv) + int64_t{blockIdx.x} * 3 * args.heads * dim;
  // The key heads follow the query heads.
  for_pairs(2 * args.heads, dim / 2, [&](int head, int column) {
    const float* cos_sin = args.cos_sin + int64_t{blockIdx.x} * dim;
    rotate_halves(qkv + head * dim, cos_sin, dim / 2, column, qkv + head * dim);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) rope_cache(FdvlRopeCache args) {
  const int token = static_cast<int>(blockIdx.x);
  const int slot = slot_of(args.step, token);
  const int heads = args.heads;
  const int kv_heads = args.kv_heads;
  const int dim = args.head_dim;
  T* query = static_cast<T*>(args.query) + int64_t{token} * heads * dim;
  if (slot < 0) return store_zeros(query, heads * dim);

  const T* qkv = static_cast<const T*>(args.qkv) + int64_t{token} * (heads + 2 * kv_heads) * dim;
  const int position = position_of(args.step, slot, token);
  const int64_t first_row = cache_row(args.step, slot, position, kv_heads, 0);
  const auto row = [&](void* cache, int head) {
    return static_cast<T*>(cache) + (first_row + head * kCacheBlock) * dim;
  };
  for_pairs(heads + kv_heads, dim / 2, [&](int head, int column) {
    T* out = head < heads ? query + head * dim : row(args.key_cache, head - heads);
    rotate_halves(qkv + head * dim, args.cos_sin + int64_t{token} * dim, dim / 2, column, out);
  });
  for_pairs(kv_heads, dim, [&](int head, int column) {
    const float2 pair = load_pair(qkv + (heads + kv_heads + head) * dim + column);
    store_checked(row(args.value_cache, head) + column, pair.x, pair.y);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) mla_rope_cache(FdvlMlaRopeCache args) {
  const int token = static_cast<int>(blockIdx.x);
  const int slot = slot_of(args.step, token);
  const int heads = args.heads;
  const int rank = args.rank;
  const int rope = args.rope_dim;
  const int width = rank + rope;
  const int projected_dim = args.nope_dim + rope;
  const int query_dim = args.absorbed ? width : projected_dim;
  T* query = static_cast<T*>(args.query) + int64_t{token} * heads * query_dim;
  if (slot < 0) return store_zeros(query, heads * query_dim);

  // A query is its unrotated part, absorbed or as projected, followed by its rotary part.
  const float* cos_sin = args.cos_sin + int64_t{token} * rope;
  const T* projected = static_cast<const T*>(args.projected) + int64_t{token} * heads * projected_dim;
  const T* unrotated =
      args.absorbed ? static_cast<const T*>(args.absorbed) + int64_t{token} * heads * rank : projected;
  for_pairs(heads, query_dim - rope, [&](int head, int column) {
    const int stride = args.absorbed ? rank : projected_dim;
    copy_pair(unrotated + head * stride + column, query + head * query_dim + column);
  });
  for_pairs(heads, rope, [&](int head, int column) {
    const T* rotary = projected + head * projected_dim + args.nope_dim;
    T* out = query + (head + 1) * query_dim - rope;
    rotate_pair(rotary, cos_sin, rope, column, out);
  });

  // A cached row is the latent after RMSNorm, followed by the rotated key.
  // Every warp sums the whole latent, which is cheaper than a barrier.
  const T* latent = static_cast<const T*>(args.latent) + int64_t{token} * width;
  float squares = 0;
  for (int column = 2 * lane_index(); column < rank; column += 2 * kWarpSize) {
    const float2 pair = load_pair(latent + column);
    squares += pair.x * pair.x + pair.y * pair.y;
  }
  const float scale = 1 / sqrtf(warp_sum(squares) / static_cast<float>(rank) + args.epsilon);
  const int position = position_of(args.step, slot, token);
  T* row = static_cast<T*>(args.cache) + cache_row(args.step, slot, position, 1, 0) * width;
  for_pairs(1, rank, [&](int, int column) {
    const float2 pair = load_pair(latent + column);
    store_checked(row + column, pair.x * scale * args.norm_weight[column],
                  pair.y * scale * args.norm_weight[column + 1]);
  });
  for_pairs(1, rope, [&](int, int column) { rotate_pair(latent + rank, cos_sin, rope, column, row + rank); });
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_rotate_qk_workspace(const FdvlRotateQk*, int32_t) { return 0; }
size_t fdvl_cuda_rope_cache_workspace(const FdvlRopeCache*, int32_t) { return 0; }
size_t fdvl_cuda_mla_rope_cache_workspace(const FdvlMlaRopeCache*, int32_t) { return 0; }

FdvlStatus fdvl_cuda_rotate_qk(const FdvlRotateQk* args, const FdvlContext* context) {
  if (args->head_dim % FDVL_CUDA_ROTARY_MULTIPLE || !aligned(args->qkv)) return FDVL_UNSUPPORTED;
  return with_type(args->dtype, [&](auto type) {
    return launch(rotate_qk<decltype(type)>, dim3(args->tokens), kThreads, 0, context->stream, *args);
  });
}

FdvlStatus fdvl_cuda_rope_cache(const FdvlRopeCache* args, const FdvlContext* context) {
  if (args->cache_dtype != args->dtype || args->head_dim % FDVL_CUDA_ROTARY_MULTIPLE ||
      !aligned(args->qkv, args->query, args->key_cache, args->value_cache)) {
    return FDVL_UNSUPPORTED;
  }
  return with_type(args->dtype, [&](auto type) {
    return launch(rope_cache<decltype(type)>, dim3(args->step.tokens), kThreads, 0, context->stream, *args);
  });
}

FdvlStatus fdvl_cuda_mla_rope_cache(const FdvlMlaRopeCache* args, const FdvlContext* context) {
  const bool even_sizes = args->rank % 2 == 0 && args->nope_dim % 2 == 0 && args->rope_dim % 2 == 0;
  if (args->cache_dtype != args->dtype || !even_sizes ||
      !aligned(args->projected, args->absorbed, args->latent, args->query, args->cache)) {
    return FDVL_UNSUPPORTED;
  }
  return with_type(args->dtype, [&](auto type) {
    return launch(mla_rope_cache<decltype(type)>, dim3(args->step.tokens), kThreads, 0, context->stream,
                  *args);
  });
}
