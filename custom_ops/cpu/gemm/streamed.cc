// Computes a float32 GEMM with few rows, whose weights stream straight from memory.
//
// A block multiplies [rows, in], with up to kStreamRows rows, by its panels of [in, kPanel]. Nothing is
// copied: a tile keeps its sums in registers for the whole depth, and then stores them in
// [panels, rows, kPanel]. The fewer the rows, the more panels a tile reads side by side. More than kTileRows
// rows are cut into two tiles, which read each panel in turn.
#include "block.h"
#include "panels.h"

namespace fdvl {
namespace {

// Prefetches lead by this many bytes, in all streams together. A longer lead is slower.
constexpr int kPrefetchBytes = 1536;
constexpr int kMaxStreams = 6;  // panels that a tile reads side by side

// Multiplies `Rows` rows by the `Panels` panels first_panel, first_panel + spacing and so on. A panel that is
// read `Twice` is in the cache already, and each reading prefetches half of the next one.
template <int Rows, int Panels, class T, bool Twice = false>
void stream_tile(const Block& block, int first_row, int first_panel, int spacing) {
  const float* rows[Rows];
  const T* panels[Panels];
  for (int r = 0; r < Rows; ++r) rows[r] = block.row(first_row + r);
  for (int p = 0; p < Panels; ++p) panels[p] = block.panel<T>(first_panel + p * spacing);
  // The first tile prefetches the first half of the next panel, and the second tile the second half.
  const char* next_half =
      reinterpret_cast<const char*>(panels[0]) + block.panel_pitch * (first_row ? 3 : 2) / 2;
  Tile<Rows, Panels * kPanelVecs> tile = {};
  for_depths(block.problem.weight.in, [&](int64_t k, auto odd) FDVL_INLINE_LAMBDA {
    if constexpr (!odd && Twice) {
      FDVL_UNROLL for (size_t line = 0; line < kPanel * sizeof(T); line += kCacheLine) {
        __builtin_prefetch(next_half + k * kPanel * sizeof(T) / 2 + line, 0, 2);
      }
    } else if constexpr (!odd) {
      FDVL_UNROLL for (int p = 0; p < Panels; ++p) {
        FDVL_UNROLL for (size_t line = 0; line < 2 * kPanel * sizeof(T); line += kCacheLine) {
          __builtin_prefetch(reinterpret_cast<const char*>(panels[p] + k * kPanel) + kPrefetchBytes / Panels +
                             line);
        }
      }
    }
    const auto input = [&](int r) FDVL_INLINE_LAMBDA { return rows[r][k + odd]; };
    const auto weights = [&](int v) FDVL_INLINE_LAMBDA {
      return load_weights<odd>(panels[v / kPanelVecs] + k * kPanel, v % kPanelVecs);
    };
    tile.add_outer_product(input, weights);
  });
  tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA {
    float* sums = block.panel_sums(first_panel + v / kPanelVecs * spacing);
    store(sums + (first_row + r) * kPanel + v % kPanelVecs * kLanes, sum);
  });
}

template <class T>
void stream(const Block& block) {
  if (block.rows > kTileRows) {
    const int upper = block.rows / 2;
    for (int panel = 0; panel < block.panels(); ++panel) {
      for (const auto& [first, count] : {std::pair{0, upper}, std::pair{upper, block.rows - upper}}) {
        with_constant<kTileRows>(
            count, [&, first = first](auto rows) { stream_tile<rows, 1, T, true>(block, first, panel, 0); });
      }
    }
    return;
  }
  with_constant<kTileRows>(block.rows, [&](auto rows) {
    constexpr int kStreams = std::clamp(kTileRows / rows, 1, kMaxStreams);
    for_streams<kStreams>(block.panels(), [&](auto panels, int first, int spacing) {
      stream_tile<rows, panels, T>(block, 0, first, spacing);
    });
  });
}

}  // namespace

void multiply_streamed(const Block& block) {
  with_type(block.problem.weight.dtype, [&](auto type) { stream<decltype(type)>(block); });
}

}  // namespace fdvl
