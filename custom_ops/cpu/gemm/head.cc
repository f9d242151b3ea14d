// The head's matrix as an embedding table, and a cheaper way to its largest logit.
#include <cmath>
#include <limits>

#include "../narrow.h"
#include "../parallel.h"
#include "sources.h"

using namespace fdvl;

namespace {

constexpr int kGroup = FDVL_GROUP_SIZE;
constexpr float kDeviations = 6;  // of a sketched logit's error, which is a sum of bounded terms
constexpr float kNever = -std::numeric_limits<float>::infinity();

// Calls body(depth, vec, weights) for [start, start + count) of a panel.
template <class Body>
void for_weights(const FdvlMatrix& matrix, int panel, int start, int count, Body body) {
  const GemmGroup group{};
  const Gemm problem{matrix, &group, 0, 0, nullptr, FDVL_IDENTITY, false};
  const Block block{problem, group,  static_cast<const char*>(matrix.data), panel_pitch(matrix), 0, 0, panel,
                    1,       nullptr};
  const auto each = [&](auto source) {
    source.each(block, 0, start, count, [&](int pair, int v, Vec even, Vec odd) FDVL_INLINE_LAMBDA {
      body(2 * pair, v, even);
      if (2 * pair + 1 < count) body(2 * pair + 1, v, odd);
    });
  };
  if (compact(matrix)) return each(CompactSource{});
  with_type(matrix.dtype, [&](auto type) { each(PlainSource<decltype(type)>{}); });
}

bool is_plain_head(const FdvlMatrix& matrix) {
  return matrix.layout != FDVL_IN_OUT && !quantized(matrix.dtype) && matrix.groups == 1 && !matrix.gated;
}

FDVL_INLINE Vec bfloat16_above(Vec x) { return Vec((x > 0.f ? Bits(x) + 0xffff : Bits(x)) & 0xffff0000); }

// Writes one group of a panel of the sketch, and returns its coarsest step.
float sketch_group(const FdvlMatrix& matrix, int panel, int start, int32_t* words) {
  const int count = std::min(kGroup, matrix.in - start);
  Vec weights[kPanelVecs][kGroup], coarsest = {};
  for_weights(matrix, panel, start, count, [&](int k, int v, Vec own) { weights[v][k] = own; });
  for (int v = 0; v < kPanelVecs; ++v) {
    Vec low = weights[v][0], high = low, broken = {};
    for (int k = 0; k < count; ++k) {
      low = at_most(low, weights[v][k]), high = at_least(high, weights[v][k]), broken += weights[v][k] * 0.f;
    }
    const Vec offset = -bfloat16_above(-low) + broken, step = bfloat16_above((high - offset) / 15.f + 1e-30f);
    for (int word = 0; word < 4; ++word) {
      Bits codes = {};
      for (int k = 8 * word; k < std::min(8 * word + 8, count); ++k) {
        codes |= (nearest(weights[v][k] - offset, 1.f / step) & 15) << k % 8 * 4;
      }
      store(words + word * kPanel + v * kLanes, Ints(codes));
    }
    store(words + 4 * kPanel + v * kLanes, Ints(Bits(step) >> 16 | (Bits(offset) & 0xffff0000)));
    coarsest = at_least(coarsest, step);
  }
  return max_lane(coarsest);
}

struct Buffers {
  Buffers(Workspace& workspace, const FdvlBestLogits& args, int threads)
      : panels(divide_up(args.head.out, kPanel)),
        groups(divide_up(args.head.in, kGroup)),
        gemm(workspace, 1, threads),
        squares(workspace.take<float>(groups)),
        margins(workspace.take<float>(round_up(panels, kLanes))),
        ceilings(workspace.take<float>(panels)),
        listed(workspace.take<bool>(panels)),
        list(workspace.take<int>(panels)) {}

