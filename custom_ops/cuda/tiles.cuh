// Defines tiles in shared memory, and their fragments for the tensor cores.
//
// One `mma` multiplies a 16 x 16 left operand by a 16 x 8 right one. A "strip" is the 16 rows of a left
// operand. A warp's 16 x 8 tile of sums gives each lane two adjacent columns in two rows:
// sums[2 * half + i] is row fragment_row() + 8 * half, column fragment_column() + i.
#pragma once

#include "common.cuh"

namespace fdvl::cuda {

constexpr int kStripRows = 16;
constexpr int kMmaDepth = 16;
constexpr int kMmaColumns = 8;
constexpr int kLanesPerRow = 4;  // This many adjacent lanes share a row of a fragment.

FDVL_DEVICE int fragment_row() { return lane_index() / kLanesPerRow; }
FDVL_DEVICE int fragment_column() { return lane_index() % kLanesPerRow * 2; }

// Describes rows in global memory, as a source for `SharedTile::fill`.
template <class T>
struct Rows {
  const T* first;
  int stride;

  FDVL_DEVICE const T* operator()(int row, int column) const { return first + row * stride + column; }
};

// Holds rows of `Width` values, a multiple of 16. Their pitch is an odd number of chunks, so any eight
// rows lie in different banks.
template <class T, int Width>
struct SharedTile {
  static constexpr int kPitch = Width + kChunk;
  static constexpr int bytes(int rows) { return rows * kPitch * int{sizeof(T)}; }

  T* data;

  FDVL_DEVICE T* at(int row, int column) const { return data + row * kPitch + column; }
  FDVL_DEVICE SharedTile from(int row, int column = 0) const { return {at(row, column)}; }

  // Starts the block's copy of `Count` rows, taking each chunk from source(row, column). Past `rows` and
  // `columns` it writes zeros and reads nothing, which keeps unused cache slots out of the products.
  template <int Count, int Threads, class Source>
  FDVL_DEVICE void fill(int rows, int columns, Source source) const {
    constexpr int kRowChunks = Width / kChunk;
    constexpr int kRowsAtOnce = Threads / kRowChunks;
    const int column = thread_index() % kRowChunks * kChunk;
    if (thread_index() >= kRowsAtOnce * kRowChunks) return;
    // Unrolled, its addresses would be kept in registers, which the callers do not have to spare.
    FDVL_NO_UNROLL for (int row = thread_index() / kRowChunks; row < Count; row += kRowsAtOnce) {
      const bool valid = row < rows && column < columns;
      copy_async(at(row, column), source(valid ? row : 0, valid ? column : 0), valid);
    }
  }

  // Loads the 16 x 16 left operand at this corner.
  FDVL_DEVICE void load_left(uint32_t (&to)[4], int row, int column) const {
    load_matrices(to, at(row + lane_index() % 16, column + lane_index() / 16 * 8));
  }

  // Loads two right operands from a tile whose rows run along the depth, as weights and values do.
  FDVL_DEVICE void load_right(uint32_t (&to)[4], int depth, int column) const {
    load_matrices_transposed(to, at(depth + lane_index() % 16, column + lane_index() / 16 * 8));
  }

  // Loads two right operands from a tile whose rows are the result's columns, as keys are.
  FDVL_DEVICE void load_right_transposed(uint32_t (&to)[4], int depth, int column) const {
    const int row = column + lane_index() % 8 + lane_index() / 16 * 8;
    load_matrices(to, at(row, depth + lane_index() / 8 % 2 * 8));
  }
};

// Holds a warp's float32 accumulators for `Strips` strips of rows.
template <int Strips, int Columns>
struct Sums {
  float values[Strips][Columns / kMmaColumns][4];

  // Adds a product over a depth of 16. right(fragments, column) loads 16 columns.
  template <class T, class Right>
  FDVL_DEVICE void add_product(const uint32_t (&left)[Strips][4], Right right) {
    FDVL_UNROLL for (int pair = 0; pair < Columns / (2 * kMmaColumns); ++pair) {
      uint32_t both[4];
      right(both, 2 * kMmaColumns * pair);
      FDVL_UNROLL for (int strip = 0; strip < Strips; ++strip) {
        mma(T{}, values[strip][2 * pair], left[strip], both[0], both[1]);
        mma(T{}, values[strip][2 * pair + 1], left[strip], both[2], both[3]);
      }
    }
  }

  // Calls body(lane_row, row, column, left value, right value) for each of this lane's pairs of sums.
  // `lane_row` counts the lane's own rows. It equals row / 8, and is known at compile time.
  template <class Body>
  FDVL_DEVICE void for_pairs(Body body) {
    FDVL_UNROLL for (int lane_row = 0; lane_row < 2 * Strips; ++lane_row) {
      FDVL_UNROLL for (int tile = 0; tile < Columns / kMmaColumns; ++tile) {
        float (&sums)[4] = values[lane_row / 2][tile];
        const int half = lane_row % 2;
        const int row = 8 * lane_row + fragment_row();
        const int column = kMmaColumns * tile + fragment_column();
        body(lane_row, row, column, sums[2 * half], sums[2 * half + 1]);
      }
    }
  }
};

}  // namespace fdvl::cuda
