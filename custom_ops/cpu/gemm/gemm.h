// Products of float32 rows with matrices in panels, for dense layers, heads and experts alike.
#pragma once

#include "fdvl_ops.h"
#include "workspace.h"

namespace fdvl {

// The rows that meet one group of the matrix.
struct GemmGroup {
  const float* x;
  const int32_t* x_rows;  // which rows of x, or null for the first ones
  const float* residual;  // like out, or null
  float* out;
  int rows;
  const int32_t* tokens =
      nullptr;              // the rows' places among the low-rank `adapters`, or null for the first ones
  float* shrunk = nullptr;  // room for the rows times `down`: [rows, parts, rank]
};

struct Gemm {
  FdvlMatrix weight;
  const GemmGroup* groups;  // [weight.groups]
  int64_t x_stride, out_stride;
  const float* bias;
  FdvlActivation activation;
  bool use_int16;  // as in FdvlContext
  const FdvlLowRank* low_rank = nullptr;
};

struct GemmBuffers {
  GemmBuffers(Workspace& workspace, int groups, int threads);

  GemmGroup* groups;  // for the caller to fill
  int* task_ends;     // [groups]
  float* scratch;     // a share per thread
};

void gemm(const Gemm& problem, const GemmBuffers& buffers, int threads);

}  // namespace fdvl
