// Adds LoRA's updates, x @ down @ up, to a GEMM. Each row may have another adapter.
//
// Before the GEMM, `shrink_rows` multiplies the [rows, in] inputs by `down`, into [rows, parts, rank]. `down`
// lies in strips of [in, kStrip], and a task takes one strip and a few rows. Each block of the GEMM then
// expands its own columns: `add_updates` multiplies the shrunk rows by `up`, which is [rank, columns], and
// adds that to the block's sums. Neighbouring rows with the same adapter share a tile.
#include "../parallel.h"
#include "block.h"

namespace fdvl {
namespace {

constexpr int kStrip = FDVL_RANK_STEP;
constexpr int kStripVecs = kStrip / kLanes;
constexpr int kMaxTileRows = kTileRows >= 8 ? 8 : 4;  // rows in the tallest tile
constexpr int kPrefetchDepths = 64;                   // inputs by which prefetches lead

int adapter_of(const FdvlLowRank& factors, const GemmGroup& group, int row) {
  if (factors.one_adapter) return factors.adapters[0];
  const int token = group.tokens ? group.tokens[row] : row;
  return factors.adapters[token];
}

// Calls body(adapter, first row, Constant<rows>) for tiles of neighbours that share an adapter.
template <class Body>
FDVL_INLINE void for_tiles(const FdvlLowRank& factors, const GemmGroup& group, int row, int end, Body body) {
  while (row < end) {
    const int adapter = adapter_of(factors, group, row);
    int last = row + 1;
    while (last < end && adapter_of(factors, group, last) == adapter) ++last;
    if (adapter >= 0 && factors.ranks[adapter]) {
      for (; row + kMaxTileRows <= last; row += kMaxTileRows) body(adapter, row, Constant<kMaxTileRows>{});
      for (; row + 2 <= last; row += 2) body(adapter, row, Constant<2>{});
      if (row < last) body(adapter, row, Constant<1>{});
    }
    row = last;
  }
}

// Multiplies up to kMaxTileRows rows of group `g` by one strip of `down`. `strip` counts the strips of all
// parts.
template <class T>
FDVL_INLINE void shrink_strip(const Gemm& problem, int g, int first_row, int strip) {
  const FdvlLowRank& factors = *problem.low_rank;
  const GemmGroup& group = problem.groups[g];
  const int64_t depth = problem.weight.in;
  const int64_t width = factors.parts * factors.rank;
  const int end = std::min(first_row + kMaxTileRows, group.rows);
  for_tiles(factors, group, first_row, end, [&](int64_t adapter, int row, auto count) {
    if (strip * kStrip % factors.rank >= factors.ranks[adapter]) return;
    const int64_t matrix = adapter * problem.weight.groups + g;
    const T* down = static_cast<const T*>(factors.down) + (matrix * width + strip * kStrip) * depth;
    const float* rows[count];
    for (int r = 0; r < count; ++r) {
      const int x_row = group.x_rows ? group.x_rows[row + r] : row + r;
      rows[r] = group.x + x_row * problem.x_stride;
    }
    Tile<count, kStripVecs> tile = {};
    for (int64_t k = 0; k < depth; ++k) {
      __builtin_prefetch(down + kPrefetchDepths * kStrip);
      tile.add_outer_product([&](int r) FDVL_INLINE_LAMBDA { return rows[r][k]; },
                             [&](int v) FDVL_INLINE_LAMBDA { return load(down + v * kLanes); });
      down += kStrip;
    }
    tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA {
      store(group.shrunk + (row + r) * width + strip * kStrip + v * kLanes, sum);
    });
  });
}

// Describes those of a panel's columns that lie in one part.
struct Span {
  int part;
  int column;
  int count;
  float* sums;  // of the block's first row
};

// Adds `Rows` shrunk rows times the span's columns of `up` to `sums`.
template <int Rows, class T>
void expand_tile(const FdvlLowRank& factors, const Span& span, const T* up, int64_t pitch, int rank,
                 const float* shrunk, float* sums) {
  const int64_t width = factors.parts * factors.rank;
  Tile<Rows, kPanelVecs> tile = {};
  for (int k = 0; k < rank; ++k) {
    const auto input = [&](int r) FDVL_INLINE_LAMBDA { return shrunk[r * width + k]; };
    const auto weights = [&](int v) FDVL_INLINE_LAMBDA {
      return load(up + v * kLanes, std::max(span.count - v * kLanes, 0));
    };
    tile.add_outer_product(input, weights);
    up += pitch;
  }
  tile.each([&](int r, int v, Vec update) FDVL_INLINE_LAMBDA {
    float* at = sums + r * kPanel + v * kLanes;
    const int lanes = span.count - v * kLanes;
    if (lanes > 0) store(at, load(at, lanes) + update, lanes);
  });
}

// Calls body(span, the adapter's `up` from the span's first column, its pitch and rank, first row, rows).
template <class T, class Body>
FDVL_INLINE void for_spans(const Block& block, Body body) {
  const FdvlLowRank& factors = *block.problem.low_rank;
  const FdvlMatrix& weight = block.problem.weight;
  const int columns = weight.out << weight.gated;
  const int64_t pitch = round_up(columns, kStrip);
  const int64_t g = &block.group - block.problem.groups;
  const int part_starts[] = {0, factors.second_part, factors.third_part, columns};
  const auto visit_tile = [&](int64_t adapter, int row, auto rows) {
    const T* up = static_cast<const T*>(factors.up) + (adapter * weight.groups + g) * factors.rank * pitch;
    for (int panel = 0; panel < block.panels(); ++panel) {
      // In a gated matrix, the second half of the block's panels begins at column `weight.out`.
      const int half_start = panel / block.out_panels * weight.out;
      const int first = half_start + (block.first_panel + panel % block.out_panels) * kPanel;
      for (int part = 0; part < factors.parts; ++part) {
        const int column = std::max(first, part_starts[part]);
        const int end = std::min({first + kPanel, half_start + weight.out, part_starts[part + 1]});
        const Span span{part, column, end - column, block.panel_sums(panel) + column - first};
        if (span.count > 0) body(span, up + column, pitch, factors.ranks[adapter], row, rows);
      }
    }
  };
  for_tiles(factors, block.group, block.first_row, block.first_row + block.rows, visit_tile);
}

}  // namespace

void shrink_rows(const Gemm& problem, const GemmBuffers& buffers, int threads) {
  const FdvlLowRank& factors = *problem.low_rank;
  const int strips = factors.parts * factors.rank / kStrip;
  const int groups = problem.weight.groups;
  int tasks = 0;
  for (int g = 0; g < groups; ++g) {
    tasks += divide_up(problem.groups[g].rows, kMaxTileRows) * strips;
    buffers.task_ends[g] = tasks;
  }
  parallel_for(threads, tasks, [&](int task, int) {
    const GroupTask own = locate_task(buffers.task_ends, groups, task);
    with_type(factors.dtype, [&](auto type) FDVL_INLINE_LAMBDA {
      const int first_row = own.index / strips * kMaxTileRows;
      shrink_strip<decltype(type)>(problem, own.group, first_row, own.index % strips);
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
