// Samples a token from each row of logits, without sorting the vocabulary.
//
// A task copies one row of the [rows, vocabulary] logits to its thread's scratch, and applies penalties,
// biases and the mask. It turns the logits into weights, of which the largest is 1. Top-k, top-p and min-p
// each come down to a threshold on the weights; the first two are found by bisection. The tokens that are
// left run a race of exponential clocks. The ids and logprobs are [rows, 1 + top].
#include <numeric>

#include "parallel.h"
#include "vector_math.h"

using namespace fdvl;

namespace {

constexpr float kMaskedLogit = -INFINITY;
constexpr int kTokensPerMaskWord = 32;
constexpr int kFailed = -1;              // stands for a row whose logits are not finite
constexpr float kMinWeight = 0x1p-100f;  // exp2 gives 0 below this

// Holds one thread's copy of a row. The floats are padded to whole vectors.
struct Scratch {
  Scratch(Workspace& workspace, int count)
      : values(workspace.take<float>(round_up(count, kLanes))), ids(workspace.take<int32_t>(count)) {}
  float* values;
  int32_t* ids;
};

// Returns the largest value, or NaN if any value is NaN.
float max_or_nan(const float* values, int count) {
  Vec peak = splat(kMaskedLogit);
  Ints has_nan = {};
  for (int i = 0; i < count; i += kLanes) {
    peak = maximum(peak, load(values + i));
    has_nan |= load(values + i) != load(values + i);
  }
  const float nan_or_zero = sum_lanes(has_nan != 0 ? splat(NAN) : Vec{});
  return nan_or_zero + max_lane(peak);
}

// Returns the sum of term(values), which must be 0 for padding. Runs are added in double, to keep a long sum
// exact.
template <class Term>
double sum_terms(const float* values, int count, Term term) {
  constexpr int kRunLength = 512;  // values
  double sum = 0;
  for (int start = 0; start < count; start += kRunLength) {
    Vec run = {};
    for (int i = start; i < std::min(count, start + kRunLength); i += kLanes) run += term(load(values + i));
    sum += sum_lanes(run);
  }
  return sum;
}

// Returns the highest threshold from `low` to 1 for which `keeps_enough` holds. It bisects the bits, since
// such floats are ordered like their bits.
template <class Condition>
float highest_threshold(float low, Condition keeps_enough) {
  constexpr int32_t kBitsOfOne = 0x3f800000;
  int32_t low_bits = read_as<int32_t>(&low);
  int32_t high_bits = kBitsOfOne;
  while (low_bits < high_bits) {
    const int32_t middle_bits = low_bits + (high_bits - low_bits + 1) / 2;
    const float middle = read_as<float>(&middle_bits);
    if (keeps_enough(middle)) {
      low_bits = middle_bits;
      low = middle;
    } else {
      high_bits = middle_bits - 1;
    }
  }
  return low;
}

// Returns a token's random number in (0, 1), by SplitMix64.
double uniform(uint64_t key, int token) {
  uint64_t z = key + (token + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  z ^= z >> 31;
  return (double(z >> 12) + 0.5) * 0x1p-52;
}

// Returns the smallest weight that top-k, top-p and min-p let through.
float find_threshold(const FdvlSampleRow& row, const float* weights, int count) {
  const auto kept_tokens = [&](float threshold) {
    return sum_terms(weights, count, [=](Vec w) { return w >= threshold ? splat(1) : Vec{}; });
  };
  const auto kept_mass = [&](float threshold) {
    return sum_terms(weights, count, [=](Vec w) { return w >= threshold ? w : Vec{}; });
  };
  float threshold = kMinWeight;
  if (row.top_k > 0) {
    threshold = highest_threshold(threshold, [&](float t) { return kept_tokens(t) >= row.top_k; });
  }
  if (row.top_p < 1) {
    const double mass = row.top_p * kept_mass(threshold);
    threshold = highest_threshold(threshold, [&](float t) { return kept_mass(t) >= mass; });
  }
  return std::max(threshold, row.min_p);
}

// Draws a token at random. `weights` begin as the adjusted logits, of which `peak` is the largest.
int draw(const FdvlSampleRow& row, float* weights, int count, float peak) {
  for (int i = 0; i < count; i += kLanes) {
    store(weights + i, exp2((load(weights + i) - peak) * (kLog2E / row.temperature)));
  }
  const float threshold = find_threshold(row, weights, count);

  const uint64_t key = (uint64_t(uint32_t(row.key_high)) << 32) | uint32_t(row.key_low);
  int winner = 0;
  double earliest = INFINITY;
  for (int token = 0; token < count; ++token) {
    if (weights[token] < threshold) continue;
    const double u = uniform(key, token);
    // -log(1 - u) is at least u, so most tokens lose without a logarithm.
    if (u >= earliest * weights[token]) continue;
    const double time = -std::log1p(-u) / weights[token];
    if (time < earliest) {
      earliest = time;
      winner = token;
    }
  }
  return winner;
}

// Adjusts and masks a row, and returns its token. `values` begin as the row's logits.
int choose(const FdvlSample& args, int64_t index, float* values) {
  const FdvlSampleRow& row = args.settings[index];
  const int count = args.vocabulary;
  for (int i = row.first_adjustment; i < row.end_adjustment; ++i) {
    const auto [token, penalty, bias] = args.adjustments[i];
    const float penalized = values[token] > 0 ? values[token] / penalty : values[token] * penalty;
    values[token] = penalized + bias;
  }
  if (row.masked) {
    const int32_t* mask = args.masks + index * divide_up(count, kTokensPerMaskWord);
    for (int token = 0; token < count; ++token) {
      const bool is_allowed = (mask[token / kTokensPerMaskWord] >> (token % kTokensPerMaskWord)) & 1;
      values[token] = is_allowed ? values[token] : kMaskedLogit;
    }
  }
  const float peak = max_or_nan(values, count);
  if (!std::isfinite(peak)) return kFailed;
  if (row.temperature == 0) return int(std::find(values, values + count, peak) - values);
  return draw(row, values, count, peak);
}

// Writes a row's token and, if the row asks for them, its best tokens and the logprobs.
void sample_row(const FdvlSample& args, int64_t index, const Scratch& scratch) {
  const FdvlSampleRow& row = args.settings[index];
  const int count = args.vocabulary;
  const float* logits = args.logits + index * count;
  int32_t* ids = args.ids + index * (1 + args.top);
  std::copy_n(logits, count, scratch.values);
  std::fill(scratch.values + count, scratch.values + round_up(count, kLanes), kMaskedLogit);

  // The logprobs are those of the logits as given, so their total is found before `choose` changes the copy.
  const bool wants_logprobs = row.top >= 0;
  const float peak = max_or_nan(scratch.values, count);
  const auto exponential = [=](Vec x) { return exp2((x - peak) * kLog2E); };
  const float log_total = wants_logprobs ? float(std::log(sum_terms(scratch.values, count, exponential))) : 0;

  if (!std::isfinite(peak)) {
    ids[0] = kFailed;
  } else if (row.forced >= 0) {
    ids[0] = row.forced;
  } else {
    ids[0] = choose(args, index, scratch.values);
  }
  if (ids[0] < 0 || !wants_logprobs) return;

  if (row.top > 0) {
    std::iota(scratch.ids, scratch.ids + count, 0);
    std::partial_sort_copy(scratch.ids, scratch.ids + count, ids + 1, ids + 1 + row.top, [=](int a, int b) {
      return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
    });
  }
  float* logprobs = args.logprobs + index * (1 + args.top);
  for (int i = 0; i <= row.top; ++i) logprobs[i] = logits[ids[i]] - peak - log_total;
}

}  // namespace

size_t fdvl_cpu_sample_workspace(const FdvlSample* args, int32_t threads) {
  return workspace_bytes<Scratch>(args->vocabulary) * threads;
}

FdvlStatus fdvl_cpu_sample(const FdvlSample* args, const FdvlContext* context) {
  parallel_for(context->threads, args->rows, [&](int row, int thread) {
    const size_t offset = workspace_bytes<Scratch>(args->vocabulary) * thread;
    Workspace workspace(static_cast<char*>(context->workspace) + offset);
    sample_row(*args, row, Scratch(workspace, args->vocabulary));
  });
  return FDVL_OK;
}
