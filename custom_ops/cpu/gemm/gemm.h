// Multiplies float32 rows by matrices in panels, for dense layers, heads and experts alike.
//
// Start with gemm.cc, which cuts a product into blocks (block.h) and gives each to one of these kernels:
//
//   int16.cc             any weights, if `use_int16` is set
//   quantized.cc         4-bit or 8-bit weights
//   cached.cc            many rows, as in prefill
//   streamed.cc          few rows, as in decoding
//   streamed_compact.cc  few rows and compact panels
//
// low_rank.cc adds LoRA's updates. panels.h, compact.h and sources.h read the weights' formats.
#pragma once

#include "fdvl_ops.h"
#include "workspace.h"

namespace fdvl {

// Describes the rows that are multiplied by one group of the matrix.
struct GemmGroup {
  const float* x;
  const int32_t* x_rows;  // which rows of x, or null for the first ones
  const float* residual;  // like out, or null
  float* out;
  int rows;
  const int32_t* tokens = nullptr;  // each row's index in LoRA's `adapters`, or null for the first ones
  float* shrunk = nullptr;          // room for the rows times `down`: [rows, parts, rank]
};

struct Gemm {
  FdvlMatrix weight;
  const GemmGroup* groups;  // [weight.groups]
  int64_t x_stride;         // floats from row to row
  int64_t out_stride;       // floats from row to row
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

// Computes out = activation(x @ weight + bias) + residual for every group.
void gemm(const Gemm& problem, const GemmBuffers& buffers, int threads);

}  // namespace fdvl
