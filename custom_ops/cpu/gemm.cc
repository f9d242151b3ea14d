// A few rows stream the weights straight from memory; many rows work on blocks held in cache.
// Both add the same terms in the same order, so a row's result is independent of its neighbours.
#include "gemm.h"

#include "parallel.h"
#include "tile.h"
#include "vector_math.h"

namespace fdvl {
namespace {

constexpr int kStreamRows = 2 * kTileRows;  // up to here, widening into a buffer does not pay
constexpr int kStreamAhead = 1024;          // bytes by which prefetches lead
constexpr int kBlockRows = 132;             // rows x depth and rows x columns share the L2 cache
constexpr int kBlockColumns = 384;
constexpr int kBlockDepth = 4096 / kPanel;   // a widened panel takes half of the L1 cache
constexpr int kRowPitch = kBlockDepth + 16;  // no power of two, which would crowd a few cache sets
constexpr int kSums = kBlockRows * kBlockColumns;
constexpr int kScratch = kSums + kBlockRows * kRowPitch + kBlockDepth * kPanel;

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

// One task: some rows times some panels. With a gate, its panels are followed by their partners.
template <class T>
struct Block {
  const Gemm& problem;
  const GemmGroup& group;
  const T* matrix;
  int first_row, rows, first_panel, out_panels;
  float* sums;  // [panels, rows, kPanel]

  int panels() const { return out_panels << problem.weight.gated; }
  int64_t panel_size() const { return int64_t{round_up(problem.weight.in, kRun<T>)} * kPanel; }
  float* panel_sums(int index) const { return sums + index * rows * kPanel; }

  const T* panel(int index) const {
    if (index >= out_panels) index += divide_up(problem.weight.out, kPanel) - out_panels;
    return matrix + (first_panel + index) * panel_size();
  }

