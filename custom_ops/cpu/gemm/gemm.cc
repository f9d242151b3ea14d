// Cuts a GEMM into blocks for the threads, and applies the epilogue to each block's sums.
//
// Each group multiplies x of [rows, in] by a matrix of [in, out], which lies in panels of kPanel columns. The
// rows and the panels are each cut into nearly equal parts, and a task takes one part of each, at full depth.
// A kernel leaves the task's sums in the thread's scratch, as [panels, rows, kPanel]. The epilogue writes
// them to the output of [rows, out].
//
// A group is one matrix, such as an expert's, with the rows that it multiplies. A product is "streamed" if it
// has at most kStreamRows rows, so that its weights stream from memory. `gated` is 0 or 1, so a shift by it
// doubles or halves a count for a matrix that holds both a gate and an up projection.
#include "gemm.h"

#include "../parallel.h"
#include "../vector_math.h"
#include "block.h"

namespace fdvl {
namespace {

constexpr int kScratch = kMaxSums + kBlockSpare;  // floats for each thread

// Cores seldom read at one speed, and smaller tasks let them end together. So a streamed product is cut into
// this many tasks for each thread, as long as each task keeps kMinStreamBytes of weights.
constexpr int kStreamTasksPerThread = 12;
constexpr int kMinStreamBytes = 256 << 10;

// A product is cut further to give all threads equal shares, up to kMaxTasksPerThread. That is done only if
// the size of one matrix, times the number of parts that the rows are cut into, reaches kMinSharedWeights.
constexpr int kMinSharedWeights = 16384;
constexpr int kMaxTasksPerThread = 16;

// Applies the bias, activation, gate and residual, on the way from the sums to the output.
void apply_epilogue(const Block& block) {
  constexpr int kRun = std::max(kInterleaved * kLanes, kPanel);  // columns that are written together
  constexpr int kVecs = kRun / kLanes;
  const Gemm& problem = block.problem;
  const FdvlActivation activation = problem.activation;
  const int first_column = block.first_panel * kPanel;
  const int columns = std::min(block.out_panels * kPanel, problem.weight.out - first_column);
  const int64_t sums_pitch = int64_t{block.rows} * kPanel;
  // The sums of the up projection lie this many floats after the gate's. It is 0 without a gate.
  const int64_t up_offset = problem.weight.gated * block.out_panels * sums_pitch;
  const float* bias = problem.bias ? problem.bias + first_column : nullptr;
  const float* up_bias = bias ? bias + problem.weight.out : nullptr;
  for (int r = 0; r < block.rows; ++r) {
    const int64_t offset = (block.first_row + r) * problem.out_stride + first_column;
    const float* residual = block.group.residual ? block.group.residual + offset : nullptr;
    float* out = block.group.out + offset;
    const auto write = [&](int column, auto vecs, int lanes) FDVL_INLINE_LAMBDA {
      constexpr int kCount = vecs;
      const float* sums = block.sums + column / kPanel * sums_pitch + r * kPanel + column % kPanel;
      const auto biased_sum = [&](int i, int64_t sums_offset, const float* own_bias) FDVL_INLINE_LAMBDA {
        const float* from = sums + sums_offset + i / kPanelVecs * sums_pitch + i % kPanelVecs * kLanes;
        if (i % kPanelVecs == 0) __builtin_prefetch(from + 2 * kPanel);
        return load(from) + (own_bias ? load(own_bias + column + i * kLanes, lanes) : Vec{});
      };
      Vec x[kCount];
      FDVL_EACH(i, kCount) x[i] = biased_sum(i, 0, bias);
      activate(x, activation);
      FDVL_EACH(i, kCount) {
        const int at = column + i * kLanes;
        if (i % kPanelVecs == 0) __builtin_prefetch(out + problem.out_stride + at, 1);
        if (up_offset) x[i] *= biased_sum(i, up_offset, up_bias);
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

// Returns where part `index` begins, when `total` is cut into `parts` nearly equal ones.
int part_start(int total, int parts, int index) { return int(int64_t{total} * index / parts); }

void multiply(const Block& block) {
  const FdvlMatrix& weight = block.problem.weight;
  if (block.problem.use_int16) return multiply_int16(block);
  if (is_quantized(weight.dtype)) return multiply_quantized(block);
  if (block.rows > kStreamRows) return multiply_cached(block);
  if (is_compact(weight)) return multiply_compact(block);
  multiply_streamed(block);
}

}  // namespace

void gemm(const Gemm& problem, const GemmBuffers& buffers, int threads) {
  const FdvlMatrix& weight = problem.weight;
  const int block_rows = problem.use_int16 ? kInt16BlockRows : kBlockRows;
  const int panels = divide_up(weight.out, kPanel);
  const int64_t bytes = panel_bytes(weight);
  const int64_t pitch = panel_pitch(weight);
  const auto row_parts = [&](int rows) { return divide_up(rows, block_rows); };
  int all_row_parts = 0;
  for (int g = 0; g < weight.groups; ++g) all_row_parts += row_parts(problem.groups[g].rows);
  if (all_row_parts == 0) return;
  const bool has_adapters = problem.low_rank && problem.low_rank->adapters;
  if (has_adapters) shrink_rows(problem, buffers, threads);

  const bool worth_sharing = int64_t{weight.in} * weight.out * all_row_parts >= kMinSharedWeights;
  // Returns into how many parts a group's columns are cut: as many as the scratch demands, and then more
  // until all threads get equal shares.
  const auto column_parts = [&](int rows) {
    const bool is_streamed = rows <= kStreamRows;
    const int max_columns = is_streamed ? kBlockSums / kStreamRows : kBlockColumns;
    const int max_panels = (max_columns / kPanel) >> weight.gated;
    int parts = divide_up(panels, max_panels);
    if (is_streamed) {
      const int64_t affordable = (panels << weight.gated) * bytes / kMinStreamBytes;
      const int wanted = divide_up(kStreamTasksPerThread * threads, all_row_parts);
      parts = std::max(parts, int(std::min<int64_t>({affordable, wanted, panels})));
    }
    while (worth_sharing && parts < panels) {
      const int tasks = parts * all_row_parts;
      if (tasks % threads == 0 || tasks >= kMaxTasksPerThread * threads) break;
      ++parts;
    }
    return parts;
  };
  int tasks = 0;
  for (int g = 0; g < weight.groups; ++g) {
    const int rows = problem.groups[g].rows;
    if (rows) tasks += row_parts(rows) * column_parts(rows);
    buffers.task_ends[g] = tasks;
  }

  parallel_for(threads, tasks, [&](int task, int thread) {
    const auto [g, index] = locate_task(buffers.task_ends, weight.groups, task);
    const GemmGroup& group = problem.groups[g];
    const int parts_across = column_parts(group.rows);
    const int parts_down = row_parts(group.rows);
    const int row_part = index / parts_across;
    const int column_part = index % parts_across;
    const int first_row = part_start(group.rows, parts_down, row_part);
    const int first_panel = part_start(panels, parts_across, column_part);
    const int rows = part_start(group.rows, parts_down, row_part + 1) - first_row;
    const int out_panels = part_start(panels, parts_across, column_part + 1) - first_panel;
    const char* matrix = static_cast<const char*>(weight.data) + g * pitch * (panels << weight.gated);
    float* sums = buffers.scratch + size_t{kScratch} * thread;
    const Block block{problem, group, matrix, pitch, first_row, rows, first_panel, out_panels, sums};
    multiply(block);
    if (has_adapters) add_updates(block);
    apply_epilogue(block);
  });
}

GemmBuffers::GemmBuffers(Workspace& workspace, int group_count, int threads)
    : groups(workspace.take<GemmGroup>(group_count)),
      task_ends(workspace.take<int>(group_count)),
      scratch(workspace.take<float>(size_t{kScratch} * threads)) {}

}  // namespace fdvl

int32_t fdvl_cpu_panel_width(void) { return fdvl::kPanel; }
