// Defines a block, which is one task of a GEMM, and declares the kernels that compute its sums.
//
// Each thread's scratch holds kMaxSums floats for a block's sums, and then kBlockSpare for the kernel's use.
#pragma once

#include "../tile.h"
#include "compact.h"
#include "gemm.h"

namespace fdvl {

// Up to this many rows, the weights stream from memory, and a block is as wide as its sums allow.
constexpr int kStreamRows = 2 * kTileRows;

// A block's [rows, depth] inputs and its [rows, columns] sums share the L2 cache.
constexpr int kBlockRows = 132;
constexpr int kBlockColumns = 384;
constexpr int kBlockSums = kBlockRows * kBlockColumns;
constexpr int kInt16BlockRows = 2 * kBlockRows;  // Rows of int16 take half the bytes.
constexpr int kMaxSums = kInt16BlockRows * kBlockColumns;
constexpr int kBlockSpare = 64 << 10;  // floats

inline bool is_quantized(FdvlDType dtype) { return dtype == FDVL_UINT8 || dtype == FDVL_UINT4; }

inline bool is_compact(const FdvlMatrix& weight) { return weight.layout == FDVL_COMPACT_PANELS; }

// Returns the size of a panel that is not compact. FdvlDType describes the rows of the quantized ones.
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

// Returns the bytes from one panel to the next or, for compact panels, from one directory entry to the next.
inline int64_t panel_pitch(const FdvlMatrix& weight) {
  return is_compact(weight) ? entry_bytes(weight.in) : panel_bytes(weight);
}

// Describes the product of some rows with some panels. In a gated matrix, the block's panels are
// `out_panels` of the gate, and then the matching ones of the up projection.
struct Block {
  const Gemm& problem;
  const GemmGroup& group;
  const char* matrix;   // the group's first panel or directory entry
  int64_t panel_pitch;  // bytes
  int first_row;
  int rows;
  int first_panel;
  int out_panels;
  float* sums;  // [panels, rows, kPanel]

  int panels() const { return out_panels << problem.weight.gated; }
  float* panel_sums(int index) const { return sums + index * rows * kPanel; }
  float* spare() const { return sums + kMaxSums; }

  template <class T>
  const T* panel(int index) const {
    if (index >= out_panels) index += divide_up(problem.weight.out, kPanel) - out_panels;
    return reinterpret_cast<const T*>(matrix + (first_panel + index) * panel_pitch);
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
  const int rest = panels % Streams;
  if (rest) with_constant<Streams>(rest, [&](auto n) { tile(n, run * Streams, 1); });
}

// Each of these fills `block.sums`. A row's result is the same whatever its neighbours are, and the first
// three agree bit for bit.
void multiply_streamed(const Block& block);
void multiply_cached(const Block& block);
void multiply_compact(const Block& block);
void multiply_quantized(const Block& block);
void multiply_int16(const Block& block);

// Fills each group's `shrunk` with its rows times LoRA's `down`.
void shrink_rows(const Gemm& problem, const GemmBuffers& buffers, int threads);

// Adds the shrunk rows times LoRA's `up` to `block.sums`.
void add_updates(const Block& block);

}  // namespace fdvl