  const float* row(int index) const {
    index += first_row;
    return group.x + (group.x_rows ? group.x_rows[index] : index) * problem.x_stride;
  }
};

// `Rows` rows times the `Panels` panels first_panel, first_panel + spacing and so on.
template <int Rows, int Panels, class T>
void stream_tile(const Block<T>& block, int first_row, int first_panel, int spacing) {
  const float* rows[Rows];
  const T* panels[Panels];
  for (int r = 0; r < Rows; ++r) rows[r] = block.row(first_row + r);
  for (int p = 0; p < Panels; ++p) panels[p] = block.panel(first_panel + p * spacing);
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

// Reads several long runs of panels side by side, which keeps more memory requests in flight.
template <class T>
void stream(const Block<T>& block) {
  if (block.rows > kTileRows) {
    const int upper = block.rows / 2;
    for (int panel = 0; panel < block.panels(); ++panel) {
      for (const auto& [first, count] : {std::pair{0, upper}, std::pair{upper, block.rows - upper}}) {
        with_constant<kTileRows>(
            count, [&, first = first](auto rows) { stream_tile<rows, 1>(block, first, panel, 0); });
      }
    }
    return;
  }
  with_constant<kTileRows>(block.rows, [&](auto rows) {
    constexpr int kStreams = std::clamp((kTileRows - 1) / rows, 1, 4);
    const int run = block.panels() / kStreams;
    for (int panel = 0; panel < run; ++panel) stream_tile<rows, kStreams>(block, 0, panel, run);
    if (const int rest = block.panels() % kStreams) {
      with_constant<kStreams>(rest, [&](auto n) { stream_tile<rows, n>(block, 0, run * kStreams, 1); });
    }
  });
}

// sums += rows @ widened. Meanwhile it prefetches from `upcoming`, `pace` bytes per two depths.
template <int Rows>
__attribute__((noinline)) void cached_tile(const float* rows, const float* widened, int depth, bool resume,
                                           float* sums, const char* upcoming, int pace) {
  Tile<Rows, kPanelVecs> tile;
  tile.each([&](int r, int v, Vec& sum)
                FDVL_INLINE_LAMBDA { sum = resume ? load(sums + r * kPanel + v * kLanes) : Vec{}; });
  for_depths(depth, [&](int64_t k, auto odd) FDVL_INLINE_LAMBDA {
    if constexpr (!odd) __builtin_prefetch(upcoming += pace, 0, 2);
    tile.add_outer_product([&](int r) FDVL_INLINE_LAMBDA { return rows[r * kRowPitch + k + odd]; },
                           [&](int v)
                               FDVL_INLINE_LAMBDA { return load_weights<odd>(widened + k * kPanel, v); });
  });
  tile.each([&](int r, int v, Vec sum) FDVL_INLINE_LAMBDA { store(sums + r * kPanel + v * kLanes, sum); });
}

template <class T>
void multiply_cached(const Block<T>& block) {
  float* rows = block.sums + kSums;
  float* widened = rows + kBlockRows * kRowPitch;
  const int in = block.problem.weight.in;
  const int step = round_up(divide_up(in, divide_up(in, kBlockDepth)), 16);
  const int tiles = divide_up(block.rows, kTileRows);
  const int pace = divide_up(int{2 * kPanel * sizeof(T)}, tiles);
  for (int start = 0; start < in; start += step) {
    const int depth = std::min(step, in - start);
    for (int r = 0; r < block.rows; ++r) convert(block.row(r) + start, rows + r * kRowPitch, depth);
    for (int panel = 0; panel < block.panels(); ++panel) {
      const T* weights = block.panel(panel) + start * kPanel;
      for_depths(depth, [&](int64_t k, auto odd) FDVL_INLINE_LAMBDA {
        FDVL_UNROLL for (int v = 0; v < kPanelVecs; ++v) {
          store(widened + (k + odd) * kPanel + v * kLanes, load_weights<odd>(weights + k * kPanel, v));
        }
      });
      const T* next = panel + 1 < block.panels() ? block.panel(panel + 1) + start * kPanel
                                                 : block.panel(0) + (start + depth) * kPanel;
      for (int tile = 0, first = 0; tile < tiles; ++tile) {
        const int count = (block.rows - first) / (tiles - tile);  // even tiles: a low one is slow
        const char* upcoming = reinterpret_cast<const char*>(next) + tile * pace * (depth / 2);
        with_constant<kTileRows>(count, [&](auto n) {
          cached_tile<n>(rows + first * kRowPitch, widened, depth, start > 0,
                         block.panel_sums(panel) + first * kPanel, upcoming, pace);
        });
        first += count;
      }
    }
  }
}

// Bias, activation, gate and residual, on the way from the sums to the output.
template <class T>
void write_out(const Block<T>& block) {
  const Gemm& problem = block.problem;
  const int first_column = block.first_panel * kPanel;
  const int columns = std::min(block.out_panels * kPanel, problem.weight.out - first_column);
  const int partner = block.out_panels * block.rows * kPanel;
  const float* bias = problem.bias ? problem.bias + first_column : nullptr;
  for (int r = 0; r < block.rows; ++r) {
    const int64_t offset = (block.first_row + r) * problem.out_stride + first_column;
    for_vectors(columns, [&](int column, int n) FDVL_INLINE_LAMBDA {
      const float* sums = block.panel_sums(column / kPanel) + r * kPanel + column % kPanel;
      Vec value = activate(load(sums) + (bias ? load(bias + column, n) : Vec{}), problem.activation);
      if (problem.weight.gated) {
        value *= load(sums + partner) + (bias ? load(bias + problem.weight.out + column, n) : Vec{});
      }
      if (block.group.residual) value += load(block.group.residual + offset + column, n);
      store(block.group.out + offset + column, value, n);
    });
  }
}

// Where part `index` of `parts` nearly equal ones begins.
int share(int total, int parts, int index) { return int(int64_t{total} * index / parts); }

template <class T>
void run(const Gemm& problem, const GemmBuffers& buffers, int threads) {
  const FdvlMatrix& weight = problem.weight;
  const int panels = divide_up(weight.out, kPanel);
  const auto row_parts = [](int rows) { return divide_up(rows, kBlockRows); };
  int all_row_parts = 0;
  for (int g = 0; g < weight.groups; ++g) all_row_parts += row_parts(problem.groups[g].rows);
  if (all_row_parts == 0) return;

  // Columns are cut as the scratch demands, and further until all threads get equal shares.
  const bool worth_sharing = int64_t{weight.in} * weight.out * all_row_parts >= 16384;
  const auto column_parts = [&](int rows) {
    const int columns = rows <= kStreamRows ? kSums / kStreamRows : kBlockColumns;
    int parts = divide_up(panels, columns / kPanel >> weight.gated);
    while (worth_sharing && parts < panels && parts * all_row_parts % threads &&
           parts * all_row_parts < 16 * threads) {
      ++parts;
    }
    return parts;
  };
  int tasks = 0;
  for (int g = 0; g < weight.groups; ++g) {
    if (const int rows = problem.groups[g].rows) tasks += row_parts(rows) * column_parts(rows);
    buffers.task_ends[g] = tasks;
  }

  const int64_t group_size = int64_t{panels << weight.gated} * round_up(weight.in, kRun<T>) * kPanel;
  parallel_for(threads, tasks, [&](int task, int thread) {
    const int* ends = buffers.task_ends;
    const int g = int(std::upper_bound(ends, ends + weight.groups, task) - ends);
    const GemmGroup& group = problem.groups[g];
    const int index = task - (g ? ends[g - 1] : 0);
    const int across = column_parts(group.rows), down = row_parts(group.rows);
    const int row = share(group.rows, down, index / across), panel = share(panels, across, index % across);
    const Block<T> block{problem,
                         group,
                         static_cast<const T*>(weight.data) + g * group_size,
                         row,
                         share(group.rows, down, index / across + 1) - row,
                         panel,
                         share(panels, across, index % across + 1) - panel,
                         buffers.scratch + size_t{kScratch} * thread};
    group.rows <= kStreamRows ? stream(block) : multiply_cached(block);
    write_out(block);
  });
}

}  // namespace

GemmBuffers::GemmBuffers(Workspace& workspace, int group_count, int threads)
    : groups(workspace.take<GemmGroup>(group_count)),
      task_ends(workspace.take<int>(group_count)),
      scratch(workspace.take<float>(size_t{kScratch} * threads)) {}

void gemm(const Gemm& problem, const GemmBuffers& buffers, int threads) {
  with_type(problem.weight.dtype, [&](auto type) { run<decltype(type)>(problem, buffers, threads); });
}

}  // namespace fdvl

int32_t fdvl_cpu_panel_width(void) { return fdvl::kPanel; }
