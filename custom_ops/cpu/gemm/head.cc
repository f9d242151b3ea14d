// Reads the LM head's matrix as an embedding table, for models that tie the two.
//
// The matrix is [in, vocabulary], in plain or compact panels, so a token's embedding is one column of one
// panel. The kernel reads that whole panel and keeps one lane of it. The output is [rows, in] in float32.
#include "../parallel.h"
#include "sources.h"

using namespace fdvl;

namespace {

bool is_plain_head(const FdvlMatrix& matrix) {
  return matrix.layout != FDVL_IN_OUT && !is_quantized(matrix.dtype) && matrix.groups == 1 && !matrix.gated;
}

template <class Source>
void copy_column(const FdvlMatrix& matrix, int column, float* out) {
  // The sources read from a block, so this makes one with no rows and a single panel.
  const GemmGroup group{};
  const Gemm problem{matrix, &group, 0, 0, nullptr, FDVL_IDENTITY, false};
  const char* const data = static_cast<const char*>(matrix.data);
  const Block block{problem, group, data, panel_pitch(matrix), 0, 0, column / kPanel, 1, nullptr};
  const int own_vec = column % kPanel / kLanes;
  const int lane = column % kLanes;
  Source::each(block, 0, 0, matrix.in, [&](int pair, int vec, Vec even, Vec odd) FDVL_INLINE_LAMBDA {
    if (vec != own_vec) return;
    out[2 * pair] = even[lane];
    if (2 * pair + 1 < matrix.in) out[2 * pair + 1] = odd[lane];
  });
}

}  // namespace

size_t fdvl_cpu_columns_workspace(const FdvlColumns*, int32_t) { return 0; }

FdvlStatus fdvl_cpu_columns(const FdvlColumns* args, const FdvlContext* context) {
  const FdvlMatrix& matrix = args->matrix;
  if (!is_plain_head(matrix)) return FDVL_UNSUPPORTED;
  parallel_rows(context->threads, args->rows, kPanel * matrix.in, [&](int64_t row, int) {
    const int column = args->ids[row];
    float* const out = args->out + row * matrix.in;
    if (is_compact(matrix)) return copy_column<CompactSource>(matrix, column, out);
    with_type(matrix.dtype,
              [&](auto type) { copy_column<PlainSource<decltype(type)>>(matrix, column, out); });
  });
  return FDVL_OK;
}
