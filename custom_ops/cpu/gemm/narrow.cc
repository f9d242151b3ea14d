// Rows times weights of any type, in 16-bit integers. Both are rounded slab by slab as they are copied to
// the caches, so an outlier coarsens only its own slab, and a row's result depends on no other row.
#include "../narrow.h"
#include "sources.h"

namespace fdvl {
namespace {

constexpr int kSlab = 384;
constexpr int kLinePairs = kCacheLine / sizeof(int32_t), kLine = 2 * kLinePairs;
static_assert(kLine % FDVL_GROUP_SIZE == 0 && kSlab % kLine == 0);
static_assert((kNarrowBlockRows + kPanel) * (kSlab / 2 + 1) <= kBlockSpare);

struct Slab {
  explicit Slab(const Block& block)
      : rows(reinterpret_cast<int32_t*>(block.spare())),
        weights(rows + kNarrowBlockRows * kSlab / 2),
        weight_units(reinterpret_cast<float*>(weights + kPanel * kSlab / 2)),
        row_units(weight_units + kPanel) {}

  int start = 0, depth = 0, lines = 0;
  int32_t* rows;     // for each tile [lines, its rows, kLinePairs], so that it reads one stream
  int32_t* weights;  // [pairs, kPanel]; those beyond the depth meet zeros
  float *weight_units, *row_units;
};

void round_rows(const Block& block, const Slab& slab) {
  constexpr int kRun = std::min(kLanes, 8);  // rows that stay in the L1 cache between their two readings
  const int depth = slab.depth, lines = slab.lines;
  const auto source = [&](int row) { return block.row(std::min(row, block.rows - 1)) + slab.start; };
  float factors[kRun];
  for (int row = 0; row < block.rows; ++row) {
    if (row % kRun == 0) {
      find_units([&](int r) { return source(row + r); }, std::min(kRun, block.rows - row), depth,
                 slab.row_units + row, factors);
    }
    const int first = row - row % kTileRows;
    const unsigned pitch = std::min(kTileRows, block.rows - first) * kLinePairs;
    int32_t* to = slab.rows + (first * lines + row - first) * kLinePairs;
    const float* later = source(row + kRun);
    round_row(source(row), factors[row % kRun], depth, lines * kLine, [=](unsigned i) FDVL_INLINE_LAMBDA {
      __builtin_prefetch(later + i);
      return to + i / kLine * pitch + i % kLine / 2;
    });
  }
}

template <class Source>
void round_weights(const Block& block, int panel, const Slab& slab) {
  Vec evens[kPanelVecs] = {}, odds[kPanelVecs] = {}, factors[kPanelVecs];
  Source::each(block, panel, slab.start, slab.depth, [&](int, int v, Vec even, Vec odd) FDVL_INLINE_LAMBDA {
    evens[v] = fma(even, even, evens[v]), odds[v] = fma(odd, odd, odds[v]);
  });
  FDVL_EACH(v, kPanelVecs) {
    const Vec units = units_of(evens[v] + odds[v]);
    store(slab.weight_units + v * kLanes, units);
    factors[v] = 1 / units;
  }
  int32_t* const to = slab.weights;
  Source::each(
      block, panel, slab.start, slab.depth, [&](int pair, int v, Vec even, Vec odd) FDVL_INLINE_LAMBDA {
        store(to + pair * kPanel + v * kLanes, paired(nearest(even, factors[v]), nearest(odd, factors[v])));
      });
}

// With each line of its rows, it prefetches `fetches` cache lines from `upcoming`.
template <int Rows>
__attribute__((noinline)) void add_tile(const Slab& slab, int first, float* sums, const char* upcoming,
                                        int fetches) {
  const int32_t *rows = slab.rows + first * slab.lines * kLinePairs, *weights = slab.weights;
  NarrowTile<Rows> tile = {};
  FDVL_UNROLL for (int i = 0; i < Rows * kPanel; i += kLinePairs) __builtin_prefetch(sums + i, 1);
  for (int line = slab.lines; line > 0; --line, rows += Rows * kLinePairs, weights += kLinePairs * kPanel) {
    for (int i = 0; i < fetches; ++i, upcoming += kCacheLine) __builtin_prefetch(upcoming, 0, 2);
    FDVL_UNROLL_IF_WIDE for (int k = 0; k < kLinePairs; ++k) {
      if (k < Rows) __builtin_prefetch(rows + (2 * Rows + k) * kLinePairs);
      tile.add_outer_product([&](int r) FDVL_INLINE_LAMBDA { return rows[r * kLinePairs + k]; },
                             weights + k * kPanel);
    }
  }
  const float *row_units = slab.row_units + first, *weight_units = slab.weight_units;
  const bool resumed = slab.start > 0;
  tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA {
    float* to = sums + r * kPanel + v * kLanes;
    store(to, fma(sum * load(weight_units + v * kLanes), splat(row_units[r]), resumed ? load(to) : Vec{}));
  });
}

template <class Source>
void multiply(const Block& block) {
  constexpr int kFetches = kLine * kPanel * Source::kBitsPerWeight / 8 / kCacheLine;  // for a line's depths
  const int in = block.problem.weight.in, step = round_up(divide_up(in, divide_up(in, kSlab)), kLine);
  const int share = divide_up(kFetches, divide_up(block.rows, kTileRows));
  for (Slab slab(block); slab.start < in; slab.start += step) {
    slab.depth = std::min(step, in - slab.start), slab.lines = divide_up(slab.depth, kLine);
    round_rows(block, slab);
    for (int panel = 0; panel < block.panels(); ++panel) {
      round_weights<Source>(block, panel, slab);
      const bool last = panel + 1 == block.panels();
      const void* upcoming = Source::position(block, last ? 0 : panel + 1, slab.start + last * step);
      for_runs<kTileRows>(block.rows, [&](int first, auto rows) {
        const int fetched = first / kTileRows * share;
        add_tile<rows>(slab, first, block.panel_sums(panel) + first * kPanel,
                       static_cast<const char*>(upcoming) + fetched * slab.lines * kCacheLine,
                       fetched < kFetches ? share : 0);
      });
    }
  }
}

}  // namespace

void multiply_narrow(const Block& block) {
  const FdvlMatrix& weight = block.problem.weight;
  if (compact(weight)) return multiply<CompactSource>(block);
  if (weight.dtype == FDVL_UINT4) return multiply<QuantizedSource<4>>(block);
  if (weight.dtype == FDVL_UINT8) return multiply<QuantizedSource<8>>(block);
  with_type(weight.dtype, [&](auto type) { multiply<PlainSource<decltype(type)>>(block); });
}

}  // namespace fdvl
