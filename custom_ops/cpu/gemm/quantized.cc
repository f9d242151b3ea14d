// Products with quantized panels. Each group of 32 inputs is rounded to 16-bit integers on a scale of its
// own, and meets the codes in integer arithmetic: that takes half the instructions of widening them.
#include "../int16.h"
#include "block.h"

namespace fdvl {
namespace {

constexpr int kGroup = FDVL_GROUP_SIZE;
constexpr int kCodeRows = kTileRows * 2 / 3;  // of a tile: unpacking needs registers too
constexpr int kAhead = 1024;                  // bytes by which prefetches lead, in all streams together

// input = scale * integer
struct Inputs {
  int32_t pairs[kGroup / 2];  // two integers each, in the order in which a word yields its codes
  float scale, sum;           // the sum is of the integers
};

template <int CodeBits>
struct Format {
  static constexpr int kPairs =
      16 / CodeBits;                       // a word yields its codes 0 and kPairs, then 1 and kPairs + 1...
  static constexpr int kWords = CodeBits;  // rows of codes in a group
  static constexpr int kStride = (kWords + (CodeBits == 4)) * kPanel;  // words from group to group

  static FDVL_INLINE Ints codes(Bits words, int pair) {
    const Shorts shifted = Shorts(words) >> (pair * CodeBits);
    return Ints(pair == kPairs - 1 ? shifted : shifted & uint16_t{(1 << CodeBits) - 1});
  }

  // The inputs that meet the low halves of successive pairs, or the high halves.
  template <int High, int... I>
  static FDVL_INLINE Bits partners(Vec a, Vec b, std::integer_sequence<int, I...>) {
    return Bits(shuffle<(I / kPairs * 2 * kPairs + I % kPairs + High * kPairs)...>(a, b));
  }

  // NaN and infinity make the sum NaN, and so the whole row.
  static FDVL_INLINE void round(const float* x, int count, Inputs& inputs) {
    Vec values[kGroup / kLanes], peak = splat(1e-30f), sum = {};
    FDVL_UNROLL for (int v = 0; v < kGroup / kLanes; ++v) {
      values[v] = load(x + v * kLanes, count - v * kLanes);
      peak = at_least(peak, Vec(Bits(values[v]) & 0x7fffffff));
    }
    peak = fold_lanes(peak, [](Vec a, Vec b) { return at_least(a, b); });
    const Vec inverse = 32767.f / peak;
    FDVL_UNROLL for (Vec& value : values) {
      value = fma(value, inverse, splat(kRounder));
      sum += value - kRounder;
    }
    FDVL_UNROLL for (int v = 0; v < kGroup / kLanes; v += 2) {
      constexpr std::make_integer_sequence<int, kLanes> kEach;
      const Bits low = partners<0>(values[v], values[v + 1], kEach),
                 high = partners<1>(values[v], values[v + 1], kEach);
      const Bits pairs = (low & 0xffff) | high << 16;
      std::memcpy(inputs.pairs + v / 2 * kLanes, &pairs, sizeof pairs);
    }
    inputs.scale = peak[0] * (1.f / 32767);
    inputs.sum = fold_lanes(sum, [](Vec a, Vec b) { return a + b; })[0];
  }
};

// A run of groups, whose inputs are rounded for all the block's rows.
struct Span {
  const Inputs* inputs;  // [rows, groups]
  int first, groups;
};

// sums += `Rows` rows times the `Panels` panels first_panel, first_panel + spacing and so on.
template <int CodeBits, int Rows, int Panels>
__attribute__((noinline)) void add_tile(const Block& block, const Span& span, int first_row, int first_panel,
                                        int spacing) {
  using F = Format<CodeBits>;
  constexpr int kVecs = Panels * kPanelVecs;
  const uint32_t *words[Panels], *channel_scales[Panels];
  float* sums[Panels];
  for (int p = 0; p < Panels; ++p) {
    const uint32_t* panel = block.panel<uint32_t>(first_panel + p * spacing);
    words[p] = panel + span.first * F::kStride;
    channel_scales[p] = panel + block.panel_bytes / 4 - kPanel;
    sums[p] = block.panel_sums(first_panel + p * spacing) + first_row * kPanel;
  }
  const auto prefetch = [&](int row) FDVL_INLINE_LAMBDA {
    FDVL_UNROLL for (int p = 0; p < Panels; ++p) {
      FDVL_UNROLL for (int line = 0; line < 4 * kPanel; line += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const char*>(words[p] + row * kPanel) + kAhead / Panels + line);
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
          const Ints codes =
              F::codes(read_as<Bits>(words[v / kPanelVecs] + word * kPanel + v % kPanelVecs * kLanes), pair);
          FDVL_UNROLL for (int r = 0; r < Rows; ++r) {
            dots[r][v] = add_pair_products(codes, inputs[r * pitch].pairs[word * F::kPairs + pair] + Ints{},
                                           dots[r][v]);
          }
        }
      }
    }
    FDVL_UNROLL for (int v = 0; v < kVecs; ++v) {
      const int p = v / kPanelVecs, lane = v % kPanelVecs * kLanes;
      const Bits both =
          read_as<Bits>((CodeBits == 4 ? words[p] + F::kWords * kPanel : channel_scales[p]) + lane);
      const Vec scale = Vec(both << 16), offset = Vec(both & 0xffff0000);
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
  const int in = block.problem.weight.in, groups = divide_up(in, kGroup);
  const int room = int{kBlockSpare * sizeof(float) / sizeof(Inputs)} / block.rows;
  const int step = divide_up(groups, divide_up(groups, room)), tiles = divide_up(block.rows, kCodeRows);
  auto* inputs = reinterpret_cast<Inputs*>(block.spare());
  std::fill_n(block.sums, block.panels() * block.rows * kPanel, 0.f);
  for (int start = 0; start < groups; start += step) {
    const Span span{inputs, start, std::min(step, groups - start)};
    for (int r = 0; r < block.rows; ++r) {
      const float* row = block.row(r);
      for (int g = 0, k = start * kGroup; g < span.groups; ++g, k += kGroup) {
        Inputs& own = inputs[r * span.groups + g];
        k + kGroup <= in ? Format<CodeBits>::round(row + k, kGroup, own)
                         : Format<CodeBits>::round(row + k, in - k, own);
      }
    }
    if (block.rows == 1) {
      for_streams<std::min(kCodeRows, 4)>(block.panels(), [&](auto panels, int first, int spacing) {
        add_tile<CodeBits, 1, panels>(block, span, 0, first, spacing);
      });
      continue;
    }
    for (int panel = 0; panel < block.panels(); ++panel) {
      for (int tile = 0, first = 0; tile < tiles; ++tile) {
        const int count = (block.rows - first) / (tiles - tile);
        with_constant<kCodeRows>(
            count, [&](auto rows) { add_tile<CodeBits, rows, 1>(block, span, first, panel, 0); });
        first += count;
      }
    }
  }
}

}  // namespace

void multiply_quantized(const Block& block) {
  block.problem.weight.dtype == FDVL_UINT4 ? multiply<4>(block) : multiply<8>(block);
}

}  // namespace fdvl
