// Cuts a product into blocks for the threads, and finishes each block's sums.
#include "gemm.h"

#include "../parallel.h"
#include "../vector_math.h"
#include "block.h"

namespace fdvl {
namespace {

constexpr int kScratch = kMaxSums + kBlockSpare;
constexpr int kMinStreamBytes = 256 << 10;

// Bias, activation, gate and residual, on the way from the sums to the output.
void write_out(const Block& block) {
  constexpr int kRun = std::max(kTogether * kLanes, kPanel), kVecs = kRun / kLanes;
  const Gemm& problem = block.problem;
  const FdvlActivation activation = problem.activation;
  const int first_column = block.first_panel * kPanel;
  const int columns = std::min(block.out_panels * kPanel, problem.weight.out - first_column);
  const int64_t sums_pitch = int64_t{block.rows} * kPanel;
  const int64_t partner = problem.weight.gated * block.out_panels * sums_pitch;
  const float* bias = problem.bias ? problem.bias + first_column : nullptr;
  const float* partner_bias = bias ? bias + problem.weight.out : nullptr;
  for (int r = 0; r < block.rows; ++r) {
    const int64_t offset = (block.first_row + r) * problem.out_stride + first_column;
    const float* residual = block.group.residual ? block.group.residual + offset : nullptr;
    float* out = block.group.out + offset;
    const auto write = [&](int column, auto vecs, int lanes) FDVL_INLINE_LAMBDA {
      constexpr int kCount = vecs;
      const float* sums = block.sums + column / kPanel * sums_pitch + r * kPanel + column % kPanel;
      const auto sum = [&](int i, int64_t half, const float* own_bias) FDVL_INLINE_LAMBDA {
        const float* from = sums + half + i / kPanelVecs * sums_pitch + i % kPanelVecs * kLanes;
        if (i % kPanelVecs == 0) __builtin_prefetch(from + 2 * kPanel);
        return load(from) + (own_bias ? load(own_bias + column + i * kLanes, lanes) : Vec{});
      };
      Vec x[kCount];
      FDVL_EACH(i, kCount) x[i] = sum(i, 0, bias);
      activate(x, activation);
      FDVL_EACH(i, kCount) {
        const int at = column + i * kLanes;
        if (i % kPanelVecs == 0) __builtin_prefetch(out + problem.out_stride + at, 1);
        if (partner) x[i] *= sum(i, partner, partner_bias);
        if (residual) {
          if (i % kPanelVecs == 0) __builtin_prefetch(residual + problem.out_stride + at);
          x[i] += load(residual + at, lanes);
        }
        store(out + at, x[i], lanes);
      }
    };
    int column = 0;
    for (; column + kRun <= columns; column += kRun) write(column, Constant<kVecs>{}, kLanes);
    for (; column < columns; column += kLanes) write(column, Constant<1>{}, columns - column);
  }
}

// Where part `index` of `parts` nearly equal ones begins.
int share(int total, int parts, int index) { return int(int64_t{total} * index / parts); }

void multiply(const Block& block) {
  const FdvlMatrix& weight = block.problem.weight;
  if (block.problem.use_int16) return multiply_int16(block);
  if (quantized(weight.dtype)) return multiply_quantized(block);
  if (block.rows > kStreamRows) return multiply_cached(block);
  compact(weight) ? multiply_compact(block) : multiply_streamed(block);
}

}  // namespace

void gemm(const Gemm& problem, const GemmBuffers& buffers, int threads) {
  const FdvlMatrix& weight = problem.weight;
  const int block_rows = problem.use_int16 ? kInt16BlockRows : kBlockRows;
  const int panels = divide_up(weight.out, kPanel);
  const int64_t bytes = panel_bytes(weight), pitch = panel_pitch(weight);
  const auto row_parts = [&](int rows) { return divide_up(rows, block_rows); };
  int all_row_parts = 0;
  for (int g = 0; g < weight.groups; ++g) all_row_parts += row_parts(problem.groups[g].rows);
  if (all_row_parts == 0) return;
  const bool adapted = problem.low_rank && problem.low_rank->adapters;
  if (adapted) shrink_rows(problem, buffers, threads);

  // Columns are cut as the scratch demands, and further until all threads get equal shares.
  const bool worth_sharing = int64_t{weight.in} * weight.out * all_row_parts >= 16384;
  const auto column_parts = [&](int rows) {
    const int columns = rows <= kStreamRows ? kBlockSums / kStreamRows : kBlockColumns;
    int parts = divide_up(panels, columns / kPanel >> weight.gated);
    if (rows <= kStreamRows) {  // cores seldom read at one speed, and smaller tasks let them end together
      const int64_t affordable = (panels << weight.gated) * bytes / kMinStreamBytes;
      parts = std::max(parts,
                       int(std::min<int64_t>({affordable, divide_up(12 * threads, all_row_parts), panels})));
    }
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

  parallel_for(threads, tasks, [&](int task, int thread) {
    const int* ends = buffers.task_ends;
    const int g = int(std::upper_bound(ends, ends + weight.groups, task) - ends);
    const GemmGroup& group = problem.groups[g];
    const int index = task - (g ? ends[g - 1] : 0);
    const int across = column_parts(group.rows), down = row_parts(group.rows);
    const int row = share(group.rows, down, index / across);
    const int panel = share(panels, across, index % across);
    const Block block{problem,
                      group,
                      static_cast<const char*>(weight.data) + g * pitch * (panels << weight.gated),
                      pitch,
                      row,
                      share(group.rows, down, index / across + 1) - row,
                      panel,
                      share(panels, across, index % across + 1) - panel,
                      buffers.scratch + size_t{kScratch} * thread};
    multiply(block);
    if (adapted) add_updates(block);
    write_out(block);
  });
}

GemmBuffers::GemmBuffers(Workspace& workspace, int group_count, int threads)
    : groups(workspace.take<GemmGroup>(group_count)),
      task_ends(workspace.take<int>(group_count)),
      scratch(workspace.take<float>(size_t{kScratch} * threads)) {}

}  // namespace fdvl

int32_t fdvl_cpu_panel_width(void) { return fdvl::kPanel; }
