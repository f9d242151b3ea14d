// Implements the two kernels of a mixture of experts.
//
// `moe_route` turns each token's [experts] logits into scores, and takes the best one top_k times. It writes
// ids and weights of [tokens, top_k]. Each thread's scratch holds the scores, then the biased scores by which
// experts are chosen, and then the groups' scores.
//
// `moe_experts` sorts the picks by expert, where a pick is one of a token's top_k experts. Two grouped GEMMs
// take x of [tokens, hidden] to [picks, inner] and on to [picks, hidden], both in sorted order. Each token
// then adds up its own picks in the order of k, so its result does not depend on the batch.
#include <cmath>
#include <functional>
#include <limits>

#include "gemm/gemm.h"
#include "parallel.h"
#include "simd.h"

using namespace fdvl;

namespace {

constexpr float kTaken = -std::numeric_limits<float>::infinity();

// When `parallel_rows` divides the tokens into tasks, a logit counts as the work of this many values.
constexpr int kValuesPerLogit = 16;

// Returns the index of the largest value, and marks that value as taken. The index is in range even among
// NaN.
int take_best(float* values, int count) {
  const int best = int(std::max_element(values, values + count) - values);
  values[best] = kTaken;
  return best;
}

// Zeroes `choice`, the biased scores, for the experts outside the best groups. As in the models' original
// code, such an expert can still beat one with a negative score.
void keep_best_groups(const FdvlMoeRoute& args, float* choice, float* group_scores) {
  const int size = args.experts / args.groups;
  for (int g = 0; g < args.groups; ++g) {
    float best[2] = {0, 0};
    std::partial_sort_copy(choice + g * size, choice + (g + 1) * size, best, best + 2, std::greater{});
    group_scores[g] = args.bias ? best[0] + best[1] : best[0];
  }
  for (int i = 0; i < args.top_groups; ++i) take_best(group_scores, args.groups);
  for (int g = 0; g < args.groups; ++g) {
    if (group_scores[g] != kTaken) std::fill_n(choice + g * size, size, 0.f);
  }
}

// Returns the floats that one thread needs, in whole cache lines.
int route_scratch(const FdvlMoeRoute& args) {
  return round_up(2 * args.experts + args.groups, kCacheLine / sizeof(float));
}

// Writes one token's expert ids and weights. `scores` is the start of the thread's scratch.
void route_token(const FdvlMoeRoute& args, int64_t token, float* scores) {
  const int experts = args.experts;
  const float* logits = args.logits + token * experts;
  float* choice = scores + experts;
  if (args.sigmoid) {
    for (int e = 0; e < experts; ++e) scores[e] = 1 / (1 + std::exp(-logits[e]));
  } else {
    const float peak = *std::max_element(logits, logits + experts);
    float total = 0;
    for (int e = 0; e < experts; ++e) {
      scores[e] = std::exp(logits[e] - peak);
      total += scores[e];
    }
    for (int e = 0; e < experts; ++e) scores[e] /= total;
  }
  for (int e = 0; e < experts; ++e) choice[e] = scores[e] + (args.bias ? args.bias[e] : 0);
  if (args.top_groups < args.groups) keep_best_groups(args, choice, choice + experts);

  int32_t* ids = args.ids + token * args.top_k;
  float total = 1e-20f;  // It is above 0, since it is a divisor.
  for (int k = 0; k < args.top_k; ++k) {
    ids[k] = take_best(choice, experts);
    total += scores[ids[k]];
  }
  const float divisor = args.normalize ? total : 1;
  float* weights = args.weights + token * args.top_k;
  for (int k = 0; k < args.top_k; ++k) weights[k] = scores[ids[k]] / divisor * args.scale;
}

// Divides the workspace of `moe_experts` into arrays. The "sorted" ones hold the picks expert by expert.
struct ExpertBuffers {
  ExpertBuffers(Workspace& workspace, const FdvlMoeExperts& args, int threads)
      : picks(size_t(args.tokens) * args.top_k),
        shrunk_width(std::max(2 * args.gate_up_low_rank.rank, args.down_low_rank.rank)),
        gemm(workspace, args.down.groups, threads),
        ends(workspace.take<int32_t>(args.down.groups)),
        sorted_tokens(workspace.take<int32_t>(picks)),
        places(workspace.take<int32_t>(picks)),
        sorted_inner(workspace.take<float>(picks * args.down.in)),
        sorted_out(workspace.take<float>(picks * args.down.out)),
        sorted_shrunk(workspace.take<float>(picks * shrunk_width)) {}

  size_t picks;
  size_t shrunk_width;
  GemmBuffers gemm;
  int32_t* ends;           // [experts]: where each expert's sorted picks end
  int32_t* sorted_tokens;  // [picks]
  int32_t* places;         // [picks]: each pick's index in the sorted arrays
  float* sorted_inner;     // [picks, inner]
  float* sorted_out;       // [picks, hidden]
  float* sorted_shrunk;    // [picks, shrunk_width]: the rows times LoRA's `down`

