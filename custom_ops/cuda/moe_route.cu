// Scoring, group limits, top-k and normalisation in one kernel. A warp per token.
#include "common.cuh"

namespace fdvl::cuda {
namespace {

constexpr int kWarps = 4, kMaxExperts = FDVL_CUDA_MAX_EXPERTS;
constexpr int kScratch = 3 * kMaxExperts;  // floats per warp
constexpr float kLowest = -3e38f;          // stands in for NaN, so that a choice is always in range

// The index of the largest value, the first of equals, which is then struck out.
FDVL_DEVICE int take_best(float* values, int count) {
  float best = -INFINITY;
  int index = 0;
  for (int i = lane_index(); i < count; i += kWarp) {
    if (values[i] > best) best = values[i], index = i;
  }
  FDVL_UNROLL for (int mask = kWarp / 2; mask > 0; mask /= 2) {
    const float other = shuffle_xor(best, mask);
    const int other_index = shuffle_xor(index, mask);
    if (other > best || (other == best && other_index < index)) best = other, index = other_index;
  }
  if (lane_index() == index % kWarp) values[index] = -INFINITY;
  sync_warp();
  return index;
}

// Zeroes the experts outside the best groups, as the authors do.
FDVL_DEVICE void keep_best_groups(const FdvlMoeRoute& args, float* choice, float* group_scores) {
  const int size = args.experts / args.groups;
  for (int g = lane_index(); g < args.groups; g += kWarp) {
    float first = kLowest, second = kLowest;
    for (int e = g * size; e < (g + 1) * size; ++e) {
      second = fmaxf(second, fminf(first, choice[e]));
      first = fmaxf(first, choice[e]);
    }
    group_scores[g] = fmaxf(args.bias && size > 1 ? first + second : first, kLowest);
  }
  sync_warp();
  for (int i = 0; i < args.top_groups; ++i) take_best(group_scores, args.groups);
  for (int e = lane_index(); e < args.experts; e += kWarp) {
    if (group_scores[e / size] != -INFINITY) choice[e] = 0;
  }
  sync_warp();
}

__global__ void __launch_bounds__(kWarps* kWarp) route(FdvlMoeRoute args) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + warp_index();
  if (token >= args.tokens) return;
  const int experts = args.experts, lane = lane_index();
  const float* logits = args.logits + token * experts;
  float* scores = reinterpret_cast<float*>(shared_memory()) + warp_index() * kScratch;
  float* choice = scores + kMaxExperts;

  float peak = -INFINITY, total = 0;
  for (int e = lane; e < experts; e += kWarp) peak = fmaxf(peak, logits[e]);
  peak = warp_max(peak);
  for (int e = lane; e < experts; e += kWarp) total += expf(logits[e] - peak);
  total = warp_sum(total);
  for (int e = lane; e < experts; e += kWarp) {
    scores[e] = args.sigmoid ? 1 / (1 + expf(-logits[e])) : expf(logits[e] - peak) / total;
    choice[e] = fmaxf(scores[e] + (args.bias ? args.bias[e] : 0), kLowest);
  }
  sync_warp();
  if (args.top_groups < args.groups) keep_best_groups(args, choice, choice + kMaxExperts);

  int32_t* ids = args.ids + token * args.top_k;
  float chosen = 1e-20f;
  for (int k = 0; k < args.top_k; ++k) {
    const int expert = take_best(choice, experts);
    chosen += scores[expert];
    if (lane == k % kWarp) ids[k] = expert;
  }
  for (int k = lane; k < args.top_k; k += kWarp) {
    args.weights[token * args.top_k + k] = scores[ids[k]] / (args.normalize ? chosen : 1) * args.scale;
  }
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_moe_route_workspace(const FdvlMoeRoute*, int32_t) { return 0; }

FdvlStatus fdvl_cuda_moe_route(const FdvlMoeRoute* args, const FdvlContext* context) {
  if (args->experts > kMaxExperts) return FDVL_UNSUPPORTED;
  const dim3 grid(fdvl::divide_up(args->tokens, kWarps));
  return launch(route, grid, kWarps * kWarp, kWarps * kScratch * int{sizeof(float)}, context->stream, *args);
}