  int panels, groups;
  GemmBuffers gemm;
  float *squares, *margins, *ceilings;
  bool* listed;
  int* list;
};

// Lists the panels that may hold a row's largest logit.
void shortlist(const FdvlBestLogits& args, const Buffers& buffers, int64_t row) {
  const float *x = args.x + row * args.head.in, *logits = args.out + row * args.head.out;
  std::fill_n(buffers.squares, buffers.groups, 0.f);
  for (int k = 0; k < args.head.in; ++k) buffers.squares[k / kGroup] += x[k] * x[k];
  for_vectors(buffers.panels, [&](int panel, int n) FDVL_INLINE_LAMBDA {
    Vec variance = {};
    for (int64_t g = 0; g < buffers.groups; ++g) {
      variance =
          fma(load(args.variances + g * buffers.panels + panel, n), splat(buffers.squares[g]), variance);
    }
    store(buffers.margins + panel, kDeviations * square_root(variance));
  });
  float floor = kNever;
  for (int panel = 0; panel < buffers.panels; ++panel) {
    Vec peaks = splat(kNever);
    for_vectors(std::min(kPanel, args.head.out - panel * kPanel), [&](int i, int n) FDVL_INLINE_LAMBDA {
      peaks = at_least(peaks, lane_numbers() < n ? load(logits + panel * kPanel + i, n) : peaks);
    });
    const float peak = fold_lanes(peaks, [](Vec a, Vec b) { return at_least(a, b); })[0];
    const float margin = buffers.margins[panel] + 1e-3f * std::abs(peak);  // the inputs were rounded too
    buffers.ceilings[panel] = peak + margin, floor = std::max(floor, peak - margin);
  }
  for (int panel = 0; panel < buffers.panels; ++panel)
    buffers.listed[panel] |= !(buffers.ceilings[panel] < floor);
}

}  // namespace

size_t fdvl_cpu_columns_workspace(const FdvlColumns*, int32_t) { return 0; }

FdvlStatus fdvl_cpu_columns(const FdvlColumns* args, const FdvlContext* context) {
  if (!is_plain_head(args->matrix)) return FDVL_UNSUPPORTED;
  const int64_t width = args->matrix.in;
  parallel_rows(context->threads, args->rows, kPanel * args->matrix.in, [&](int row, int) {
    const int column = args->ids[row] % kPanel;
    for_weights(args->matrix, args->ids[row] / kPanel, 0, width,
                [&](int k, int v, Vec weights) FDVL_INLINE_LAMBDA {
                  if (v == column / kLanes) args->out[row * width + k] = weights[column % kLanes];
                });
  });
  return FDVL_OK;
}

size_t fdvl_cpu_sketch_workspace(const FdvlSketch*, int32_t) { return 0; }

FdvlStatus fdvl_cpu_sketch(const FdvlSketch* args, const FdvlContext* context) {
  if (!is_plain_head(args->head)) return FDVL_UNSUPPORTED;
  const int panels = divide_up(args->head.out, kPanel), groups = divide_up(args->head.in, kGroup);
  parallel_rows(context->threads, panels, args->head.in, [&](int64_t panel, int) {
    for (int64_t g = 0; g < groups; ++g) {
      const float step =
          sketch_group(args->head, panel, g * kGroup, args->words + (panel * groups + g) * 5 * kPanel);
      args->variances[g * panels + panel] = step * step / 12;
    }
  });
  return FDVL_OK;
}

size_t fdvl_cpu_best_logits_workspace(const FdvlBestLogits* args, int32_t threads) {
  return workspace_bytes<Buffers>(*args, threads);
}

FdvlStatus fdvl_cpu_best_logits(const FdvlBestLogits* args, const FdvlContext* context) {
  if (!is_plain_head(args->head)) return FDVL_UNSUPPORTED;
  Workspace workspace(context->workspace);
  const Buffers buffers(workspace, *args, context->threads);
  buffers.gemm.groups[0] = {args->x, nullptr, nullptr, args->out, args->rows};
  Gemm problem{args->sketch, buffers.gemm.groups, args->head.in, args->head.out,
               nullptr,      FDVL_IDENTITY,       false};
  if (args->rows <= kStreamRows) {
    gemm(problem, buffers.gemm, context->threads);
    std::fill_n(buffers.listed, buffers.panels, false);
    for (int row = 0; row < args->rows; ++row) shortlist(*args, buffers, row);
  }
  int count = 0;
  for (int panel = 0; panel < buffers.panels; ++panel) {
    if (args->rows > kStreamRows || buffers.listed[panel]) buffers.list[count++] = panel;
  }
  problem.weight = args->head;
  if (count > buffers.panels / 2) {  // in one stream
    gemm(problem, buffers.gemm, context->threads);
  } else {
    gemm_panels(problem, buffers.list, count, buffers.gemm, context->threads);
  }
  return FDVL_OK;
}
