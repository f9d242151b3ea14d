// Many rows times weights, in pieces that are copied to the caches.
//
// A block of side 2 is cut in halves along its rows, its depth and its panels, and Strassen's seven products
// of sums of quarters replace the usual eight. Those sums are formed by the copying that is needed anyway.
#include "gemm_block.h"
#include "gemm_panels.h"

namespace fdvl {
namespace {

constexpr int kBlockDepth = 6144 / kPanel;  // a widened panel takes most of the L1 cache
constexpr int kLine = kCacheLine / sizeof(float);
static_assert((kBlockRows + kPanel) * kBlockDepth + kBlockRows * kPanel <= kBlockSpare);

struct Quarter {
  int down, across;
  float sign;  // 0 for none
};

// The sum of two quarters of the rows, times that of two of the weights, goes to two of the sums.
struct Product {
  Quarter rows[2], weights[2], sums[2];
};

constexpr Product kStrassen[] = {
    {{{0, 0, 1}, {1, 1, 1}}, {{0, 0, 1}, {1, 1, 1}}, {{0, 0, 1}, {1, 1, 1}}},
    {{{1, 0, 1}, {1, 1, 1}}, {{0, 0, 1}, {}}, {{1, 0, 1}, {1, 1, -1}}},
    {{{1, 0, 1}, {0, 0, -1}}, {{0, 0, 1}, {0, 1, 1}}, {{1, 1, 1}, {}}},
    {{{0, 0, 1}, {}}, {{0, 1, 1}, {1, 1, -1}}, {{0, 1, 1}, {1, 1, 1}}},
    {{{0, 0, 1}, {0, 1, 1}}, {{1, 1, 1}, {}}, {{0, 0, -1}, {0, 1, 1}}},
    {{{0, 1, 1}, {1, 1, -1}}, {{1, 0, 1}, {1, 1, 1}}, {{0, 0, 1}, {}}},
    {{{1, 1, 1}, {}}, {{1, 0, 1}, {0, 0, -1}}, {{0, 0, 1}, {1, 0, 1}}},
};

constexpr Product plain(int down, int across) {
  return {{{down, 0, 1}, {}}, {{0, across, 1}, {}}, {{down, across, 1}, {}}};
}

int terms(const Quarter (&quarters)[2]) { return quarters[1].sign ? 2 : 1; }

// The depths [start, start + depth) and, for the quarters of the second half, those `apart` further on.
struct Slab {
  int start, depth, apart;
};

// Where a run of tiles puts its sums. Each array is [rows, kPanel].
struct Targets {
  const float* resumed;  // the sums start from these, or if null from zero
  int count;
  float* sums[2];
  float signs[2];
  bool added[2];  // to what is there
};

// The rows are [depth / kLine, Rows, kLine], so that they are read as one stream. Meanwhile it prefetches
// `lines` cache lines from `upcoming` per kLine depths.
template <int Rows>
__attribute__((noinline)) void cached_tile(const float* rows, const float* widened, int depth,
                                           const Targets& targets, int offset, const char* upcoming,
                                           int lines) {
  Tile<Rows, kPanelVecs> tile = {};
  if (targets.resumed) {
    tile.each([&](int r, int v, Vec& sum)
                  FDVL_INLINE_LAMBDA { sum = load(targets.resumed + offset + r * kPanel + v * kLanes); });
  }
  for (int t = 0; t < targets.count; ++t) {
    const float* needed = targets.sums[t] + offset + (targets.resumed ? Rows * kPanel : 0);
    FDVL_UNROLL for (int i = 0; i < Rows * kPanel; i += kLine) __builtin_prefetch(needed + i);
  }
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
  for (int t = 0; t < targets.count; ++t) {
    float* sums = targets.sums[t] + offset;
    const Vec sign = splat(targets.signs[t]);
    const bool added = targets.added[t];
    tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA {
      float* to = sums + r * kPanel + v * kLanes;
      store(to, added ? fma(sum, sign, load(to)) : sum * sign);
    });
  }
}

struct Compact {};  // in place of a weights' type; such blocks are of side 1

template <class T>
class CachedBlock {
  static constexpr bool kCompact = std::is_same_v<T, Compact>;
  static constexpr int kStepBytes = kCompact ? kCodedStepBytes : FDVL_STEP_DEPTH * kPanel * sizeof(T);

