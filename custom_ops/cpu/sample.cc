// From each row of logits to its token, without sorting the vocabulary.
#include <numeric>

#include "parallel.h"
#include "vector_math.h"

using namespace fdvl;

namespace {

constexpr float kNever = -INFINITY;

// One thread's. The floats are padded to whole vectors.
struct Scratch {
  Scratch(Workspace& workspace, int count)
      : values(workspace.take<float>(round_up(count, kLanes))), ids(workspace.take<int32_t>(count)) {}
  float* values;
  int32_t* ids;
};

// NaN if any value is.
float largest(const float* values, int count) {
  Vec peak = splat(kNever);
  Ints broken = {};
  for (int i = 0; i < count; i += kLanes) {
    peak = at_least(peak, load(values + i));
    broken |= load(values + i) != load(values + i);
  }
  return sum_lanes(broken != 0 ? splat(NAN) : Vec{}) + max_lane(peak);
}

// The sum of term(values), which must be 0 for padding. Runs are added in double, to keep a long sum exact.
template <class Term>
double total(const float* values, int count, Term term) {
  double sum = 0;
  for (int start = 0; start < count; start += 512) {
    Vec run = {};
    for (int i = start; i < std::min(count, start + 512); i += kLanes) run += term(load(values + i));
    sum += sum_lanes(run);
  }
  return sum;
}

// The highest floor from `low` to 1 for which `enough` holds. Such floats are ordered like their bits.
template <class Condition>
float highest_floor(float low, Condition enough) {
  for (int32_t bits = read_as<int32_t>(&low), high = 0x3f800000; bits < high;) {
    const int32_t middle = bits + (high - bits + 1) / 2;
    if (const float floor = read_as<float>(&middle); enough(floor)) {
      bits = middle, low = floor;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// A number in (0, 1) for each token, by SplitMix64.
double uniform(uint64_t key, int token) {
  uint64_t z = key + (token + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return (double((z ^ z >> 31) >> 12) + 0.5) * 0x1p-52;
}

// `weights` begin as the adjusted logits, of which `peak` is the largest.
int draw(const FdvlSampleRow& row, float* weights, int count, float peak) {
  for (int i = 0; i < count; i += kLanes) {
    store(weights + i, exp2((load(weights + i) - peak) * (kLog2E / row.temperature)));
  }
  const auto kept = [&](float floor, bool weighed) {
    return total(weights, count, [=](Vec w) { return w >= floor ? (weighed ? w : splat(1)) : Vec{}; });
  };
  float floor = 0x1p-100f;
  if (row.top_k > 0) floor = highest_floor(floor, [&](float f) { return kept(f, false) >= row.top_k; });
  if (row.top_p < 1) {
    const double mass = row.top_p * kept(floor, true);
    floor = highest_floor(floor, [&](float f) { return kept(f, true) >= mass; });
  }
  floor = std::max(floor, row.min_p);

  int winner = 0;
  double earliest = INFINITY;
  for (int token = 0; token < count; ++token) {
    if (weights[token] < floor) continue;
    const double u = uniform(uint64_t(uint32_t(row.key_high)) << 32 | uint32_t(row.key_low), token);
    if (u >= earliest * weights[token]) continue;  // the logarithm is no less than u
    if (const double time = -std::log1p(-u) / weights[token]; time < earliest)
      earliest = time, winner = token;
  }
  return winner;
}

// `values` begin as the row's logits.
int choose(const FdvlSample& args, int64_t index, float* values) {
  const FdvlSampleRow& row = args.settings[index];
  const int count = args.vocabulary;
  for (int i = row.first_adjustment; i < row.end_adjustment; ++i) {
    const auto [token, penalty, bias] = args.adjustments[i];
    values[token] = (values[token] > 0 ? values[token] / penalty : values[token] * penalty) + bias;
  }
  const int32_t* mask = args.masks + index * divide_up(count, 32);
  for (int token = 0; row.masked && token < count; ++token) {
    values[token] = mask[token / 32] >> token % 32 & 1 ? values[token] : kNever;
  }
  const float peak = largest(values, count);
  if (!std::isfinite(peak)) return -1;
  return row.temperature ? draw(row, values, count, peak)
                         : int(std::find(values, values + count, peak) - values);
}

void sample_row(const FdvlSample& args, int64_t index, const Scratch& scratch) {
  const FdvlSampleRow& row = args.settings[index];
  const int count = args.vocabulary;
  const float* logits = args.logits + index * count;
  int32_t* ids = args.ids + index * (1 + args.top);
  std::fill(std::copy_n(logits, count, scratch.values), scratch.values + round_up(count, kLanes), kNever);

  const float peak = largest(scratch.values, count);
  const auto exponential = [=](Vec x) { return exp2((x - peak) * kLog2E); };
  const float log_total = row.top < 0 ? 0 : float(std::log(total(scratch.values, count, exponential)));
  ids[0] = !std::isfinite(peak) ? -1 : row.forced >= 0 ? row.forced : choose(args, index, scratch.values);
  if (ids[0] < 0 || row.top < 0) return;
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
    Workspace workspace(static_cast<char*>(context->workspace) + fdvl_cpu_sample_workspace(args, thread));
    sample_row(*args, row, Scratch(workspace, args->vocabulary));
  });
  return FDVL_OK;
}
