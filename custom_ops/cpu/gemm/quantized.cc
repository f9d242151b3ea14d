// Computes a GEMM with 4-bit or 8-bit weights, in integer arithmetic.
//
// Each group of 32 inputs is rounded to 16-bit integers on a scale of its own, and multiplied by the weights'
// codes. That takes half the instructions of widening the codes. As weight = code * scale + offset, a group
// adds (dot(integers, codes) * scale + sum(integers) * offset) * the inputs' scale.
//
// A block multiplies [rows, in] by its panels, into sums of [panels, rows, kPanel]. A panel is rows of kPanel
// 32-bit words, as FdvlDType describes. The rounded inputs lie in the block's spare room as [rows, groups],
// for as many groups at a time as fit.
//
// A code is a weight's unsigned 4-bit or 8-bit integer. A block is one task of the GEMM (block.h), and a
// panel covers kPanel columns of the matrix.
#include "../int16.h"
#include "block.h"

namespace fdvl {
namespace {

constexpr int kGroup = FDVL_GROUP_SIZE;
// A tile has fewer rows, since unpacking needs registers too.
constexpr int kQuantizedTileRows = kTileRows * 2 / 3;
constexpr int kPrefetchBytes = 1024;  // bytes by which prefetches lead, in all streams together
constexpr int kMaxStreams = 4;        // panels that a single row reads side by side
constexpr float kMaxInteger = 32767;  // A group's largest input is rounded to this.
constexpr float kMinPeak = 1e-30f;    // It keeps the scale of an all-zero group above 0.

// Holds one row's group of rounded inputs: input = scale * integer.
struct Inputs {
  int32_t pairs[kGroup / 2];  // two integers each, in the order in which a word yields its codes
  float scale;
  float sum;  // of the integers
};

// Unpacks codes of one width, and rounds inputs into the matching order.
template <int CodeBits>
struct Format {
  // A word yields this many pairs: its codes 0 and kPairs, then 1 and kPairs + 1, and so on.
  static constexpr int kPairs = 16 / CodeBits;
  static constexpr int kWords = CodeBits;                         // rows of codes in a group
  static constexpr int kScaleRows = CodeBits == 4 ? 1 : 0;        // rows of scales and offsets in a group
  static constexpr int kStride = (kWords + kScaleRows) * kPanel;  // words from group to group

  // Returns the codes `pair` and `pair + kPairs` of each word, in the low and the high half of its lane.
  static FDVL_INLINE Ints codes(Bits words, int pair) {
    constexpr uint16_t kCodeMask = (1 << CodeBits) - 1;
    const Shorts shifted = Shorts(words) >> (pair * CodeBits);
    return Ints(pair == kPairs - 1 ? shifted : shifted & kCodeMask);
  }

  // Picks from `a` followed by `b` the inputs that multiply the low halves of successive pairs of codes, or
  // with `High` the high halves.
  template <int High, int... I>
  static FDVL_INLINE Bits partners(Vec a, Vec b, std::integer_sequence<int, I...>) {
    return Bits(shuffle<(I / kPairs * 2 * kPairs + I % kPairs + High * kPairs)...>(a, b));
  }

