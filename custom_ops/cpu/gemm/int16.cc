// Computes the int16 GEMM: float32 rows times weights of any type, both rounded to 16-bit integers.
//
// A block multiplies [rows, in] by its panels, into float32 sums of [panels, rows, kPanel]. `in` is cut into
// slabs of up to kSlab inputs. A slab of the block's rows is rounded into the L2 cache, and then one panel of
// weights after another into the L1 cache; `Slab` shows their layouts. A tile adds up a slab in 32-bit
// integers, and then scales its result and adds it to the sums. Each row and each column has its own unit in
// each slab, so a row's result depends on no other row.
//
// A block is one task of the GEMM (block.h), and a panel is kPanel columns of the matrix. ../int16.h explains
// pairs, units and cross terms. A `Source` (sources.h) reads one format of weights as float32.
#include "../int16.h"

#include <cmath>
#include <cstdlib>
#include <new>

#include "sources.h"

namespace fdvl {
namespace {

constexpr int kSlab = 384;  // inputs
constexpr int kLinePairs = kCacheLine / sizeof(int32_t);
constexpr int kLine = 2 * kLinePairs;  // inputs in a cache line of integers
static_assert(kLine % FDVL_GROUP_SIZE == 0 && kSlab % kLine == 0);

// Each gives a Euclidean length and a largest entry. Rows have more outliers than weights, so they get the
// larger entries.
constexpr Bounds kRowBounds{40000, 20000};
constexpr Bounds kWeightBounds{53000, 12700};
static_assert(are_compatible(kRowBounds, kWeightBounds));

// Rows are rounded in runs, which stay in the L1 cache between their two readings.
constexpr int kRowRun = std::min(kLanes, 8);

// Holds a run of inputs, for all the block's rows and one of its panels. It lies in the block's spare room.
struct alignas(kCacheLine) Slab {
  int32_t rows[kInt16BlockRows * kSlab / 2];  // for each tile [lines, its rows, kLinePairs]: one stream
  int32_t weights[kSlab / 2 * kPanel];        // [pairs, kPanel], with zeros beyond the depth
  float weight_units[kPanel];
  int32_t weight_cross_terms[kPanel];
  // If the slab is balanced, each input is multiplied by its gain, and its weights by the inverse.
  float gains[kSlab];
  float inverse_gains[kSlab];
  float balanced_rows[kRowRun][kSlab];
  float row_units[kInt16BlockRows];
  int32_t row_cross_terms[kInt16BlockRows];
  int start;  // the first input
  int depth;  // the number of inputs
  int lines;  // the cache lines that a rounded row takes
  bool is_balanced;
};
static_assert(sizeof(Slab) <= kBlockSpare * sizeof(float));

// Writes the exponent of the typical weight of each of the slab's inputs, or 0 if its weights are zeros.
// The matrix's first and last panels serve as the sample, so that every block of the matrix finds the same.
template <class Source>
void find_weight_exponents(const Block& block, Slab& slab, int32_t* exponents) {
  Block whole = block;
  whole.first_panel = 0;
  whole.out_panels = divide_up(block.problem.weight.out, kPanel);
  static_assert(sizeof slab.weights >= kSlab * sizeof(Vec));
  float* const sums = reinterpret_cast<float*>(slab.weights);  // [inputs, kLanes]
  const int inputs = slab.lines * kLine;
  std::memset(sums, 0, inputs * sizeof(Vec));
  const auto add = [&](int pair, int, Vec even, Vec odd) FDVL_INLINE_LAMBDA {
    float* const to = sums + 2 * pair * kLanes;
    store(to, load(to) + magnitude(even));
    store(to + kLanes, load(to + kLanes) + magnitude(odd));
  };
  for (const int panel : {0, whole.panels() - 1}) Source::each(whole, panel, slab.start, slab.depth, add);
  for (int k = 0; k < inputs; k += kLanes) {
    Vec each[kLanes];
    FDVL_EACH(i, kLanes) each[i] = load(sums + (k + i) * kLanes);
    store(exponents + k, Ints((Bits(sum_each(each)) >> kMantissaBits) & kExponentMask));
  }
}

// Chooses the slab's gains, and sets `is_balanced` if any input needs one.
//
// An input that is always huge, with tiny weights to match, would take all the bits of its row's integers.
// The reverse would take those of a column. So, as in SmoothQuant, such an input is multiplied by a power of
// two and its weights are divided by it. That moves their exponent three quarters of the way to the mean.
template <class Source>
void balance(const Block& block, Slab& slab) {
  constexpr int kUsualSpread = 4;  // Inputs whose weights are within 2^4 of the mean are left as they are.
  constexpr int kMaxShift = 9;     // This bounds the harm if the sample is unlike the other panels.
  int32_t exponents[kSlab];
  find_weight_exponents<Source>(block, slab, exponents);
  int total = 0;
  int count = 0;
  for (int k = 0; k < slab.depth; ++k) {
    total += exponents[k];
    count += exponents[k] > 0;
  }
  const int mean = count ? (total + count / 2) / count : 0;
  const auto is_unusual = [&](int32_t exponent) {
    return exponent != 0 && std::abs(exponent - mean) > kUsualSpread;
  };
  slab.is_balanced = std::any_of(exponents, exponents + slab.depth, is_unusual);
  if (!slab.is_balanced) return;

  std::fill_n(slab.gains, kSlab, 1.f);
  std::fill_n(slab.inverse_gains, kSlab, 1.f);
  for (int k = 0; k < slab.depth; ++k) {
    if (!is_unusual(exponents[k])) continue;
    const int shift = std::clamp((exponents[k] - mean) * 3 / 4, -kMaxShift, kMaxShift);
    slab.gains[k] = std::ldexp(1.f, shift);
    slab.inverse_gains[k] = std::ldexp(1.f, -shift);
  }
}

// Locates a row's pairs in the slab, by its first line and the distance to each next one.
struct RowPlace {
  RowPlace(const Block& block, Slab& slab, int row) {
    const int tile_start = row - row % kTileRows;
    first = slab.rows + (tile_start * slab.lines + row - tile_start) * kLinePairs;
    pitch = std::min(kTileRows, block.rows - tile_start) * kLinePairs;
  }

