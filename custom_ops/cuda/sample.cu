// Samples a token from each row of logits, without sorting the vocabulary.
//
// Method: A greedy row is one argmax. Any other row is copied to the workspace, where its mask, penalties and
//         biases are applied. Top-k and top-p each become a threshold on the weights, which a search finds.
//         The draw is a race of exponential clocks: the largest weight over an exponential variate wins.
//         A thread always takes the same tokens, so it needs no barrier to read what it wrote for them.
// Shapes: logits [rows, vocabulary], masks [rows, vocabulary / 32], ids and logprobs [rows, 1 + top].
// Layout: The grid is (rows). A block has 32 warps, so that one warp can reduce all warps' results.
//         Shared memory holds one result per warp.
//
// A token's weight is exp((logit - largest logit) / temperature), its probability before normalising. `top`
// is the number of best tokens whose logprobs are reported.
#include "common.cuh"

namespace fdvl::cuda {
namespace {

constexpr int kThreads = kWarpSize * kWarpSize;
constexpr int kCandidates = 8;  // One pass over the vocabulary tries this many thresholds.
constexpr int kNoToken = INT32_MAX;
constexpr int kFailed = -1;              // A row gets this token if its logits are not finite.
constexpr int kMaskBits = 32;            // tokens per word
constexpr float kMinWeight = 0x1p-100f;  // A lower weight is never drawn. The best token's weight is 1.
constexpr float kMaxScale = 3e38f;       // This keeps the scale finite at a tiny temperature.

// Says what a threshold must keep enough of: tokens for top-k, or their weight for top-p.
enum class Measure { kCount, kMass };

struct Problem {
  FdvlSample args;
  float* values;  // [rows, vocabulary]
};

// Holds the best token so far. If values are equal, the lower token is better.
struct Best {
  float value = -INFINITY;
  int token = kNoToken;

  FDVL_DEVICE bool beats(Best other) const {
    return value > other.value || (value == other.value && token < other.token);
  }

  FDVL_DEVICE void consider(Best other) {
    if (other.beats(*this)) *this = other;
  }

