// Computes a float32 GEMM with many rows, in pieces that are copied to the caches.
//
// A block multiplies [rows, in] by its panels, into sums of [panels, rows, kPanel]. It goes through `in` in
// runs of up to kBlockDepth. For each run it packs the rows into the L2 cache, each tile of them as
// [depth / kLine, rows of the tile, kLine], so that a tile reads one stream. It then widens one panel after
// another to float32 in the L1 cache, as [depth, kPanel], and multiplies every tile by that panel.
#include "sources.h"

namespace fdvl {
namespace {

constexpr int kWidenedFloats = 6144;  // A widened panel takes most of the L1 cache.
constexpr int kBlockDepth = kWidenedFloats / kPanel;
constexpr int kLine = kCacheLine / sizeof(float);  // floats in a cache line
constexpr int kPrefetchRows = 3;                   // rows by which prefetches lead while packing
static_assert((kBlockRows + kPanel) * kBlockDepth <= kBlockSpare);

// Multiplies a tile of packed rows by a widened panel. Meanwhile it prefetches `lines` cache lines from
// `upcoming` for each kLine depths. If `resumed`, it starts from the earlier `sums` and does not add them
// afterwards, so that they take the same terms in the same order as in a streamed block.
template <int Rows>
__attribute__((noinline)) void cached_tile(const float* rows, const float* widened, int depth, float* sums,
                                           bool resumed, const char* upcoming, int lines) {
  Tile<Rows, kPanelVecs> tile = {};
  if (resumed) {
    tile.each([&](int r, int v, Vec& sum) FDVL_INLINE_LAMBDA { sum = load(sums + r * kPanel + v * kLanes); });
  }
  FDVL_UNROLL for (int i = 0; i < Rows * kPanel; i += kLine) __builtin_prefetch(sums + Rows * kPanel + i);
  const auto add = [&](int k) FDVL_INLINE_LAMBDA {
    tile.add_outer_product([&](int r) FDVL_INLINE_LAMBDA { return rows[r * kLine + k]; },
                           [&](int v) FDVL_INLINE_LAMBDA { return load(widened + k * kPanel + v * kLanes); });
  };
  while (depth >= kLine) {
    for (int i = 0; i < lines; ++i) {
      __builtin_prefetch(upcoming, 0, 2);
      upcoming += kCacheLine;
    }
    FDVL_UNROLL_IF_WIDE for (int k = 0; k < kLine; ++k) {
      if (k < Rows) __builtin_prefetch(rows + (2 * Rows + k) * kLine);
      add(k);
    }
    depth -= kLine;
    rows += Rows * kLine;
    widened += kLine * kPanel;
  }
  for (int k = 0; k < depth; ++k) add(k);
  tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA { store(sums + r * kPanel + v * kLanes, sum); });
}

template <class Source>
class CachedBlock {
 public:
  explicit CachedBlock(const Block& block)
      : block_(block),
        tiles_(divide_up(block.rows, kTileRows)),
        short_height_(block.rows / tiles_),
        short_tiles_(tiles_ - block.rows % tiles_),
        packed_(block.spare()),
        widened_(packed_ + kBlockRows * kBlockDepth) {}

  // Adds the products of the depths [start, start + depth) to the sums.
  void add(int start, int depth) const {
    pack(start, depth);
    for (int panel = 0; panel < block_.panels(); ++panel) {
      float* const to = widened_;
      Source::each(block_, panel, start, depth, [&](int pair, int v, Vec even, Vec odd) FDVL_INLINE_LAMBDA {
        store(to + 2 * pair * kPanel + v * kLanes, even);
        store(to + (2 * pair + 1) * kPanel + v * kLanes, odd);
      });
      // After the last panel comes the first one's next run.
      const bool is_last = panel + 1 == block_.panels();
      const int next_panel = is_last ? 0 : panel + 1;
      const int next_start = is_last ? start + depth : start;
      const void* upcoming = Source::position(block_, next_panel, next_start);
      multiply(block_.panel_sums(panel), start > 0, depth, static_cast<const char*>(upcoming));
    }
  }

 private:
  // Tiles differ by at most one row, since a tile of few rows is slow.
  int tile_rows(int tile) const { return short_height_ + (tile >= short_tiles_); }

  void pack(int start, int64_t depth) const {
    int first = 0;
    for (int tile = 0; tile < tiles_; ++tile) {
      const int height = tile_rows(tile);
      for (int r = 0; r < height; ++r) {
        const float* from = block_.row(first + r) + start;
        const float* later = block_.row(std::min(first + r + kPrefetchRows, block_.rows - 1)) + start;
        float* to = packed_ + first * round_up(depth, kLine) + r * kLine;
        for (int64_t k = 0; k < depth; k += kLine) {
          __builtin_prefetch(later + k);
          if (k + kLine <= depth) {
            convert(from + k, to, kLine);  // The constant count lets this unroll.
          } else {
            convert(from + k, to, int(depth - k));
          }
          to += height * kLine;
        }
      }
      first += tile_rows(tile);
    }
  }

  // Multiplies all tiles by the widened panel. They share out the prefetching of the panel that comes next.
  void multiply(float* sums, bool resumed, int depth, const char* upcoming) const {
    constexpr int kLinesPerStep = kLine * kPanel * Source::kBitsPerWeight / 8 / kCacheLine;
    const int lines = divide_up(kLinesPerStep, tiles_);
    int first = 0;
    for (int tile = 0; tile < tiles_; ++tile) {
      with_constant<kTileRows>(tile_rows(tile), [&](auto rows) {
        const float* packed = packed_ + first * round_up(depth, kLine);
        const char* own_upcoming = upcoming + tile * lines * (depth / kLine) * kCacheLine;
        const int own_lines = tile * lines < kLinesPerStep ? lines : 0;
        cached_tile<rows>(packed, widened_, depth, sums + first * kPanel, resumed, own_upcoming, own_lines);
      });
      first += tile_rows(tile);
    }
  }

  const Block& block_;
  const int tiles_;
  const int short_height_;  // rows in each of the first tiles; the others have one more
  const int short_tiles_;
  float* const packed_;
  float* const widened_;
};

template <class Source>
void multiply(const Block& block) {
  const CachedBlock<Source> cached(block);
  const int in = block.problem.weight.in;
  const int runs = divide_up(in, kBlockDepth);
  const int step = round_up(divide_up(in, runs), kLine);
  for (int start = 0; start < in; start += step) cached.add(start, std::min(step, in - start));
}

}  // namespace

void multiply_cached(const Block& block) {
  if (is_compact(block.problem.weight)) return multiply<CompactSource>(block);
  with_type(block.problem.weight.dtype, [&](auto type) { multiply<PlainSource<decltype(type)>>(block); });
}

}  // namespace fdvl