  // Rounds a group, of which `count` inputs exist. NaN and infinity make the sum NaN, and so the whole row.
  static FDVL_INLINE void round(const float* x, int count, Inputs& inputs) {
    Vec values[kGroup / kLanes];
    Vec peak = splat(kMinPeak);
    Vec sum = {};
    FDVL_UNROLL for (int v = 0; v < kGroup / kLanes; ++v) {
      values[v] = load(x + v * kLanes, count - v * kLanes);
      peak = maximum(peak, magnitude(values[v]));
    }
    peak = fold_lanes(peak, [](Vec a, Vec b) { return maximum(a, b); });
    const Vec inverse = kMaxInteger / peak;
    FDVL_UNROLL for (Vec& value : values) {
      value = fma(value, inverse, splat(kRounder));
      sum += value - kRounder;
    }
    FDVL_UNROLL for (int v = 0; v < kGroup / kLanes; v += 2) {
      constexpr std::make_integer_sequence<int, kLanes> kEach;
      const Bits low = partners<0>(values[v], values[v + 1], kEach);
      const Bits high = partners<1>(values[v], values[v + 1], kEach);
      const Ints pairs = pack_pairs(low, high);
      std::memcpy(inputs.pairs + v / 2 * kLanes, &pairs, sizeof pairs);
    }
    inputs.scale = peak[0] * (1.f / kMaxInteger);
    inputs.sum = fold_lanes(sum, [](Vec a, Vec b) { return a + b; })[0];
  }
};

// Describes a run of groups, whose inputs are rounded for all the block's rows.
struct Span {
  const Inputs* inputs;  // [rows, groups]
  int first;
  int groups;
};

// Adds `Rows` rows times the `Panels` panels first_panel, first_panel + spacing and so on to the sums.
template <int CodeBits, int Rows, int Panels>
__attribute__((noinline)) void add_tile(const Block& block, const Span& span, int first_row, int first_panel,
                                        int spacing) {
  using F = Format<CodeBits>;
  constexpr int kVecs = Panels * kPanelVecs;
  const uint32_t* words[Panels];
  const uint32_t* channel_scales[Panels];
  float* sums[Panels];
  for (int p = 0; p < Panels; ++p) {
    const uint32_t* panel = block.panel<uint32_t>(first_panel + p * spacing);
    words[p] = panel + span.first * F::kStride;
    // With 8 bits, the panel's last row holds each column's only scale and offset.
    channel_scales[p] = panel + block.panel_pitch / 4 - kPanel;
    sums[p] = block.panel_sums(first_panel + p * spacing) + first_row * kPanel;
  }
  const auto prefetch = [&](int row) FDVL_INLINE_LAMBDA {
    FDVL_UNROLL for (int p = 0; p < Panels; ++p) {
      FDVL_UNROLL for (int line = 0; line < 4 * kPanel; line += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const char*>(words[p] + row * kPanel) + kPrefetchBytes / Panels +
                           line);
      }
    }
  };
  const int pitch = span.groups;
  const Inputs* inputs = span.inputs + first_row * pitch;
  for (const Inputs* end = inputs + pitch; inputs < end; ++inputs) {
    Ints dots[Rows][kVecs] = {};
    FDVL_UNROLL_IF_WIDE for (int word = 0; word < F::kWords; ++word) {
      prefetch(word);
      FDVL_UNROLL for (int pair = 0; pair < F::kPairs; ++pair) {
        FDVL_UNROLL for (int v = 0; v < kVecs; ++v) {
          const uint32_t* from = words[v / kPanelVecs] + word * kPanel + v % kPanelVecs * kLanes;
          const Ints codes = F::codes(read_as<Bits>(from), pair);
          FDVL_UNROLL for (int r = 0; r < Rows; ++r) {
            const Ints input_pair = inputs[r * pitch].pairs[word * F::kPairs + pair] + Ints{};
            dots[r][v] = add_pair_products(codes, input_pair, dots[r][v]);
          }
        }
      }
    }
    FDVL_UNROLL for (int v = 0; v < kVecs; ++v) {
      const int p = v / kPanelVecs;
      const int lane = v % kPanelVecs * kLanes;
      const uint32_t* scales = CodeBits == 4 ? words[p] + F::kWords * kPanel : channel_scales[p];
      const Bits scale_and_offset = read_as<Bits>(scales + lane);
      const Vec scale = widen_pairs(scale_and_offset, false);
      const Vec offset = widen_pairs(scale_and_offset, true);
      FDVL_UNROLL for (int r = 0; r < Rows; ++r) {
        const Inputs& own = inputs[r * pitch];
        const Vec product = fma(to_floats(dots[r][v]), scale, offset * own.sum);
        float* sum = sums[p] + r * kPanel + lane;
        store(sum, fma(product, splat(own.scale), load(sum)));
      }
    }
    if (CodeBits == 4) prefetch(F::kWords);
    FDVL_UNROLL for (int p = 0; p < Panels; ++p) words[p] += F::kStride;
  }
}

template <int CodeBits>
void multiply(const Block& block) {
  const int in = block.problem.weight.in;
  const int groups = divide_up(in, kGroup);
  const int max_span_groups = int{kBlockSpare * sizeof(float) / sizeof(Inputs)} / block.rows;
  const int spans = divide_up(groups, max_span_groups);
  const int step = divide_up(groups, spans);
  const int tiles = divide_up(block.rows, kQuantizedTileRows);
  auto* inputs = reinterpret_cast<Inputs*>(block.spare());
  std::fill_n(block.sums, block.panels() * block.rows * kPanel, 0.f);
  for (int start = 0; start < groups; start += step) {
    const Span span{inputs, start, std::min(step, groups - start)};
    for (int r = 0; r < block.rows; ++r) {
      const float* row = block.row(r);
      int k = start * kGroup;
      for (int g = 0; g < span.groups; ++g) {
        Inputs& own = inputs[r * span.groups + g];
        if (k + kGroup <= in) {
          Format<CodeBits>::round(row + k, kGroup, own);  // The constant count makes the loads whole.
        } else {
          Format<CodeBits>::round(row + k, in - k, own);
        }
        k += kGroup;
      }
    }
    if (block.rows == 1) {
      for_streams<std::min(kQuantizedTileRows, kMaxStreams)>(
          block.panels(), [&](auto panels, int first, int spacing) {
            add_tile<CodeBits, 1, panels>(block, span, 0, first, spacing);
          });
      continue;
    }
    for (int panel = 0; panel < block.panels(); ++panel) {
      int first = 0;
      for (int tile = 0; tile < tiles; ++tile) {
        const int count = (block.rows - first) / (tiles - tile);
        with_constant<kQuantizedTileRows>(
            count, [&](auto rows) { add_tile<CodeBits, rows, 1>(block, span, first, panel, 0); });
        first += count;
      }
    }
  }
}

}  // namespace

void multiply_quantized(const Block& block) {
  if (block.problem.weight.dtype == FDVL_UINT4) return multiply<4>(block);
  multiply<8>(block);
}

}  // namespace fdvl
