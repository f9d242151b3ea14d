// Routing, and the experts as two grouped GEMMs over tokens sorted by expert.
#include <cmath>
#include <functional>
#include <limits>

#include "gemm/gemm.h"
#include "parallel.h"
#include "simd.h"

using namespace fdvl;

namespace {

constexpr float kTaken = -std::numeric_limits<float>::infinity();

// The index of the largest value, which is then struck out. It is in range even among NaN.
int take_best(float* values, int count) {
  const int best = int(std::max_element(values, values + count) - values);
  values[best] = kTaken;
  return best;
}

// Zeroes the experts outside the best groups, as the authors do: they can still beat a negative score.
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

int route_scratch(const FdvlMoeRoute& args) { return round_up(2 * args.experts + args.groups, 16); }

void route_token(const FdvlMoeRoute& args, int64_t token, float* scores) {
  const int experts = args.experts;
  const float* logits = args.logits + token * experts;
  float* choice = scores + experts;
  if (args.sigmoid) {
    for (int e = 0; e < experts; ++e) scores[e] = 1 / (1 + std::exp(-logits[e]));
  } else {
    const float peak = *std::max_element(logits, logits + experts);
    float total = 0;
    for (int e = 0; e < experts; ++e) total += scores[e] = std::exp(logits[e] - peak);
    for (int e = 0; e < experts; ++e) scores[e] /= total;
  }
  for (int e = 0; e < experts; ++e) choice[e] = scores[e] + (args.bias ? args.bias[e] : 0);
  if (args.top_groups < args.groups) keep_best_groups(args, choice, choice + experts);

  int32_t* ids = args.ids + token * args.top_k;
  float total = 1e-20f;
  for (int k = 0; k < args.top_k; ++k) total += scores[ids[k] = take_best(choice, experts)];
  for (int k = 0; k < args.top_k; ++k) {
    args.weights[token * args.top_k + k] = scores[ids[k]] / (args.normalize ? total : 1) * args.scale;
  }
}

// A pick is one of a token's top_k experts. "Sorted" arrays hold the picks expert by expert.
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

  size_t picks, shrunk_width;
  GemmBuffers gemm;
  int32_t* ends;  // where each expert's picks end
  int32_t* sorted_tokens;
  int32_t* places;  // where each pick went
  float* sorted_inner;
  float* sorted_out;
  float* sorted_shrunk;
};

void sort_by_expert(const FdvlMoeExperts& args, const ExpertBuffers& buffers) {
  int32_t* ends = buffers.ends;
  std::fill_n(ends, args.down.groups, 0);
  for (size_t pick = 0; pick < buffers.picks; ++pick) ++ends[args.ids[pick]];
  for (int e = 0, start = 0; e < args.down.groups; ++e) start += std::exchange(ends[e], start);
  for (size_t pick = 0; pick < buffers.picks; ++pick) {
    buffers.places[pick] = ends[args.ids[pick]]++;
    buffers.sorted_tokens[buffers.places[pick]] = int32_t(pick / args.top_k);
  }
}

}  // namespace

size_t fdvl_cpu_moe_route_workspace(const FdvlMoeRoute* args, int32_t threads) {
  return sizeof(float) * route_scratch(*args) * threads;
}

FdvlStatus fdvl_cpu_moe_route(const FdvlMoeRoute* args, const FdvlContext* context) {
  parallel_rows(context->threads, args->tokens, 16 * args->experts, [&](int token, int thread) {
    route_token(*args, token, static_cast<float*>(context->workspace) + thread * route_scratch(*args));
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
  const int threads = context->threads, experts = args->down.groups, top_k = args->top_k;
  const bool use_int16 = context->use_int16;
  const int64_t inner = args->down.in, hidden = args->down.out;
  Workspace workspace(context->workspace);
  const ExpertBuffers buffers(workspace, *args, threads);
  sort_by_expert(*args, buffers);

  GemmGroup* groups = buffers.gemm.groups;
  for (int e = 0, start = 0; e < experts; start = buffers.ends[e++]) {
    groups[e] = {static_cast<const float*>(args->x),
                 buffers.sorted_tokens + start,
                 nullptr,
                 buffers.sorted_inner + start * inner,
                 buffers.ends[e] - start,
                 buffers.sorted_tokens + start,
                 buffers.sorted_shrunk + start * buffers.shrunk_width};
  }
  gemm({args->gate_up, groups, hidden, inner, nullptr, FDVL_SILU, use_int16, &args->gate_up_low_rank},
       buffers.gemm, threads);
  for (int e = 0, start = 0; e < experts; start = buffers.ends[e++]) {
    groups[e].x = std::exchange(groups[e].out, buffers.sorted_out + start * hidden);
    groups[e].x_rows = nullptr;
  }
  gemm({args->down, groups, inner, hidden, nullptr, FDVL_IDENTITY, use_int16, &args->down_low_rank},
       buffers.gemm, threads);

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
