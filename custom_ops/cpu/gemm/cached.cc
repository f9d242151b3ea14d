// Many rows times weights in float32, in pieces that are copied to the caches.
#include "sources.h"

namespace fdvl {
namespace {

constexpr int kBlockDepth = 6144 / kPanel;  // a widened panel takes most of the L1 cache
constexpr int kLine = kCacheLine / sizeof(float);
static_assert((kBlockRows + kPanel) * kBlockDepth <= kBlockSpare);

// The rows are [depth / kLine, Rows, kLine], so that they are read as one stream. Meanwhile it prefetches
// `lines` cache lines from `upcoming` per kLine depths. Sums are `resumed`, and not added up afterwards, so
// that they take the same terms in the same order as in a streamed block.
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

template <class Source>
class CachedBlock {
 public:
  explicit CachedBlock(const Block& block)
      : block_(block),
        tiles_(divide_up(block.rows, kTileRows)),
        low_(block.rows / tiles_),
        low_tiles_(tiles_ - block.rows % tiles_),
        packed_(block.spare()),
        widened_(packed_ + kBlockRows * kBlockDepth) {}

  // The depths [start, start + depth).
  void add(int start, int depth) const {
    pack(start, depth);
    for (int panel = 0; panel < block_.panels(); ++panel) {
      float* const to = widened_;
      Source::each(block_, panel, start, depth, [&](int pair, int v, Vec even, Vec odd) FDVL_INLINE_LAMBDA {
        store(to + 2 * pair * kPanel + v * kLanes, even);
        store(to + (2 * pair + 1) * kPanel + v * kLanes, odd);
      });
      const bool last = panel + 1 == block_.panels();
      const void* upcoming = Source::position(block_, last ? 0 : panel + 1, start + last * depth);
      multiply(block_.panel_sums(panel), start > 0, depth, static_cast<const char*>(upcoming));
    }
  }

 private:
  // Tiles are of even heights, as a low one is slow.
  int tile_rows(int tile) const { return low_ + (tile >= low_tiles_); }

  void pack(int start, int64_t depth) const {
    for (int tile = 0, first = 0; tile < tiles_; first += tile_rows(tile++)) {
      const int height = tile_rows(tile);
      for (int r = 0; r < height; ++r) {
        const float* from = block_.row(first + r) + start;
        const float* later = block_.row(std::min(first + r + 3, block_.rows - 1)) + start;
        float* to = packed_ + first * round_up(depth, kLine) + r * kLine;
        for (int64_t k = 0; k < depth; k += kLine, to += height * kLine) {
          __builtin_prefetch(later + k);
          k + kLine <= depth ? convert(from + k, to, kLine) : convert(from + k, to, int(depth - k));
        }
      }
    }
  }

  // The tiles share out the prefetching of the panel that is widened next.
  void multiply(float* sums, bool resumed, int depth, const char* upcoming) const {
    constexpr int kLinesPerStep = kLine * kPanel * Source::kBitsPerWeight / 8 / kCacheLine;
    const int lines = divide_up(kLinesPerStep, tiles_);
    for (int tile = 0, first = 0; tile < tiles_; first += tile_rows(tile++)) {
      with_constant<kTileRows>(tile_rows(tile), [&](auto rows) {
        cached_tile<rows>(packed_ + first * round_up(depth, kLine), widened_, depth, sums + first * kPanel,
                          resumed, upcoming + tile * lines * (depth / kLine) * kCacheLine,
                          tile * lines < kLinesPerStep ? lines : 0);
      });
    }
  }

  const Block& block_;
  const int tiles_, low_, low_tiles_;
  float *const packed_, *const widened_;
};

template <class Source>
void multiply(const Block& block) {
  const CachedBlock<Source> cached(block);
  const int in = block.problem.weight.in, step = round_up(divide_up(in, divide_up(in, kBlockDepth)), kLine);
  for (int start = 0; start < in; start += step) cached.add(start, std::min(step, in - start));
}

}  // namespace

void multiply_cached(const Block& block) {
  if (compact(block.problem.weight)) return multiply<CompactSource>(block);
  with_type(block.problem.weight.dtype, [&](auto type) { multiply<PlainSource<decltype(type)>>(block); });
}

}  // namespace fdvl
