// Computes a float32 GEMM with few rows, whose compact panels stream straight from memory.
//
// A block multiplies [rows, in], with up to kStreamRows rows, by panels in the format of compact.h, into sums
// of [panels, rows, kPanel]. Each step of weights is expanded in registers. More than kTileRows rows are cut
// into two tiles, which take turns: the first expands a run of [kKeptDepth, kPanel] weights and keeps it as
// float32, and the second reads that copy.
#include "block.h"

namespace fdvl {
namespace {

constexpr int kPrefetchBytes = 4096;  // bytes by which prefetches lead, in all streams together
constexpr int kStreams = 4;           // panels that a single row reads side by side
constexpr int kKeptDepth = 96;        // Longer runs leave the memory idle while the second tile works.
static_assert(kKeptDepth % FDVL_STEP_DEPTH == 0 && kKeptDepth * kPanel <= kBlockSpare);

// Reads the next step, and prefetches the one that lies `ahead` bytes further on.
FDVL_INLINE CompactStep stream_step(CompactReader& reader, size_t depth, int ahead) {
  FDVL_UNROLL for (int line = 0; line < kCodedStepBytes; line += kCacheLine) {
    __builtin_prefetch(reader.position() + ahead + line);
  }
  return reader.read(depth);
}

// Adds the step at `depth`, whose weights come from weights(depth within it, vec).
template <int Rows, class Weights>
FDVL_INLINE void add_step(Tile<Rows, kPanelVecs>& tile, const float* const* rows, size_t depth,
                          Weights weights) {
  FDVL_EACH(k, FDVL_STEP_DEPTH) {
    tile.add_outer_product([&](int r) FDVL_INLINE_LAMBDA { return rows[r][depth + k]; },
                           [&](int v) FDVL_INLINE_LAMBDA { return weights(k, v); });
  }
}

// Multiplies all `Rows` rows by the `Panels` panels first_panel, first_panel + spacing and so on.
template <int Rows, int Panels>
void stream_tile(const Block& block, int first_panel, int spacing) {
  const float* rows[Rows];
  CompactReader readers[Panels];
  FDVL_EACH(r, Rows) rows[r] = block.row(r);
  FDVL_EACH(p, Panels) readers[p] = block.reader(first_panel + p * spacing);
  Tile<Rows, kPanelVecs> tiles[Panels] = {};
  const size_t end = block.problem.weight.in;
  for (size_t depth = 0; depth < end; depth += FDVL_STEP_DEPTH) {
    FDVL_EACH(p, Panels) {
      const CompactStep step = stream_step(readers[p], depth, kPrefetchBytes / Panels);
      add_step(tiles[p], rows, depth, [&](int k, int v) FDVL_INLINE_LAMBDA { return step.weights(k, v); });
    }
  }
  FDVL_EACH(p, Panels) {
    float* sums = block.panel_sums(first_panel + p * spacing);
    tiles[p].each([&](int r, int v, Vec sum)
                      FDVL_INLINE_LAMBDA { store(sums + r * kPanel + v * kLanes, sum); });
  }
}

// Runs one of two tiles that share the depths [depth, end) of a panel. The `First` expands them into `kept`.
template <int Rows, bool First>
__attribute__((noinline)) void shared_tile(const float* const* own_rows, CompactReader& shared, size_t depth,
                                           size_t end, float* kept, float* sums) {
  const float* rows[Rows];
  FDVL_EACH(r, Rows) rows[r] = own_rows[r];
  CompactReader reader = shared;
  Tile<Rows, kPanelVecs> tile = {};
  if (depth > 0) {
    tile.each([&](int r, int v, Vec& sum) FDVL_INLINE_LAMBDA { sum = load(sums + r * kPanel + v * kLanes); });
  }
  while (depth < end) {
    if constexpr (First) {
      const CompactStep step = stream_step(reader, depth, kPrefetchBytes);
      add_step(tile, rows, depth, [&](int k, int v) FDVL_INLINE_LAMBDA {
        store(kept + k * kPanel + v * kLanes, step.weights(k, v));
        return step.weights(k, v);
      });
    } else {
      add_step(tile, rows, depth,
               [&](int k, int v) FDVL_INLINE_LAMBDA { return load(kept + k * kPanel + v * kLanes); });
    }
    depth += FDVL_STEP_DEPTH;
    kept += FDVL_STEP_DEPTH * kPanel;
  }
  tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA { store(sums + r * kPanel + v * kLanes, sum); });
  shared = reader;
}

void stream_to_two_tiles(const Block& block) {
  const float* rows[kStreamRows];
  for (int r = 0; r < block.rows; ++r) rows[r] = block.row(r);
  // The first tile gets as few rows as it can, since expanding needs registers too.
  const int upper = std::max(block.rows - kTileRows, 2);
  for (int panel = 0; panel < block.panels(); ++panel) {
    CompactReader reader = block.reader(panel);
    float* sums = block.panel_sums(panel);
    for (int depth = 0; depth < block.problem.weight.in; depth += kKeptDepth) {
      const int end = std::min(depth + kKeptDepth, block.problem.weight.in);
      with_constant<kTileRows>(upper, [&](auto count) {
        shared_tile<count, true>(rows, reader, depth, end, block.spare(), sums);
      });
      with_constant<kTileRows>(block.rows - upper, [&](auto count) {
        shared_tile<count, false>(rows + upper, reader, depth, end, block.spare(), sums + upper * kPanel);
      });
    }
  }
}

}  // namespace

void multiply_compact(const Block& block) {
  if (block.rows > kTileRows) return stream_to_two_tiles(block);
  with_constant<kTileRows>(block.rows, [&](auto rows) {
    for_streams<std::max(kStreams / rows, 1)>(block.panels(), [&](auto panels, int first, int spacing) {
      stream_tile<rows, panels>(block, first, spacing);
    });
  });
}

}  // namespace fdvl