  FDVL_DEVICE bool finite() const { return fabsf(value) < INFINITY; }
};

// Calls body(token) for this thread's tokens, which lie kThreads apart.
template <class Body>
FDVL_DEVICE void for_own_tokens(int count, Body body) {
  FDVL_UNROLL_8 for (int token = thread_index(); token < count; token += kThreads) body(token);
}

// Applies `over_warp` within each warp, and then to the warps' results. Every thread gets the outcome.
template <class Value, class Reduce>
FDVL_DEVICE Value over_block(Value own, Reduce over_warp) {
  Value* by_warp = reinterpret_cast<Value*>(shared_memory());
  own = over_warp(own);
  sync_block();  // The last call's results have been read.
  if (lane_index() == 0) by_warp[warp_index()] = own;
  sync_block();
  return over_warp(by_warp[lane_index()]);
}

FDVL_DEVICE float block_sum(float own) {
  return over_block(own, [](float value) { return warp_sum(value); });
}

FDVL_DEVICE Best block_best(Best own) {
  return over_block(own, [](Best best) {
    FDVL_UNROLL for (int mask = kWarpSize / 2; mask > 0; mask /= 2) {
      best.consider({shuffle_xor(best.value, mask), shuffle_xor(best.token, mask)});
    }
    return best;
  });
}

// Returns the best of the thread's tokens. NaN counts as infinity.
FDVL_DEVICE Best own_best(const float* values, int count) {
  Best best;
  for_own_tokens(count, [&](int token) { best.consider({fminf(values[token], INFINITY), token}); });
  return best;
}

// Returns the highest threshold from `low` to 1 that keeps at least `enough` of the measure. A token is kept
// if its weight is at least the threshold. Positive floats are ordered like their bits, so the search runs
// over those.
FDVL_DEVICE float find_threshold(const float* weights, int count, float low, Measure measure, float enough) {
  int bits = bits_of(low);
  int too_high = bits_of(1.f) + 1;
  while (too_high - bits > 1) {
    const int first = bits;
    const int stride = divide_up(too_high - bits, kCandidates + 1);
    float kept[kCandidates] = {};
    for_own_tokens(count, [&](int token) {
      const float weight = weights[token];
      if (bits_of(weight) < first + stride) return;
      FDVL_UNROLL for (int i = 0; i < kCandidates; ++i) {
        if (bits_of(weight) >= first + (i + 1) * stride) kept[i] += measure == Measure::kMass ? weight : 1;
      }
    });
    FDVL_UNROLL for (int i = 0; i < kCandidates; ++i) {
      const int candidate = first + (i + 1) * stride;
      if (block_sum(kept[i]) >= enough && candidate < too_high) {
        bits = candidate;
      } else {
        too_high = min(too_high, candidate);
      }
    }
  }
  return float_of_bits(bits);
}

// Returns a token's random number in (0, 1), by SplitMix64 of the row's key.
FDVL_DEVICE double uniform(const FdvlSampleRow& row, int token) {
  uint64_t z = uint64_t{static_cast<uint32_t>(row.key_high)} << 32 | static_cast<uint32_t>(row.key_low);
  z += static_cast<uint64_t>(token + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  z ^= z >> 31;
  const uint64_t top_52_bits = z >> 12;
  return (static_cast<double>(top_52_bits) + 0.5) * 0x1p-52;
}

// Returns a random token. `weights` begin as the adjusted logits, whose maximum is `largest`.
FDVL_DEVICE int draw(const FdvlSampleRow& row, float* weights, int count, float largest) {
  const float scale = fminf(kLog2E / row.temperature, kMaxScale);
  for_own_tokens(count, [&](int token) { weights[token] = fast_exp2((weights[token] - largest) * scale); });

  float threshold = kMinWeight;
  if (row.top_k > 0) {
    threshold = find_threshold(weights, count, threshold, Measure::kCount, static_cast<float>(row.top_k));
  }
  if (row.top_p < 1) {
    float mass = 0;
    for_own_tokens(count, [&](int token) { mass += weights[token] >= threshold ? weights[token] : 0; });
    threshold = find_threshold(weights, count, threshold, Measure::kMass, row.top_p * block_sum(mass));
  }
  threshold = fmaxf(threshold, row.min_p);

  Best fastest;  // A clock's speed is its weight over an exponential variate.
  FDVL_NO_UNROLL for (int token = thread_index(); token < count; token += kThreads) {
    if (weights[token] < threshold) continue;
    const double u = uniform(row, token);
    // The variate is at least u, so this rules a token out without the logarithm.
    if (weights[token] <= fastest.value * u) continue;
    fastest.consider({weights[token] / static_cast<float>(-log1p(-u)), token});
  }
  return block_best(fastest).token;
}

// Returns the token of a row that has a mask, adjustments or a temperature.
FDVL_DEVICE int choose(const Problem& problem, const FdvlSampleRow& row, const float* logits) {
  const int count = problem.args.vocabulary;
  float* values = problem.values + int64_t{blockIdx.x} * count;
  const int32_t* mask = problem.args.masks + int64_t{blockIdx.x} * divide_up(count, kMaskBits);
  for_own_tokens(count, [&](int token) {
    const bool allowed = !row.masked || ((mask[token / kMaskBits] >> (token % kMaskBits)) & 1);
    values[token] = allowed ? logits[token] : -INFINITY;
  });
  sync_block();  // Any thread may adjust a token.
  for (int i = row.first_adjustment + thread_index(); i < row.end_adjustment; i += kThreads) {
    const FdvlAdjustment adjustment = problem.args.adjustments[i];
    float& value = values[adjustment.token];
    const float penalized = value > 0 ? value / adjustment.penalty : value * adjustment.penalty;
    value = penalized + adjustment.bias;
  }
  sync_block();  // Now each token's own thread reads it.
  const Best best = block_best(own_best(values, count));
  if (!best.finite()) return kFailed;
  return row.temperature != 0 ? draw(row, values, count, best.value) : best.token;
}

__global__ void __launch_bounds__(kThreads) sample(Problem problem) {
  const FdvlSample& args = problem.args;
  const FdvlSampleRow row = args.settings[blockIdx.x];
  const int count = args.vocabulary;
  const float* logits = args.logits + int64_t{blockIdx.x} * count;
  int32_t* ids = args.ids + int64_t{blockIdx.x} * (1 + args.top);

  Best own = own_best(logits, count);
  const Best largest = block_best(own);
  const bool greedy = row.temperature == 0 && !row.masked && row.first_adjustment == row.end_adjustment;
  int chosen;
  if (!largest.finite()) {
    chosen = kFailed;
  } else if (row.forced >= 0) {
    chosen = row.forced;
  } else if (greedy) {
    chosen = largest.token;
  } else {
    chosen = choose(problem, row, logits);
  }
  if (thread_index() == 0) ids[0] = chosen;
  if (chosen < 0 || row.top < 0) return;

  // Logprobs are those of the logits as given: first the chosen token's, and then the best tokens'.
  float total = 0;
  for_own_tokens(count, [&](int token) { total += fast_exp2((logits[token] - largest.value) * kLog2E); });
  const float log_sum_exp = logf(block_sum(total));
  float* logprobs = args.logprobs + int64_t{blockIdx.x} * (1 + args.top);
  if (thread_index() == 0) logprobs[0] = logits[chosen] - largest.value - log_sum_exp;
  // Only the thread whose token was taken looks for its next best.
  for (int rank = 1; rank <= row.top; ++rank) {
    const Best taken = block_best(own);
    if (taken.token != own.token) continue;
    ids[rank] = taken.token;
    logprobs[rank] = taken.value - largest.value - log_sum_exp;
    own = {};
    for_own_tokens(count, [&](int token) {
      const Best next{logits[token], token};
      if (taken.beats(next)) own.consider(next);
    });
  }
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_sample_workspace(const FdvlSample* args, int32_t) {
  return sizeof(float) * args->rows * args->vocabulary;
}

FdvlStatus fdvl_cuda_sample(const FdvlSample* args, const FdvlContext* context) {
  return launch(sample, dim3(args->rows), kThreads, kWarpSize * int{sizeof(Best)}, context->stream,
                Problem{*args, static_cast<float*>(context->workspace)});
}
