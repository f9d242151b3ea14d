// Routes tokens to their experts: scoring, group limits, top-k and normalisation in one kernel.
//
// Method: One warp handles a token. It scores the experts by softmax or sigmoid, zeroes those outside the
//         best groups, and then takes the best remaining expert top_k times.
// Shapes: logits [tokens, experts], bias [experts], ids and weights [tokens, top_k].
// Layout: The grid is (tokens / kWarps), and a block has kWarps warps. Each warp has three arrays of
//         kMaxExperts floats in shared memory: the scores, the biased scores that decide the choice, and the
//         groups' scores.
#include "common.cuh"

namespace fdvl::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMaxExperts = FDVL_CUDA_MAX_EXPERTS;
constexpr int kScratch = 3 * kMaxExperts;  // floats per warp
constexpr int kSharedBytes = kWarps * kScratch * int{sizeof(float)};
constexpr float kLowest = -3e38f;            // This stands in for NaN, so that a choice is always in range.
constexpr float kNormalizeEpsilon = 1e-20f;  // This keeps the sum of the chosen scores above zero.

// Returns the index of the largest value, the first of equals, and sets that value to -infinity.
FDVL_DEVICE int take_best(float* values, int count) {
  float best = -INFINITY;
  int index = 0;
  for (int i = lane_index(); i < count; i += kWarpSize) {
    if (values[i] > best) {
      best = values[i];
      index = i;
    }
  }
  FDVL_UNROLL for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
    const float other = shuffle_xor(best, mask);
    const int other_index = shuffle_xor(index, mask);
    if (other > best || (other == best && other_index < index)) {
      best = other;
      index = other_index;
    }
  }
  if (lane_index() == index % kWarpSize) values[index] = -INFINITY;
  sync_warp();
  return index;
}

// Zeroes the experts outside the best groups, as the models' authors do.
FDVL_DEVICE void keep_best_groups(const FdvlMoeRoute& args, float* choice, float* group_scores) {
  const int size = args.experts / args.groups;
  for (int g = lane_index(); g < args.groups; g += kWarpSize) {
    // A group counts as its best expert or, with a bias, as its best two.
    float first = kLowest;
    float second = kLowest;
    for (int e = g * size; e < (g + 1) * size; ++e) {
      second = fmaxf(second, fminf(first, choice[e]));
      first = fmaxf(first, choice[e]);
    }
    const float score = args.bias && size > 1 ? first + second : first;
    group_scores[g] = fmaxf(score, kLowest);
  }
  sync_warp();
  // Taking a group marks it with -infinity.
  for (int i = 0; i < args.top_groups; ++i) take_best(group_scores, args.groups);
  for (int e = lane_index(); e < args.experts; e += kWarpSize) {
    if (group_scores[e / size] != -INFINITY) choice[e] = 0;
  }
  sync_warp();
}

__global__ void __launch_bounds__(kThreads) route(FdvlMoeRoute args) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + warp_index();
  if (token >= args.tokens) return;
  const int experts = args.experts;
  const int lane = lane_index();
  const float* logits = args.logits + token * experts;
  float* scores = reinterpret_cast<float*>(shared_memory()) + warp_index() * kScratch;
  float* choice = scores + kMaxExperts;

  float max_logit = -INFINITY;
  for (int e = lane; e < experts; e += kWarpSize) max_logit = fmaxf(max_logit, logits[e]);
  max_logit = warp_max(max_logit);
  float total = 0;
  for (int e = lane; e < experts; e += kWarpSize) total += expf(logits[e] - max_logit);
  total = warp_sum(total);
  for (int e = lane; e < experts; e += kWarpSize) {
    scores[e] = args.sigmoid ? 1 / (1 + expf(-logits[e])) : expf(logits[e] - max_logit) / total;
    choice[e] = fmaxf(scores[e] + (args.bias ? args.bias[e] : 0), kLowest);
  }
  sync_warp();
  if (args.top_groups < args.groups) {
    float* group_scores = choice + kMaxExperts;
    keep_best_groups(args, choice, group_scores);
  }

  int32_t* ids = args.ids + token * args.top_k;
  float chosen_total = kNormalizeEpsilon;
  for (int k = 0; k < args.top_k; ++k) {
    const int expert = take_best(choice, experts);
    chosen_total += scores[expert];
    if (lane == k % kWarpSize) ids[k] = expert;
  }
  for (int k = lane; k < args.top_k; k += kWarpSize) {
    const float score = scores[ids[k]];
    const float divisor = args.normalize ? chosen_total : 1;
    args.weights[token * args.top_k + k] = score / divisor * args.scale;
  }
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_moe_route_workspace(const FdvlMoeRoute*, int32_t) { return 0; }

FdvlStatus fdvl_cuda_moe_route(const FdvlMoeRoute* args, const FdvlContext* context) {
  if (args->experts > kMaxExperts) return FDVL_UNSUPPORTED;
  const dim3 grid(fdvl::divide_up(args->tokens, kWarps));
  return launch(route, grid, kThreads, kSharedBytes, context->stream, *args);
}
