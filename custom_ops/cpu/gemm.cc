// Cuts a product into blocks for the threads, and finishes each block's sums.
#include "gemm.h"

#include "gemm_block.h"
#include "parallel.h"
#include "vector_math.h"

namespace fdvl {
namespace {

constexpr int kScratch = kBlockSums + kBlockSpare;
constexpr int kLeastStreamBytes = 256 << 10;

// Bias, activation, gate and residual, on the way from the sums to the output.
void write_out(const Block& block) {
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

}  // namespace

void gemm(const Gemm& problem, const GemmBuffers& buffers, int threads) {
  const FdvlMatrix& weight = problem.weight;
  const int panels = divide_up(weight.out, kPanel);
  const int64_t bytes = panel_bytes(weight);
  const auto row_parts = [](int rows) { return divide_up(rows, kBlockRows); };
  int all_row_parts = 0;
  for (int g = 0; g < weight.groups; ++g) all_row_parts += row_parts(problem.groups[g].rows);
  if (all_row_parts == 0) return;

  // Columns are cut as the scratch demands, and further until all threads get equal shares.
  const bool worth_sharing = int64_t{weight.in} * weight.out * all_row_parts >= 16384;
  const auto column_parts = [&](int rows) {
    const int columns = rows <= kStreamRows ? kBlockSums / kStreamRows : kBlockColumns;
    int parts = divide_up(panels, columns / kPanel >> weight.gated);
    if (rows <= kStreamRows) {  // cores seldom read at one speed, and smaller tasks let them end together
      const int64_t affordable = (panels << weight.gated) * bytes / kLeastStreamBytes;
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
    const int row = share(group.rows, down, index / across), panel = share(panels, across, index % across);
    const Block block{problem,
                      group,
                      static_cast<const char*>(weight.data) + g * bytes * (panels << weight.gated),
                      bytes,
                      row,
                      share(group.rows, down, index / across + 1) - row,
                      panel,
                      share(panels, across, index % across + 1) - panel,
                      buffers.scratch + size_t{kScratch} * thread};
    quantized(weight.dtype) ? multiply_quantized(block) : multiply_floats(block);
    write_out(block);
  });
}

GemmBuffers::GemmBuffers(Workspace& workspace, int group_count, int threads)
    : groups(workspace.take<GemmGroup>(group_count)),
      task_ends(workspace.take<int>(group_count)),
      scratch(workspace.take<float>(size_t{kScratch} * threads)) {}

}  // namespace fdvl

int32_t fdvl_cpu_panel_width(void) { return fdvl::kPanel; }
