// Runs every CPU kernel on fixed noise, and prints a line of results for each call.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "fdvl_ops.h"

namespace {

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

constexpr int kThreads = 3;
constexpr size_t kAlignment = 64;  // bytes, as FdvlContext asks of a workspace

// Returns the next number of a linear congruential generator, which is the same on every machine.
uint32_t random_bits() {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return uint32_t(state >> 32);
}

// Returns values from -1 to 1.
Floats noise(size_t count) {
  Floats values(count);
  for (float& value : values) value = float(int32_t(random_bits()) >> 12) * 0x1p-19f;
  return values;
}

// Turns random bits into a word of `dtype`, with values of either sign between 1/16 and 1. A quantized matrix
// gets words of bfloat16, which also serve as its scales.
uint32_t stored_word(uint32_t bits, FdvlDType dtype) {
  if (dtype == FDVL_FLOAT32) return (bits & 0x81ffffff) + 0x3d800000;
  if (dtype == FDVL_FLOAT16) return (bits & 0x8fff8fff) + 0x2c002c00;
  return (bits & 0x81ff81ff) + 0x3d803d80;
}

Ints stored_noise(size_t words, FdvlDType dtype) {
  Ints values(words);
  for (int32_t& value : values) value = stored_word(random_bits(), dtype);
  return values;
}

int32_t use_int16;

// Runs a kernel, and prints its name and `out`.
template <class Args>
void run(const char* name, FdvlStatus (*kernel)(const Args*, const FdvlContext*),
         size_t (*bytes)(const Args*, int32_t), const Args& args, const Floats& out) {
  const size_t workspace_bytes = (bytes(&args, kThreads) / kAlignment + 1) * kAlignment;
  const FdvlContext context{nullptr, std::aligned_alloc(kAlignment, workspace_bytes), kThreads, use_int16};
  if (kernel(&args, &context) != FDVL_OK) std::exit(1);
  std::free(context.workspace);
  std::printf("%s%s", use_int16 ? "int16-" : "", name);
  for (const float value : out) std::printf(" %.8g", value);
  std::printf("\n");
}

#define RUN(name, out, ...) run(#name, fdvl_cpu_##name, fdvl_cpu_##name##_workspace, __VA_ARGS__, out)

// Runs a gated GEMM with LoRA for several numbers of rows, and reads the matrix's columns.
void products(FdvlDType dtype, bool compact) {
  const int in = 420;
  const int out = 45;
  const int panels = 2 * ((out - 1) / fdvl_cpu_panel_width() + 1);
  Ints weights = stored_noise(2 * in * panels * fdvl_cpu_panel_width(), dtype);
  if (compact) fdvl_cpu_compact(weights.data(), 1, panels, in);
  FdvlMatrix matrix{weights.data(), dtype, compact ? FDVL_COMPACT_PANELS : FDVL_PANELS, 1, in, out, 1};
  for (const int rows : {1, 5, 11, 31}) {
    Floats x = noise(rows * in);
    Floats bias = noise(2 * out);
    Floats result(rows * out);
    const Floats down = noise(2 * in * 16);
    const Floats up = noise(16 * (2 * out + 15));
    const int32_t adapter = rows == 5 ? -1 : 0;
    const int32_t rank = 9;
    const FdvlLowRank low_rank{&adapter, &rank, down.data(), up.data(), FDVL_FLOAT32, 1, 2, 16, out, 2 * out};
    RUN(linear, result,
        FdvlLinear{x.data(), matrix, bias.data(), nullptr, result.data(), FDVL_FLOAT32,
                   FdvlActivation(rows % 4), rows, 0, low_rank});
  }
  if (dtype == FDVL_UINT4 || dtype == FDVL_UINT8) return;
  matrix.gated = 0;
  Ints ids = {44, 0, 17};
  Floats rows(3 * in);
  RUN(columns, rows, FdvlColumns{ids.data(), matrix, rows.data(), 3});
}

// Runs the attention and rotary kernels on a step with one prefilling slot and one decoding slot.
void attention(FdvlDType cache) {
  const int tokens = 41;
  const int heads = 6;
  const int kv_heads = 2;
  const int dim = 24;
  const int blocks = 12;
  Ints starts = {0, 40, 41};
  Ints fresh = {40, 1};
  Ints prefilling = {40, 0};
  Ints cached = {50, 300};
  Ints tables(blocks);
  std::iota(tables.begin(), tables.end(), 0);
  const FdvlStep step{starts.data(), fresh.data(), prefilling.data(), cached.data(), tables.data(), 2,
                      tokens,        blocks / 2};
  Ints keys = stored_noise(blocks * kv_heads * FDVL_BLOCK_SIZE * dim, cache);
  Ints values = stored_noise(keys.size(), cache);
  Floats qkv = noise(tokens * 3 * heads * dim);
  Floats angles = noise(tokens * dim);
  Floats query(tokens * heads * dim);
  Floats out = query;
  RUN(rope_cache, query,
      FdvlRopeCache{qkv.data(), angles.data(), query.data(), keys.data(), values.data(), step, FDVL_FLOAT32,
                    cache, heads, kv_heads, dim});
  RUN(paged_attention, out,
      FdvlPagedAttention{query.data(), keys.data(), values.data(), out.data(), step, FDVL_FLOAT32, cache,
                         heads, kv_heads, dim, 0.7f});
  Floats norm = noise(dim);
  RUN(mla_rope_cache, query,
      FdvlMlaRopeCache{qkv.data(), out.data(), qkv.data(), norm.data(), angles.data(), query.data(),
                       keys.data(), step, FDVL_FLOAT32, cache, heads, dim - 6, 4, 6, 1e-6f});
  RUN(mla_attention, out,
      FdvlMlaAttention{query.data(), keys.data(), out.data(), step, FDVL_FLOAT32, cache, heads, dim - 6, 6,
                       0.7f});
  RUN(rotate_qk, qkv, FdvlRotateQk{qkv.data(), angles.data(), FDVL_FLOAT32, tokens, heads, dim});
  RUN(varlen_attention, out,
      FdvlVarlenAttention{qkv.data(), starts.data(), out.data(), FDVL_FLOAT32, tokens, 2, heads, dim, 0.7f, 0,
                          0, nullptr, nullptr});
  RUN(embed, out, FdvlEmbed{tables.data(), values.data(), out.data(), FDVL_FLOAT32, cache, blocks, 37});
}

// Runs the norm, the mixture of experts and the sampler.
void others() {
  const int tokens = 9;
  const int width = 48;
  const int experts = 4;
  Floats x = noise(tokens * width);
  Floats weight = noise(width);
  Floats out = x;
  Floats sum = x;
  Floats shares(2 * tokens);
  Floats logprobs(3 * tokens);
  RUN(norm, out,
      FdvlNorm{x.data(), x.data(), weight.data(), weight.data(), out.data(), sum.data(), FDVL_FLOAT32, tokens,
               width, 1e-6f});
  Ints ids(3 * tokens);
  Ints matrices = stored_noise(experts * width * width, FDVL_BFLOAT16);
  RUN(moe_route, shares,
      FdvlMoeRoute{x.data(), nullptr, ids.data(), shares.data(), tokens, experts, 2, 1, 1, 0, 1, 1});
  const FdvlMatrix up{matrices.data(), FDVL_BFLOAT16, FDVL_PANELS, experts, width, width, 1};
  const FdvlMatrix down{matrices.data(), FDVL_BFLOAT16, FDVL_PANELS, experts, width, width, 0};
  FdvlMoeExperts mixture{};
  mixture.x = x.data();
  mixture.ids = ids.data();
  mixture.weights = shares.data();
  mixture.gate_up = up;
  mixture.down = down;
  mixture.out = out.data();
  mixture.dtype = FDVL_FLOAT32;
  mixture.tokens = tokens;
  mixture.top_k = 2;
  RUN(moe_experts, out, mixture);
  const std::vector<FdvlSampleRow> settings(tokens, {0.8f, 0.9f, 0.01f, 20, 7, 8, -1, 2, 0, 0, 0});
  RUN(sample, logprobs,
      FdvlSample{x.data(), settings.data(), nullptr, ids.data(), ids.data(), logprobs.data(), tokens, width,
                 2});
}

}  // namespace

int main() {
  for (use_int16 = 0; use_int16 < 2; ++use_int16) {
    for (const FdvlDType dtype : {FDVL_FLOAT32, FDVL_BFLOAT16, FDVL_FLOAT16, FDVL_UINT8, FDVL_UINT4}) {
      products(dtype, false);
    }
    products(FDVL_BFLOAT16, true);
    for (const FdvlDType cache : {FDVL_FLOAT32, FDVL_BFLOAT16, FDVL_FLOAT16}) attention(cache);
    others();
  }
}