 public:
  explicit CachedBlock(const Block& block)
      : block_(block),
        rows_(block.height() / block.side),
        tiles_(divide_up(rows_, kTileRows)),
        low_(rows_ / tiles_),
        low_tiles_(tiles_ - rows_ % tiles_),
        half_strips_(divide_up(block.out_panels, block.side)),
        packed_(block.spare()),
        widened_(packed_ + kBlockRows * kBlockDepth),
        unwanted_(widened_ + kBlockDepth * kPanel) {}

  // `next` and `next_start` tell what to prefetch at the end.
  void add(const Product& product, const Slab& slab, const Product& next, int next_start) {
    terms(product.rows) == 2 ? pack<2>(product.rows, slab) : pack<1>(product.rows, slab);
    const int strips = half_strips_ << block_.problem.weight.gated;
    for (int strip = 0; strip < strips; ++strip) {
      if constexpr (kCompact) {
        expand(strip, slab);
      } else {
        terms(product.weights) == 2 ? widen<2>(product.weights, strip, slab)
                                    : widen<1>(product.weights, strip, slab);
      }
      const bool last = strip + 1 == strips;
      const auto& quarters = last ? next.weights : product.weights;
      const Slab later{last ? next_start : slab.start, slab.depth, slab.apart};
      const T* upcoming[] = {weights(quarters[0], last ? 0 : strip + 1, later),
                             weights(quarters[1], last ? 0 : strip + 1, later)};
      multiply(targets(product.sums, strip), slab.depth, upcoming, terms(quarters));
    }
    for (int t = 0; t < terms(product.sums); ++t) begun_[product.sums[t].down][product.sums[t].across] = true;
  }

 private:
  // Tiles are of even heights, as a low one is slow.
  int tile_rows(int tile) const { return low_ + (tile >= low_tiles_); }

  // A strip is `side` neighbouring panels. Gives -1 beyond the last of an odd number.
  int panel(int strip, int across) const {
    const int index = strip % half_strips_ * block_.side + across;
    return index < block_.out_panels ? index + strip / half_strips_ * block_.out_panels : -1;
  }

  const T* weights(const Quarter& quarter, int strip, const Slab& slab) const {
    if constexpr (kCompact) return reinterpret_cast<const T*>(block_.reader(strip, slab.start).position());
    return block_.panel<T>(std::max(panel(strip, quarter.across), 0)) +
           int64_t{slab.start + quarter.down * slab.apart} * kPanel;
  }

  template <int Terms>
  void pack(const Quarter* quarters, const Slab& slab) const {
    const int64_t depth = slab.depth;
    for (int tile = 0, first = 0; tile < tiles_; first += tile_rows(tile++)) {
      const int height = tile_rows(tile);
      for (int r = 0; r < height; ++r) {
        const float *from[Terms], *later[Terms];
        Vec signs[Terms];
        FDVL_EACH(t, Terms) {
          const int row = quarters[t].down * rows_ + first + r;
          const int start = slab.start + quarters[t].across * slab.apart;
          from[t] = block_.row(std::min(row, block_.rows - 1)) + start;
          later[t] = block_.row(std::min(row + 3, block_.rows - 1)) + start;
          signs[t] = splat(row < block_.rows ? quarters[t].sign : 0);
        }
        float* to = packed_ + first * round_up(depth, kLine) + r * kLine;
        for (int64_t k = 0; k < depth; k += kLine, to += height * kLine) {
          FDVL_EACH(t, Terms) __builtin_prefetch(later[t] + k);
          const auto copy = [&](int i, int lanes) FDVL_INLINE_LAMBDA {
            const Vec one = signs[0] * load(from[0] + k + i, lanes);
            store(to + i,
                  Terms == 1 ? one : fma(signs[Terms - 1], load(from[Terms - 1] + k + i, lanes), one));
          };
          k + kLine <= depth ? for_vectors(kLine, copy) : for_vectors(int(depth - k), copy);
        }
      }
    }
  }

  template <int Terms>
  void widen(const Quarter* quarters, int strip, const Slab& slab) const {
    const T* from[Terms];
    Vec signs[Terms];
    FDVL_EACH(t, Terms) {
      from[t] = weights(quarters[t], strip, slab);
      signs[t] = splat(panel(strip, quarters[t].across) < 0 ? 0 : quarters[t].sign);
    }
    float* to = widened_;
    for_depths(slab.depth, [&](int64_t k, auto odd) FDVL_INLINE_LAMBDA {
      FDVL_EACH(v, kPanelVecs) {
        Vec sum = signs[0] * load_weights<odd>(from[0] + k * kPanel, v);
        if (Terms == 2) sum = fma(signs[Terms - 1], load_weights<odd>(from[Terms - 1] + k * kPanel, v), sum);
        store(to + (k + odd) * kPanel + v * kLanes, sum);
      }
    });
  }

