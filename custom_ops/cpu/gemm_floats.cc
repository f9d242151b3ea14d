// A few rows stream the weights straight from memory; many rows work on blocks held in cache.
// Both add the same terms in the same order, so a row's result is independent of its neighbours.
#include "gemm_block.h"

namespace fdvl {
namespace {

constexpr int kBlockDepth = 4096 / kPanel;  // a widened panel takes half of the L1 cache
constexpr int kLine = kCacheLine / sizeof(float);
static_assert((kBlockRows + kPanel) * kBlockDepth <= kBlockSpare);

// bfloat16 panels pair two depths in each lane: a shift widens one and a mask the other.
template <class T>
constexpr int kRun = std::is_same_v<T, BFloat16> ? 2 : 1;

// Vector `vec` at depth `Odd` past `pair`, which points to an even depth of a panel.
template <int Odd, class T>
FDVL_INLINE Vec load_weights(const T* pair, int vec) {
  if constexpr (kRun<T> == 2) {
    const Bits both = read_as<Bits>(pair + 2 * vec * kLanes);
    return Vec(Odd ? both & 0xffff0000 : both << 16);
  } else {
    return load(pair + Odd * kPanel + vec * kLanes);
  }
}

// Calls body(even depth, Constant<0 or 1>) for every depth.
template <class Body>
FDVL_INLINE void for_depths(int depth, Body body) {
  int64_t k = 0;
  for (; k + 2 <= depth; k += 2) {
    body(k, Constant<0>{});
    body(k, Constant<1>{});
  }
  if (k < depth) body(k, Constant<0>{});
}

// `Rows` rows times the `Panels` panels first_panel, first_panel + spacing and so on.
template <int Rows, int Panels, class T>
void stream_tile(const Block& block, int first_row, int first_panel, int spacing) {
  const float* rows[Rows];
  const T* panels[Panels];
  for (int r = 0; r < Rows; ++r) rows[r] = block.row(first_row + r);
  for (int p = 0; p < Panels; ++p) panels[p] = block.panel<T>(first_panel + p * spacing);
  Tile<Rows, Panels * kPanelVecs> tile = {};
  for_depths(block.problem.weight.in, [&](int64_t k, auto odd) FDVL_INLINE_LAMBDA {
    if constexpr (!odd) {
      FDVL_UNROLL for (int p = 0; p < Panels; ++p) {
        FDVL_UNROLL for (size_t line = 0; line < 2 * kPanel * sizeof(T); line += kCacheLine) {
          __builtin_prefetch(reinterpret_cast<const char*>(panels[p] + k * kPanel) + kStreamAhead + line);
        }
      }
    }
    tile.add_outer_product([&](int r) FDVL_INLINE_LAMBDA { return rows[r][k + odd]; },
                           [&](int v) FDVL_INLINE_LAMBDA {
                             return load_weights<odd>(panels[v / kPanelVecs] + k * kPanel, v % kPanelVecs);
                           });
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
            count, [&, first = first](auto rows) { stream_tile<rows, 1, T>(block, first, panel, 0); });
      }
    }
    return;
  }
  with_constant<kTileRows>(block.rows, [&](auto rows) {
    constexpr int kStreams = std::clamp((kTileRows - 1) / rows, 1, 4);
    for_streams<kStreams>(block.panels(), [&](auto panels, int first, int spacing) {
      stream_tile<rows, panels, T>(block, 0, first, spacing);
    });
  });
}

