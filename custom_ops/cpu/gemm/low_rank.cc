// Adapters' updates. Rows are shrunk to their rank before a GEMM, and each of its blocks expands its part.
#include "../parallel.h"
#include "block.h"

namespace fdvl {
namespace {

constexpr int kStrip = FDVL_RANK_STEP, kStripVecs = kStrip / kLanes;
constexpr int kManyRows = kTileRows >= 8 ? 8 : 4;

int adapter_of(const FdvlLowRank& factors, const GemmGroup& group, int row) {
  return factors.adapters[factors.one_adapter ? 0 : group.tokens ? group.tokens[row] : row];
}

// Calls body(adapter, first row, Constant<rows>) for tiles of neighbours that share an adapter.
template <class Body>
FDVL_INLINE void for_tiles(const FdvlLowRank& factors, const GemmGroup& group, int row, int end, Body body) {
  while (row < end) {
    const int adapter = adapter_of(factors, group, row);
    int last = row + 1;
    while (last < end && adapter_of(factors, group, last) == adapter) ++last;
    if (adapter >= 0 && factors.ranks[adapter]) {
      for (; row + kManyRows <= last; row += kManyRows) body(adapter, row, Constant<kManyRows>{});
      for (; row + 2 <= last; row += 2) body(adapter, row, Constant<2>{});
      if (row < last) body(adapter, row, Constant<1>{});
    }
    row = last;
  }
}

// `strip` counts the strips of all parts.
template <class T>
void shrink_strip(const Gemm& problem, int g, int first_row, int strip) {
  const FdvlLowRank& factors = *problem.low_rank;
  const GemmGroup& group = problem.groups[g];
  const int64_t depth = problem.weight.in, width = factors.parts * factors.rank;
  const int end = std::min(first_row + kManyRows, group.rows);
  for_tiles(factors, group, first_row, end, [&](int64_t adapter, int row, auto count) {
    if (strip * kStrip % factors.rank >= factors.ranks[adapter]) return;
    const T* down = static_cast<const T*>(factors.down) +
                    ((adapter * problem.weight.groups + g) * width + strip * kStrip) * depth;
    const float* rows[count];
    for (int r = 0; r < count; ++r) {
      rows[r] = group.x + (group.x_rows ? group.x_rows[row + r] : row + r) * problem.x_stride;
    }
    Tile<count, kStripVecs> tile = {};
    for (int64_t k = 0; k < depth; ++k, down += kStrip) {
      __builtin_prefetch(down + 64 * kStrip);
      tile.add_outer_product([&](int r) FDVL_INLINE_LAMBDA { return rows[r][k]; },
                             [&](int v) FDVL_INLINE_LAMBDA { return load(down + v * kLanes); });
    }
    tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA {
      store(group.shrunk + (row + r) * width + strip * kStrip + v * kLanes, sum);
    });
  });
}

// Some of a panel's columns, which lie in one part.
struct Span {
  int part, column, count;
  float* sums;  // of the block's first row
};

template <int Rows, class T>
void expand_tile(const FdvlLowRank& factors, const Span& span, const T* up, int64_t pitch, int rank,
                 const float* shrunk, float* sums) {
  const int64_t width = factors.parts * factors.rank;
  Tile<Rows, kPanelVecs> tile = {};
  for (int k = 0; k < rank; ++k, up += pitch) {
    tile.add_outer_product([&](int r) FDVL_INLINE_LAMBDA { return shrunk[r * width + k]; },
                           [&](int v) FDVL_INLINE_LAMBDA {
                             return load(up + v * kLanes, std::max(span.count - v * kLanes, 0));
                           });
  }
  tile.each([&](int r, int v, Vec update) FDVL_INLINE_LAMBDA {
    float* at = sums + r * kPanel + v * kLanes;
    if (const int lanes = span.count - v * kLanes; lanes > 0) store(at, load(at, lanes) + update, lanes);
  });
}

// Calls body(span, the adapter's `up` from the span's first column, its pitch and rank, first row, rows).
template <class T, class Body>
FDVL_INLINE void for_spans(const Block& block, Body body) {
  const FdvlLowRank& factors = *block.problem.low_rank;
  const FdvlMatrix& weight = block.problem.weight;
  const int64_t pitch = round_up(weight.out << weight.gated, kStrip), g = &block.group - block.problem.groups;
  const int starts[] = {0, factors.second_part, factors.third_part, weight.out << weight.gated};
  for_tiles(factors, block.group, block.first_row, block.first_row + block.rows,
            [&](int64_t adapter, int row, auto rows) {
              const T* up =
                  static_cast<const T*>(factors.up) + (adapter * weight.groups + g) * factors.rank * pitch;
              for (int panel = 0; panel < block.panels(); ++panel) {
                const int half = panel / block.out_panels * weight.out;
                const int first = half + (block.first_panel + panel % block.out_panels) * kPanel;
                for (int part = 0; part < factors.parts; ++part) {
                  const int column = std::max(first, starts[part]);
                  const int end = std::min({first + kPanel, half + weight.out, starts[part + 1]});
                  const Span span{part, column, end - column, block.panel_sums(panel) + column - first};
                  if (span.count > 0) body(span, up + column, pitch, factors.ranks[adapter], row, rows);
                }
              }
            });
}

}  // namespace

void shrink_rows(const Gemm& problem, const GemmBuffers& buffers, int threads) {
  const FdvlLowRank& factors = *problem.low_rank;
  const int strips = factors.parts * factors.rank / kStrip, groups = problem.weight.groups;
  int *ends = buffers.task_ends, tasks = 0;
  for (int g = 0; g < groups; ++g) ends[g] = tasks += divide_up(problem.groups[g].rows, kManyRows) * strips;
  parallel_for(threads, tasks, [&](int task, int) {
    const int g = int(std::upper_bound(ends, ends + groups, task) - ends);
    const int index = task - (g ? ends[g - 1] : 0);
    with_type(factors.dtype, [&](auto type) {
      shrink_strip<decltype(type)>(problem, g, index / strips * kManyRows, index % strips);
    });
  });
}

void add_updates(const Block& block) {
  const FdvlLowRank& factors = *block.problem.low_rank;
  with_type(factors.dtype, [&](auto type) {
    using T = decltype(type);
    for_spans<T>(block, [&](const Span& span, const T* up, int64_t pitch, int rank, int64_t row, auto rows) {
      const float* shrunk = block.group.shrunk + (row * factors.parts + span.part) * factors.rank;
      expand_tile<rows>(factors, span, up, pitch, rank, shrunk, span.sums + (row - block.first_row) * kPanel);
    });
  });
}

}  // namespace fdvl
