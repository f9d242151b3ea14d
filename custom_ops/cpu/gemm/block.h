// One task of a GEMM, and the ways of computing its sums.
#pragma once

#include "../tile.h"
#include "compact.h"
#include "gemm.h"

namespace fdvl {

constexpr int kStreamRows = 2 * kTileRows;  // up to here, a block is as wide as its sums allow
constexpr int kBlockRows = 132;             // rows x depth and rows x columns share the L2 cache
constexpr int kBlockColumns = 384;
constexpr int kBlockSums = kBlockRows * kBlockColumns;
constexpr int kInt16BlockRows = 2 * kBlockRows;  // its rows take half the bytes
constexpr int kMaxSums = kInt16BlockRows * kBlockColumns;
constexpr int kBlockSpare = 64 << 10;  // floats

inline bool quantized(FdvlDType dtype) { return dtype == FDVL_UINT8 || dtype == FDVL_UINT4; }

inline bool compact(const FdvlMatrix& weight) { return weight.layout == FDVL_COMPACT_PANELS; }

inline int64_t panel_bytes(const FdvlMatrix& weight) {
  const int64_t groups = divide_up(weight.in, FDVL_GROUP_SIZE);
  switch (weight.dtype) {
    case FDVL_UINT4:
      return 5 * groups * kPanel * 4;
    case FDVL_UINT8:
      return (8 * groups + 1) * kPanel * 4;
    case FDVL_BFLOAT16:
      return int64_t{round_up(weight.in, 2)} * kPanel * 2;
    case FDVL_FLOAT16:
      return int64_t{weight.in} * kPanel * 2;
    default:
      return int64_t{weight.in} * kPanel * 4;
  }
}

inline int64_t panel_pitch(const FdvlMatrix& weight) {
  return compact(weight) ? entry_bytes(weight.in) : panel_bytes(weight);
}

// Some rows times some panels. With a gate, its panels are followed by their partners.
struct Block {
  const Gemm& problem;
  const GemmGroup& group;
  const char* matrix;
  int64_t panel_bytes;  // compact: those of an entry in the directory
  int first_row, rows, first_panel, out_panels;
  float* sums;  // [panels, rows, kPanel]

  int panels() const { return out_panels << problem.weight.gated; }
  float* panel_sums(int index) const { return sums + index * rows * kPanel; }
  float* spare() const { return sums + kMaxSums; }

  template <class T>
  const T* panel(int index) const {
    if (index >= out_panels) index += divide_up(problem.weight.out, kPanel) - out_panels;
    return reinterpret_cast<const T*>(matrix + (first_panel + index) * panel_bytes);
  }

  CompactReader reader(int index, int depth = 0) const {
    return {problem.weight, panel<CompactEntry>(index), depth};
  }

  const float* row(int index) const {
    index += first_row;
    return group.x + (group.x_rows ? group.x_rows[index] : index) * problem.x_stride;
  }
};

// Calls tile(Constant<n>, first panel, spacing) to cover `panels` in tiles of up to `Streams`. Several
// long runs are read side by side, which keeps more memory requests in flight.
template <int Streams, class Body>
FDVL_INLINE void for_streams(int panels, Body tile) {
  const int run = panels / Streams;
  for (int panel = 0; panel < run; ++panel) tile(Constant<Streams>{}, panel, run);
  if (const int rest = panels % Streams)
    with_constant<Streams>(rest, [&](auto n) { tile(n, run * Streams, 1); });
}

// All fill `block.sums`. A row's result is the same whatever its neighbours are, and the first
// three agree bit for bit.
void multiply_streamed(const Block& block);
void multiply_cached(const Block& block);
void multiply_compact(const Block& block);
void multiply_quantized(const Block& block);
void multiply_int16(const Block& block);

// For a problem with adapters. The first fills each group's `shrunk`, and the second adds to `block.sums`.
void shrink_rows(const Gemm& problem, const GemmBuffers& buffers, int threads);
void add_updates(const Block& block);

}  // namespace fdvl
