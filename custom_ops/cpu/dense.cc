// Implements the kernels that treat every token alike. Activations are float32, with a row for each token.
//
// - `embed` copies rows of a [vocabulary, width] table of any float type to [rows, width].
// - `linear` multiplies [rows, groups, in] by each group's panels, into [rows, groups, out]. It only
//   describes the groups' rows; gemm/gemm.cc does the work.
// - `norm` normalises [rows, width], after adding a residual. It makes one pass over a row for the mean
//   (LayerNorm only), one for the variance, and one to write the result.
#include "gemm/gemm.h"
#include "parallel.h"
#include "vector_math.h"

using namespace fdvl;

size_t fdvl_cpu_embed_workspace(const FdvlEmbed*, int32_t) { return 0; }

FdvlStatus fdvl_cpu_embed(const FdvlEmbed* args, const FdvlContext* context) {
  if (args->dtype != FDVL_FLOAT32) return FDVL_UNSUPPORTED;
  const int64_t width = args->width;
  with_type(args->table_dtype, [&](auto type) {
    const auto* table = static_cast<const decltype(type)*>(args->table);
    parallel_rows(context->threads, args->rows, args->width, [&](int row, int) {
      const auto* embedding = table + args->ids[row] * width;
      convert(embedding, static_cast<float*>(args->out) + row * width, args->width);
    });
  });
  return FDVL_OK;
}

namespace {

struct LinearBuffers {
  LinearBuffers(Workspace& workspace, const FdvlLinear& args, int threads)
      : gemm(workspace, args.weight.groups, threads),
        group_floats(size_t(args.rows) * args.low_rank.parts * args.low_rank.rank),
        shrunk(workspace.take<float>(args.weight.groups * group_floats)) {}

  GemmBuffers gemm;
  size_t group_floats;
  float* shrunk;  // [groups, rows, parts, rank]: the rows times LoRA's `down`
};

}  // namespace

size_t fdvl_cpu_linear_workspace(const FdvlLinear* args, int32_t threads) {
  return workspace_bytes<LinearBuffers>(*args, threads);
}

FdvlStatus fdvl_cpu_linear(const FdvlLinear* args, const FdvlContext* context) {
  const FdvlMatrix& weight = args->weight;
  if (args->dtype != FDVL_FLOAT32 || weight.layout == FDVL_IN_OUT) return FDVL_UNSUPPORTED;
  Workspace workspace(context->workspace);
  const LinearBuffers buffers(workspace, *args, context->threads);
  const auto* residual = static_cast<const float*>(args->residual);
  for (int g = 0; g < weight.groups; ++g) {
    GemmGroup& group = buffers.gemm.groups[g];
    group.x = static_cast<const float*>(args->x) + g * weight.in;
    group.x_rows = nullptr;
    group.residual = residual ? residual + g * weight.out : nullptr;
    group.out = static_cast<float*>(args->out) + g * weight.out;
    group.rows = args->rows;
    group.tokens = nullptr;
    group.shrunk = buffers.shrunk + g * buffers.group_floats;
  }
  const int x_stride = weight.groups * weight.in;
  const int out_stride = weight.groups * weight.out;
  const bool use_int16 = context->use_int16 && !args->float_out;
  const Gemm problem{weight,     buffers.gemm.groups, x_stride,  out_stride,
                     args->bias, args->activation,    use_int16, &args->low_rank};
  gemm(problem, buffers.gemm, context->threads);
  return FDVL_OK;
}

size_t fdvl_cpu_norm_workspace(const FdvlNorm*, int32_t) { return 0; }

FdvlStatus fdvl_cpu_norm(const FdvlNorm* args, const FdvlContext* context) {
  if (args->dtype != FDVL_FLOAT32) return FDVL_UNSUPPORTED;
  const int width = args->width;
  const float* weight = args->weight;
  const float* bias = args->bias;
  parallel_rows(context->threads, args->rows, width, [&](int64_t row, int) {
    const float* x = static_cast<const float*>(args->x) + row * width;
    float* out = static_cast<float*>(args->out) + row * width;
    if (args->residual) {
      const float* residual = static_cast<const float*>(args->residual) + row * width;
      float* sum = static_cast<float*>(args->sum) + row * width;
      for_vectors(width, [&](int i, int n) FDVL_INLINE_LAMBDA {
        store(sum + i, load(x + i, n) + load(residual + i, n), n);
      });
      x = sum;
    }
    // RMSNorm has no bias, and its mean counts as 0.
    Vec total = {};
    if (bias) for_vectors(width, [&](int i, int n) FDVL_INLINE_LAMBDA { total += load(x + i, n); });
    const float mean = sum_lanes(total) / float(width);
    const float scale = inverse_deviation(x, width, mean, args->epsilon);
    for_vectors(width, [&](int i, int n) FDVL_INLINE_LAMBDA {
      const Vec normalized = (load(x + i, n) - mean) * scale;
      store(out + i, fma(normalized, load(weight + i, n), bias ? load(bias + i, n) : Vec{}), n);
    });
  });
  return FDVL_OK;
}