  FDVL_INLINE int32_t* pair(unsigned index) const {
    return first + index / kLinePairs * pitch + index % kLinePairs;
  }

  int32_t* first;
  unsigned pitch;
};

// Rounds the `count` rows from `first` on into the slab, with their units and cross terms.
void round_run(const Block& block, Slab& slab, int first, int count) {
  const int depth = slab.depth;
  const float* sources[kRowRun];
  for (int r = 0; r < count; ++r) {
    const float* row = block.row(first + r) + slab.start;
    sources[r] = slab.is_balanced ? slab.balanced_rows[r] : row;
    if (!slab.is_balanced) continue;
    for_vectors(depth, [&](int i, int n) FDVL_INLINE_LAMBDA {
      store(slab.balanced_rows[r] + i, load(row + i, n) * load(slab.gains + i));
    });
  }
  float factors[kRowRun];
  find_units([&](int r) { return sources[r]; }, count, depth, kRowBounds, slab.row_units + first, factors);
  for (int r = 0; r < count; ++r) {
    const RowPlace place(block, slab, first + r);
    const float* later = block.row(std::min(first + r + kRowRun, block.rows - 1)) + slab.start;
    round_row(sources[r], factors[r], depth, slab.lines * kLine, [=](unsigned i) FDVL_INLINE_LAMBDA {
      __builtin_prefetch(later + i);
      return place.pair(i / 2);
    });
  }
  if (!kWinograd) return;
  for (int r = 0; r < count; ++r) {
    const RowPlace place(block, slab, first + r);
    const auto vector = [=](unsigned i) FDVL_INLINE_LAMBDA { return place.pair(i * kLanes); };
    slab.row_cross_terms[first + r] = row_cross_term(slab.lines * kLinePairs / kLanes, vector);
  }
}

// Rounds a panel's part of the slab. One pass finds each column's unit, and a second one writes the integers.
template <class Source>
void round_weights(const Block& block, int panel, Slab& slab) {
  const float* const inverse_gains = slab.is_balanced ? slab.inverse_gains : nullptr;
  const auto each = [&](auto body) FDVL_INLINE_LAMBDA {
    Source::each(block, panel, slab.start, slab.depth,
                 [&](int pair, int v, Vec even, Vec odd) FDVL_INLINE_LAMBDA {
                   if (inverse_gains) {
                     even *= inverse_gains[2 * pair];
                     odd *= inverse_gains[2 * pair + 1];
                   }
                   body(pair, v, even, odd);
                 });
  };

  Vec even_squares[kPanelVecs] = {};
  Vec odd_squares[kPanelVecs] = {};
  Vec largest[kPanelVecs] = {};
  each([&](int, int v, Vec even, Vec odd) FDVL_INLINE_LAMBDA {
    even_squares[v] = fma(even, even, even_squares[v]);
    odd_squares[v] = fma(odd, odd, odd_squares[v]);
    largest[v] = maximum(largest[v], maximum(magnitude(even), magnitude(odd)));
  });
  Vec factors[kPanelVecs];
  FDVL_EACH(v, kPanelVecs) {
    const Vec units = choose_units(even_squares[v] + odd_squares[v], largest[v], kWeightBounds);
    store(slab.weight_units + v * kLanes, units);
    factors[v] = 1 / units;
  }

  int32_t* const to = slab.weights;
  const int pairs = slab.lines * kLinePairs;
  std::fill(to + slab.depth / 2 * kPanel, to + pairs * kPanel, 0);
  each([&](int pair, int v, Vec even, Vec odd) FDVL_INLINE_LAMBDA {
    store(to + pair * kPanel + v * kLanes,
          pack_pairs(round_scaled(even, factors[v]), round_scaled(odd, factors[v])));
  });
  if (kWinograd) column_cross_terms(to, pairs, slab.weight_cross_terms);
}

// Adds the slab's products for `Rows` rows from `first` on to `sums`. With each line of its rows, it
// prefetches `fetches` cache lines from `upcoming`.
template <int Rows>
__attribute__((noinline)) void add_tile(const Slab& slab, int first, float* sums, const char* upcoming,
                                        int fetches) {
  const int32_t* rows = slab.rows + first * slab.lines * kLinePairs;
  const int32_t* weights = slab.weights;
  Int16Tile<Rows> tile(slab.row_cross_terms + first, slab.weight_cross_terms);
  FDVL_UNROLL for (int i = 0; i < Rows * kPanel; i += kLinePairs) __builtin_prefetch(sums + i, 1);
  for (int line = slab.lines; line > 0; --line) {
    for (int i = 0; i < fetches; ++i) {
      __builtin_prefetch(upcoming, 0, 2);
      upcoming += kCacheLine;
    }
    FDVL_UNROLL_IF_WIDE for (int k = 0; k < kLinePairs; k += 2) {
      FDVL_EACH(step, 2) {
        if (k + step < Rows) __builtin_prefetch(rows + (2 * Rows + k + step) * kLinePairs);
      }
      tile.add_two_steps([&](int r, int step) FDVL_INLINE_LAMBDA { return rows[r * kLinePairs + k + step]; },
                         weights + k * kPanel);
    }
    rows += Rows * kLinePairs;
    weights += kLinePairs * kPanel;
  }
  const float* row_units = slab.row_units + first;
  const float* weight_units = slab.weight_units;
  const bool resumed = slab.start > 0;
  tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA {
    float* to = sums + r * kPanel + v * kLanes;
    store(to, fma(sum * load(weight_units + v * kLanes), splat(row_units[r]), resumed ? load(to) : Vec{}));
  });
}

template <class Source>
void multiply(const Block& block) {
  // The tiles share out the prefetching of the next panel, in which kLine inputs take kFetches cache lines.
  constexpr int kFetches = kLine * kPanel * Source::kBitsPerWeight / 8 / kCacheLine;
  const int in = block.problem.weight.in;
  const int slabs = divide_up(in, kSlab);
  const int step = round_up(divide_up(in, slabs), kLine);
  const int tiles = divide_up(block.rows, kTileRows);
  const int fetches_per_tile = divide_up(kFetches, tiles);
  Slab& slab = *new (block.spare()) Slab;
  for (slab.start = 0; slab.start < in; slab.start += step) {
    slab.depth = std::min(step, in - slab.start);
    slab.lines = divide_up(slab.depth, kLine);
    balance<Source>(block, slab);
    for (int row = 0; row < block.rows; row += kRowRun) {
      round_run(block, slab, row, std::min(kRowRun, block.rows - row));
    }
    for (int panel = 0; panel < block.panels(); ++panel) {
      round_weights<Source>(block, panel, slab);
      // After the last panel comes the first one's next slab.
      const bool is_last = panel + 1 == block.panels();
      const int next_panel = is_last ? 0 : panel + 1;
      const int next_start = is_last ? slab.start + step : slab.start;
      const void* upcoming = Source::position(block, next_panel, next_start);
      for_runs<kTileRows>(block.rows, [&](int first, auto rows) {
        const int fetched = first / kTileRows * fetches_per_tile;
        const int own_fetches = fetched < kFetches ? fetches_per_tile : 0;
        const char* own_upcoming = static_cast<const char*>(upcoming) + fetched * slab.lines * kCacheLine;
        add_tile<rows>(slab, first, block.panel_sums(panel) + first * kPanel, own_upcoming, own_fetches);
      });
    }
  }
}

}  // namespace

void multiply_int16(const Block& block) {
  const FdvlMatrix& weight = block.problem.weight;
  if (is_compact(weight)) return multiply<CompactSource>(block);
  if (weight.dtype == FDVL_UINT4) return multiply<QuantizedSource<4>>(block);
  if (weight.dtype == FDVL_UINT8) return multiply<QuantizedSource<8>>(block);
  with_type(weight.dtype, [&](auto type) { multiply<PlainSource<decltype(type)>>(block); });
}

}  // namespace fdvl