  int first_pick(int expert) const { return expert ? ends[expert - 1] : 0; }
};

// Fills `ends`, `places` and `sorted_tokens` by a counting sort.
void sort_by_expert(const FdvlMoeExperts& args, const ExpertBuffers& buffers) {
  int32_t* ends = buffers.ends;
  std::fill_n(ends, args.down.groups, 0);
  for (size_t pick = 0; pick < buffers.picks; ++pick) ++ends[args.ids[pick]];

  // Each count becomes its expert's start, and then moves on to the end as the picks are placed.
  int start = 0;
  for (int e = 0; e < args.down.groups; ++e) {
    const int count = ends[e];
    ends[e] = start;
    start += count;
  }
  for (size_t pick = 0; pick < buffers.picks; ++pick) {
    const int place = ends[args.ids[pick]]++;
    buffers.places[pick] = place;
    buffers.sorted_tokens[place] = int32_t(pick / args.top_k);
  }
}

// Fills `sorted_out` with each pick's SwiGLU, by one grouped GEMM for gate_up and one for down.
void run_experts(const FdvlMoeExperts& args, const ExpertBuffers& buffers, const FdvlContext& context) {
  const int experts = args.down.groups;
  const int64_t inner = args.down.in;
  const int64_t hidden = args.down.out;
  const bool use_int16 = context.use_int16;
  GemmGroup* groups = buffers.gemm.groups;

  for (int e = 0; e < experts; ++e) {
    const int start = buffers.first_pick(e);
    GemmGroup& group = groups[e];
    group.x = static_cast<const float*>(args.x);
    group.x_rows = buffers.sorted_tokens + start;
    group.residual = nullptr;
    group.out = buffers.sorted_inner + start * inner;
    group.rows = buffers.ends[e] - start;
    group.tokens = buffers.sorted_tokens + start;
    group.shrunk = buffers.sorted_shrunk + start * buffers.shrunk_width;
  }
  const Gemm gate_up{args.gate_up, groups,    hidden,    inner,
                     nullptr,      FDVL_SILU, use_int16, &args.gate_up_low_rank};
  gemm(gate_up, buffers.gemm, context.threads);

  for (int e = 0; e < experts; ++e) {
    GemmGroup& group = groups[e];
    group.x = group.out;
    group.x_rows = nullptr;
    group.out = buffers.sorted_out + buffers.first_pick(e) * hidden;
  }
  const Gemm down{args.down, groups, inner, hidden, nullptr, FDVL_IDENTITY, use_int16, &args.down_low_rank};
  gemm(down, buffers.gemm, context.threads);
}

}  // namespace

size_t fdvl_cpu_moe_route_workspace(const FdvlMoeRoute* args, int32_t threads) {
  return sizeof(float) * route_scratch(*args) * threads;
}

FdvlStatus fdvl_cpu_moe_route(const FdvlMoeRoute* args, const FdvlContext* context) {
  parallel_rows(context->threads, args->tokens, kValuesPerLogit * args->experts, [&](int token, int thread) {
    float* scratch = static_cast<float*>(context->workspace) + thread * route_scratch(*args);
    route_token(*args, token, scratch);
  });
  return FDVL_OK;
}

size_t fdvl_cpu_moe_experts_workspace(const FdvlMoeExperts* args, int32_t threads) {
  return workspace_bytes<ExpertBuffers>(*args, threads);
}

FdvlStatus fdvl_cpu_moe_experts(const FdvlMoeExperts* args, const FdvlContext* context) {
  if (args->dtype != FDVL_FLOAT32 || args->gate_up.layout == FDVL_IN_OUT ||
      args->down.layout == FDVL_IN_OUT) {
    return FDVL_UNSUPPORTED;
  }
  const int threads = context->threads;
  Workspace workspace(context->workspace);
  const ExpertBuffers buffers(workspace, *args, threads);
  sort_by_expert(*args, buffers);
  run_experts(*args, buffers, *context);

  // Each token adds its weighted picks to the output of the shared experts.
  const int top_k = args->top_k;
  const int64_t hidden = args->down.out;
  const auto* shared = static_cast<const float*>(args->shared);
  parallel_rows(threads, args->tokens, args->down.out * top_k, [&](int64_t token, int) {
    for_vectors(args->down.out, [&](int i, int n) FDVL_INLINE_LAMBDA {
      Vec sum = shared ? load(shared + token * hidden + i, n) : Vec{};
      for (int64_t pick = token * top_k; pick < (token + 1) * top_k; ++pick) {
        const float* out = buffers.sorted_out + buffers.places[pick] * hidden;
        sum = fma(splat(args->weights[pick]), load(out + i, n), sum);
      }
      store(static_cast<float*>(args->out) + token * hidden + i, sum, n);
    });
  });
  return FDVL_OK;
}