// sums += rows @ widened. The rows are [depth / kLine, Rows, kLine], so that they are read as one stream.
// Meanwhile it prefetches the next tile's sums, and `lines` cache lines from `upcoming` per kLine depths.
template <int Rows>
__attribute__((noinline)) void cached_tile(const float* rows, const float* widened, int depth, bool resume,
                                           float* sums, const char* upcoming, int lines) {
  Tile<Rows, kPanelVecs> tile;
  tile.each([&](int r, int v, Vec& sum)
                FDVL_INLINE_LAMBDA { sum = resume ? load(sums + r * kPanel + v * kLanes) : Vec{}; });
  FDVL_UNROLL for (int i = Rows * kPanel; i < 2 * Rows * kPanel; i += kLine) __builtin_prefetch(sums + i);
  const auto add = [&](int k) FDVL_INLINE_LAMBDA {
    tile.add_outer_product([&](int r) FDVL_INLINE_LAMBDA { return rows[r * kLine + k]; },
                           [&](int v) FDVL_INLINE_LAMBDA { return load(widened + k * kPanel + v * kLanes); });
  };
  for (; depth >= kLine; depth -= kLine, rows += Rows * kLine, widened += kLine * kPanel) {
    for (int i = 0; i < lines; ++i, upcoming += kCacheLine) __builtin_prefetch(upcoming, 0, 2);
    FDVL_UNROLL_IF_WIDE for (int k = 0; k < kLine; ++k) {
      if (k < Rows) __builtin_prefetch(rows + (2 * Rows + k) * kLine);
      add(k);
    }
  }
  for (int k = 0; k < depth; ++k) add(k);
  tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA { store(sums + r * kPanel + v * kLanes, sum); });
}

template <class T>
void multiply_cached(const Block& block) {
  float* rows = block.spare();
  float* widened = rows + kBlockRows * kBlockDepth;
  const int in = block.problem.weight.in;
  const int step = round_up(divide_up(in, divide_up(in, kBlockDepth)), kLine);
  const int tiles = divide_up(block.rows, kTileRows);
  const int lines = divide_up(int{kLine * kPanel * sizeof(T) / kCacheLine}, tiles);
  // Even tiles: a low one is slow.
  const int low = block.rows / tiles, low_tiles = tiles - block.rows % tiles;
  const auto height = [&](int tile) { return low + (tile >= low_tiles); };
  for (int start = 0; start < in; start += step) {
    const int depth = std::min(step, in - start);
    for (int tile = 0, first = 0; tile < tiles; first += height(tile++)) {
      for (int r = 0; r < height(tile); ++r) {
        const float* from = block.row(first + r) + start;
        const float* later = block.row(std::min(first + r + 3, block.rows - 1)) + start;
        float* to = rows + first * step + r * kLine;
        for (int k = 0; k < depth; k += kLine, to += height(tile) * kLine) {
          __builtin_prefetch(later + k);
          k + kLine <= depth ? convert(from + k, to, kLine) : convert(from + k, to, depth - k);
        }
      }
    }
    for (int panel = 0; panel < block.panels(); ++panel) {
      const T* weights = block.panel<T>(panel) + start * kPanel;
      for_depths(depth, [&](int64_t k, auto odd) FDVL_INLINE_LAMBDA {
        FDVL_UNROLL for (int v = 0; v < kPanelVecs; ++v) {
          store(widened + (k + odd) * kPanel + v * kLanes, load_weights<odd>(weights + k * kPanel, v));
        }
      });
      const T* next = panel + 1 < block.panels() ? block.panel<T>(panel + 1) + start * kPanel
                                                 : block.panel<T>(0) + (start + depth) * kPanel;
      for (int tile = 0, first = 0; tile < tiles; first += height(tile++)) {
        const char* upcoming =
            reinterpret_cast<const char*>(next) + tile * lines * (depth / kLine) * kCacheLine;
        with_constant<kTileRows>(height(tile), [&](auto n) {
          cached_tile<n>(rows + first * step, widened, depth, start > 0,
                         block.panel_sums(panel) + first * kPanel, upcoming, lines);
        });
      }
    }
  }
}

}  // namespace

void multiply_floats(const Block& block) {
  with_type(block.problem.weight.dtype, [&](auto type) {
    block.rows <= kStreamRows ? stream<decltype(type)>(block) : multiply_cached<decltype(type)>(block);
  });
}

}  // namespace fdvl
