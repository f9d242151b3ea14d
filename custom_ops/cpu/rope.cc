// Applies rotary position embeddings (RoPE), fused with the write to the KV cache.
//
// Each kernel makes one pass over each token. A token's `cos_sin` holds its cosines and then its sines.
//
// - `rotate_qk` rotates the queries and keys of a tower's [tokens, 3, heads, head_dim] in place.
// - `rope_cache` reads [tokens, heads + 2 * kv_heads, head_dim]. It writes the rotated queries, and appends
//   rotated keys and plain values to caches of [blocks, kv_heads, kKvBlock, head_dim].
// - `mla_rope_cache` writes the queries, and appends a row to a cache of
//   [blocks, 1, kKvBlock, rank + rope_dim]. The row is the normalised latent and then the rotated key.
#include "parallel.h"
#include "step.h"
#include "vector_math.h"

using namespace fdvl;

namespace {

// Rotates entry i of a head together with entry i + width / 2. `out` may be `x`.
template <class T>
void rotate_halves(const float* x, const float* cos_sin, int width, T* out) {
  const int half = width / 2;
  for_vectors(half, [&](int i, int n) FDVL_INLINE_LAMBDA {
    const Vec cos = load(cos_sin + i, n);
    const Vec sin = load(cos_sin + half + i, n);
    const Vec low = load(x + i, n);
    const Vec high = load(x + half + i, n);
    store(out + i, low * cos - high * sin, n);
    store(out + half + i, high * cos + low * sin, n);
  });
}

// Rotates neighbouring entries together, as MLA does.
void rotate_pairs(const float* x, const float* cos_sin, int width, float* out) {
  for (int i = 0; i < width / 2; ++i) {
    const float cos = cos_sin[i];
    const float sin = cos_sin[width / 2 + i];
    const float even = x[2 * i];
    const float odd = x[2 * i + 1];
    out[2 * i] = even * cos - odd * sin;
    out[2 * i + 1] = odd * cos + even * sin;
  }
}

// Calls body(token, place, query row, thread) for each real token, and zeroes the query of padding.
template <class Body>
void for_tokens(const FdvlStep& step, void* query, int query_width, int threads, Body body) {
  parallel_rows(threads, step.tokens, query_width, [&](int token, int thread) {
    float* row = static_cast<float*>(query) + int64_t{token} * query_width;
    const TokenPlace place = place_of(step, token);
    if (place.slot < 0) {
      std::fill_n(row, query_width, 0.f);
      return;
    }
    body(token, place, row, thread);
  });
}

// Returns the floats that one thread needs for a rotated key, in whole cache lines.
int mla_scratch(const FdvlMlaRopeCache& args) { return round_up(args.rope_dim, kCacheLine / sizeof(float)); }

}  // namespace

size_t fdvl_cpu_rotate_qk_workspace(const FdvlRotateQk*, int32_t) { return 0; }

FdvlStatus fdvl_cpu_rotate_qk(const FdvlRotateQk* args, const FdvlContext* context) {
  if (args->dtype != FDVL_FLOAT32) return FDVL_UNSUPPORTED;
  const int heads = args->heads;
  const int width = args->head_dim;
  parallel_rows(context->threads, args->tokens, 2 * heads * width, [&](int64_t token, int) {
    float* head = static_cast<float*>(args->qkv) + token * 3 * heads * width;
    for (int h = 0; h < 2 * heads; ++h) {
      rotate_halves(head, args->cos_sin + token * width, width, head);
      head += width;
    }
  });
  return FDVL_OK;
}

size_t fdvl_cpu_rope_cache_workspace(const FdvlRopeCache*, int32_t) { return 0; }

FdvlStatus fdvl_cpu_rope_cache(const FdvlRopeCache* args, const FdvlContext* context) {
  if (args->dtype != FDVL_FLOAT32) return FDVL_UNSUPPORTED;
  const int heads = args->heads;
  const int kv_heads = args->kv_heads;
  const int width = args->head_dim;
  with_type(args->cache_dtype, [&](auto type) {
    using T = decltype(type);
    const auto append = [&](int64_t token, TokenPlace place, float* query, int) {
      const float* q = static_cast<const float*>(args->qkv) + token * (heads + 2 * kv_heads) * width;
      const float* k = q + heads * width;
      const float* v = k + kv_heads * width;
      const float* cos_sin = args->cos_sin + token * width;
      for (int h = 0; h < heads; ++h) rotate_halves(q + h * width, cos_sin, width, query + h * width);
      for (int h = 0; h < kv_heads; ++h) {
        const int64_t offset = cache_row(args->step, place.slot, place.position, kv_heads, h) * width;
        rotate_halves(k + h * width, cos_sin, width, static_cast<T*>(args->key_cache) + offset);
        convert(v + h * width, static_cast<T*>(args->value_cache) + offset, width);
      }
    };
    for_tokens(args->step, args->query, heads * width, context->threads, append);
  });
  return FDVL_OK;
}

size_t fdvl_cpu_mla_rope_cache_workspace(const FdvlMlaRopeCache* args, int32_t threads) {
  return sizeof(float) * mla_scratch(*args) * threads;
}

FdvlStatus fdvl_cpu_mla_rope_cache(const FdvlMlaRopeCache* args, const FdvlContext* context) {
  if (args->dtype != FDVL_FLOAT32) return FDVL_UNSUPPORTED;
  const int heads = args->heads;
  const int rank = args->rank;
  const int nope = args->nope_dim;
  const int rope = args->rope_dim;
  const int width = rank + rope;
  const int query_dim = (args->absorbed ? rank : nope) + rope;
  with_type(args->cache_dtype, [&](auto type) {
    const auto append = [&](int64_t token, TokenPlace place, float* query, int thread) {
      const float* cos_sin = args->cos_sin + token * rope;
      for (int64_t head = token * heads; head < (token + 1) * heads; ++head) {
        const float* projected = static_cast<const float*>(args->projected) + head * (nope + rope);
        const float* absorbed = static_cast<const float*>(args->absorbed);
        convert(absorbed ? absorbed + head * rank : projected, query, query_dim - rope);
        rotate_pairs(projected + nope, cos_sin, rope, query + query_dim - rope);
        query += query_dim;
      }

      const float* latent = static_cast<const float*>(args->latent) + token * width;
      const int64_t row_index = cache_row(args->step, place.slot, place.position, 1, 0);
      auto* row = static_cast<decltype(type)*>(args->cache) + row_index * width;
      const float scale = inverse_deviation(latent, rank, 0, args->epsilon);
      for_vectors(rank, [&](int i, int n) FDVL_INLINE_LAMBDA {
        store(row + i, load(latent + i, n) * scale * load(args->norm_weight + i, n), n);
      });
      float* rotated = static_cast<float*>(context->workspace) + thread * mla_scratch(*args);
      rotate_pairs(latent + rank, cos_sin, rope, rotated);
      convert(rotated, row + rank, rope);
    };
    for_tokens(args->step, args->query, heads * query_dim, context->threads, append);
  });
  return FDVL_OK;
}