  void expand(int strip, const Slab& slab) const {
    CompactReader reader = block_.reader(strip, slab.start);
    float* to = widened_;
    for (int k = slab.start, end = k + slab.depth; k < end; k += FDVL_STEP_DEPTH) {
      const CompactStep step = reader.read(k);
      FDVL_EACH(i, FDVL_STEP_DEPTH * kPanelVecs)
      store(to + i * kLanes, step.weights(i / kPanelVecs, i % kPanelVecs));
      to += FDVL_STEP_DEPTH * kPanel;
    }
  }

  // A block of side 1 resumes its sums, so that it adds the same terms in the same order as a streamed one.
  Targets targets(const Quarter (&quarters)[2], int strip) const {
    Targets found{nullptr, terms(quarters), {}, {}, {}};
    for (int t = 0; t < found.count; ++t) {
      const auto [down, across, sign] = quarters[t];
      const int index = panel(strip, across);
      found.sums[t] = index < 0 ? unwanted_ : block_.panel_sums(index) + down * rows_ * kPanel;
      found.signs[t] = sign;
      found.added[t] = index >= 0 && begun_[down][across];
    }
    if (block_.side == 1 && std::exchange(found.added[0], false)) found.resumed = found.sums[0];
    return found;
  }

  // The tiles share out the prefetching of the `count` panels that are widened next.
  void multiply(const Targets& to, int depth, const T* const* upcoming, int count) const {
    constexpr int kLinesPerStep = kLine / FDVL_STEP_DEPTH * kStepBytes / kCacheLine;
    const int lines = divide_up(kLinesPerStep, std::max(tiles_ / count, 1));
    for (int tile = 0, first = 0, term = 0, done = 0; tile < tiles_; first += tile_rows(tile++)) {
      const char* from =
          reinterpret_cast<const char*>(upcoming[term % 2]) + done * (depth / kLine) * kCacheLine;
      with_constant<kTileRows>(tile_rows(tile), [&](auto rows) {
        cached_tile<rows>(packed_ + first * round_up(depth, kLine), widened_, depth, to, first * kPanel, from,
                          term < count ? lines : 0);
      });
      if ((done += lines) >= kLinesPerStep) done = 0, ++term;
    }
  }

  const Block& block_;
  const int rows_, tiles_, low_, low_tiles_;  // of one half
  const int half_strips_;                     // of the gate, or of all if there is none
  float *const packed_, *const widened_, *const unwanted_;
  bool begun_[2][2] = {};
};

// Calls body(start, depth) to cover `total` depths in nearly equal slabs.
template <class Body>
void for_slabs(int total, Body body) {
  const int step = round_up(divide_up(total, divide_up(total, kBlockDepth)), kLine);
  for (int start = 0; start < total; start += step) body(start, std::min(step, total - start));
}

template <class T>
void multiply(const Block& block) {
  CachedBlock<T> cached(block);
  const int in = block.problem.weight.in;
  if (block.side == 1) {
    return for_slabs(in, [&](int start, int depth) {
      cached.add(plain(0, 0), {start, depth, 0}, plain(0, 0), start + depth);
    });
  }
  const int half = in / (2 * kLine) * kLine;
  for_slabs(half, [&](int start, int depth) {
    for (int i = 0; i < 7; ++i) {
      cached.add(kStrassen[i], {start, depth, half}, kStrassen[(i + 1) % 7], i < 6 ? start : start + depth);
    }
  });
  for (int i = 0; i < 4 && 2 * half < in; ++i) {  // depths that have no partner
    cached.add(plain(i / 2, i % 2), {2 * half, in - 2 * half, 0}, plain(0, 1 - i % 2), 2 * half);
  }
}

}  // namespace

void multiply_cached(const Block& block) {
  if (compact(block.problem.weight)) return multiply<Compact>(block);
  with_type(block.problem.weight.dtype, [&](auto type) { multiply<decltype(type)>(block); });
}

}  // namespace fdvl
