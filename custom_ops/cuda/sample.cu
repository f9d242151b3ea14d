// From each row of logits to its token, without sorting the vocabulary. A block per row.
//
// A thread always takes the same tokens, so it needs no barrier to read what it wrote for them.
#include "common.cuh"

namespace fdvl::cuda {
namespace {

constexpr int kThreads = kWarp * kWarp;
constexpr int kFloors = 8;  // tried in one pass over the vocabulary
constexpr int kNoToken = INT32_MAX;

struct Problem {
  FdvlSample args;
  float* values;  // [rows, vocabulary]
};

// Of equal values the lower token is better.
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

template <class Body>
FDVL_DEVICE void for_own_tokens(int count, Body body) {
  FDVL_UNROLL_8 for (int token = thread_index(); token < count; token += kThreads) body(token);
}

// `over_warp` is applied within each warp, and then to the warps' results. Every thread gets the outcome.
template <class Value, class Reduce>
FDVL_DEVICE Value over_block(Value own, Reduce over_warp) {
  Value* by_warp = reinterpret_cast<Value*>(shared_memory());
  own = over_warp(own);
  sync_block();  // the last call's results have been read
  if (lane_index() == 0) by_warp[warp_index()] = own;
  sync_block();
  return over_warp(by_warp[lane_index()]);
}

FDVL_DEVICE float block_sum(float own) {
  return over_block(own, [](float value) { return warp_sum(value); });
}

FDVL_DEVICE Best block_best(Best own) {
  return over_block(own, [](Best best) {
    FDVL_UNROLL for (int mask = kWarp / 2; mask > 0; mask /= 2) {
      best.consider({shuffle_xor(best.value, mask), shuffle_xor(best.token, mask)});
    }
    return best;
  });
}

// Among the thread's tokens. NaN counts as infinity.
FDVL_DEVICE Best own_best(const float* values, int count) {
  Best best;
  for_own_tokens(count, [&](int token) { best.consider({fminf(values[token], INFINITY), token}); });
  return best;
}

// The highest floor from `low` to 1 at which the number of weights that reach it, or their sum, is at
// least `enough`. Such floats are ordered like their bits.
FDVL_DEVICE float highest_floor(const float* weights, int count, float low, bool summed, float enough) {
  int bits = bits_of(low), too_high = bits_of(1.f) + 1;
  while (too_high - bits > 1) {
    const int first = bits, stride = divide_up(too_high - bits, kFloors + 1);
    float kept[kFloors] = {};
    for_own_tokens(count, [&](int token) {
      const float weight = weights[token];
      if (bits_of(weight) < first + stride) return;
      FDVL_UNROLL for (int i = 0; i < kFloors; ++i) {
        if (bits_of(weight) >= first + (i + 1) * stride) kept[i] += summed ? weight : 1;
      }
    });
    FDVL_UNROLL for (int i = 0; i < kFloors; ++i) {
      const int floor = first + (i + 1) * stride;
      if (block_sum(kept[i]) >= enough && floor < too_high) {
        bits = floor;
      } else {
        too_high = min(too_high, floor);
      }
    }
  }
  return float_of_bits(bits);
}

// A number in (0, 1) for each token, by SplitMix64.
FDVL_DEVICE double uniform(const FdvlSampleRow& row, int token) {
  uint64_t z = uint64_t{static_cast<uint32_t>(row.key_high)} << 32 | static_cast<uint32_t>(row.key_low);
  z += static_cast<uint64_t>(token + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return (static_cast<double>((z ^ z >> 31) >> 12) + 0.5) * 0x1p-52;
}

// `weights` begin as the adjusted logits, of which `peak` is the largest.
FDVL_DEVICE int draw(const FdvlSampleRow& row, float* weights, int count, float peak) {
  const float scale = fminf(kLog2E / row.temperature, 3e38f);
  for_own_tokens(count, [&](int token) { weights[token] = fast_exp2((weights[token] - peak) * scale); });
  float floor = 0x1p-100f;
  if (row.top_k > 0) floor = highest_floor(weights, count, floor, false, static_cast<float>(row.top_k));
  if (row.top_p < 1) {
    float mass = 0;
    for_own_tokens(count, [&](int token) { mass += weights[token] >= floor ? weights[token] : 0; });
    floor = highest_floor(weights, count, floor, true, row.top_p * block_sum(mass));
  }
  floor = fmaxf(floor, row.min_p);

  Best fastest;  // a clock's speed is its weight over an exponential variate
  FDVL_NO_UNROLL for (int token = thread_index(); token < count; token += kThreads) {
    if (weights[token] < floor) continue;
    const double u = uniform(row, token);
    if (weights[token] <= fastest.value * u) continue;  // the logarithm is no less than u
    fastest.consider({weights[token] / static_cast<float>(-log1p(-u)), token});
  }
  return block_best(fastest).token;
}

// For a row that is not simply greedy.
FDVL_DEVICE int choose(const Problem& problem, const FdvlSampleRow& row, const float* logits) {
  const int count = problem.args.vocabulary;
  float* values = problem.values + int64_t{blockIdx.x} * count;
  const int32_t* mask = problem.args.masks + int64_t{blockIdx.x} * divide_up(count, 32);
  for_own_tokens(count, [&](int token) {
    values[token] = !row.masked || mask[token / 32] >> token % 32 & 1 ? logits[token] : -INFINITY;
  });
  sync_block();  // any thread may adjust a token
  for (int i = row.first_adjustment + thread_index(); i < row.end_adjustment; i += kThreads) {
    const FdvlAdjustment adjustment = problem.args.adjustments[i];
    float& value = values[adjustment.token];
    value = (value > 0 ? value / adjustment.penalty : value * adjustment.penalty) + adjustment.bias;
  }
  sync_block();  // and now its own thread reads it
  const Best best = block_best(own_best(values, count));
  if (!best.finite()) return -1;
  return row.temperature != 0 ? draw(row, values, count, best.value) : best.token;
}

__global__ void __launch_bounds__(kThreads) sample(Problem problem) {
  const FdvlSample& args = problem.args;
  const FdvlSampleRow row = args.settings[blockIdx.x];
  const int count = args.vocabulary;
  const float* logits = args.logits + int64_t{blockIdx.x} * count;
  int32_t* ids = args.ids + int64_t{blockIdx.x} * (1 + args.top);

  Best own = own_best(logits, count);
  const Best peak = block_best(own);
  const bool plain = row.temperature == 0 && !row.masked && row.first_adjustment == row.end_adjustment;
  const int chosen = !peak.finite()    ? -1
                     : row.forced >= 0 ? row.forced
                     : plain           ? peak.token
                                       : choose(problem, row, logits);
  if (thread_index() == 0) ids[0] = chosen;
  if (chosen < 0 || row.top < 0) return;

  float total = 0;
  for_own_tokens(count, [&](int token) { total += fast_exp2((logits[token] - peak.value) * kLog2E); });
  const float log_total = logf(block_sum(total));
  float* logprobs = args.logprobs + int64_t{blockIdx.x} * (1 + args.top);
  if (thread_index() == 0) logprobs[0] = logits[chosen] - peak.value - log_total;
  // Only the thread whose token was taken looks for its next best.
  for (int rank = 1; rank <= row.top; ++rank) {
    const Best taken = block_best(own);
    if (taken.token != own.token) continue;
    ids[rank] = taken.token, logprobs[rank] = taken.value - peak.value - log_total;
    own = {};
    for_own_tokens(count, [&](int token) {
      if (const Best next{logits[token], token}; taken.beats(next)) own.consider(next);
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
  return launch(sample, dim3(args->rows), kThreads, kWarp * int{sizeof(Best)}, context->stream,
                Problem{*args, static_cast<float*>(context->workspace)});
}
