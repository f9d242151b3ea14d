// Tiles in shared memory, and their fragments for the tensor cores.
//
// A warp's 16 x 8 tile of sums gives each lane two adjacent columns in two rows: sums[2 * half + i]
// is row fragment_row() + 8 * half, column fragment_column() + i.
#pragma once

#include "common.cuh"

namespace fdvl::cuda {

FDVL_DEVICE int fragment_row() { return lane_index() / 4; }
FDVL_DEVICE int fragment_column() { return lane_index() % 4 * 2; }

// Rows in global memory, as a source for `SharedTile::fill`.
template <class T>
struct Rows {
  const T* first;
  int stride;

  FDVL_DEVICE const T* operator()(int row, int column) const { return first + row * stride + column; }
};

// Rows of `Width` values, a multiple of 16. Their pitch is an odd number of chunks, so any eight
// rows lie in different banks.
template <class T, int Width>
struct SharedTile {
  static constexpr int kPitch = Width + kChunk;
  static constexpr int bytes(int rows) { return rows * kPitch * int{sizeof(T)}; }

  T* data;

  FDVL_DEVICE T* at(int row, int column) const { return data + row * kPitch + column; }
  FDVL_DEVICE SharedTile from(int row, int column = 0) const { return {at(row, column)}; }

  // The block starts copying `Count` rows, a chunk from source(row, column). Past `rows` and `columns` it
  // writes zeros and reads nothing, which keeps whatever lies in unused cache slots out of the products.
  template <int Count, int Threads, class Source>
  FDVL_DEVICE void fill(int rows, int columns, Source source) const {
    constexpr int kPerRow = Width / kChunk;
    constexpr int kRowsAtOnce = Threads / kPerRow;
    const int column = thread_index() % kPerRow * kChunk;
    if (thread_index() >= kRowsAtOnce * kPerRow) return;
    // Unrolled, its addresses would be kept in registers, which the callers do not have to spare.
    FDVL_NO_UNROLL for (int row = thread_index() / kPerRow; row < Count; row += kRowsAtOnce) {
      const bool valid = row < rows && column < columns;
      copy_async(at(row, column), source(valid ? row : 0, valid ? column : 0), valid);
    }
  }

  // The 16 x 16 left operand at this corner.
  FDVL_DEVICE void load_left(uint32_t (&to)[4], int row, int column) const {
    load_matrices(to, at(row + lane_index() % 16, column + lane_index() / 16 * 8));
  }

  // Two right operands, from a tile whose rows run along the sum: weights, and values.
  FDVL_DEVICE void load_right(uint32_t (&to)[4], int depth, int column) const {
    load_matrices_transposed(to, at(depth + lane_index() % 16, column + lane_index() / 16 * 8));
  }

  // The same from a tile whose rows are the result's columns: keys.
  FDVL_DEVICE void load_right_transposed(uint32_t (&to)[4], int depth, int column) const {
    load_matrices(to,
                  at(column + lane_index() % 8 + lane_index() / 16 * 8, depth + lane_index() / 8 % 2 * 8));
  }
};

// A warp's float32 sums for 16 * Strips rows.
template <int Strips, int Columns>
struct Sums {
  float values[Strips][Columns / 8][4];

  // Adds a product over a depth of 16. right(fragments, column) loads 16 columns.
  template <class T, class Right>
  FDVL_DEVICE void add_product(const uint32_t (&left)[Strips][4], Right right) {
    FDVL_UNROLL for (int pair = 0; pair < Columns / 16; ++pair) {
      uint32_t both[4];
      right(both, 16 * pair);
      FDVL_UNROLL for (int strip = 0; strip < Strips; ++strip) {
        mma(T{}, values[strip][2 * pair], left[strip], both[0], both[1]);
        mma(T{}, values[strip][2 * pair + 1], left[strip], both[2], both[3]);
      }
    }
  }

  // Calls body(eighth, row, column, left value, right value) for this lane's pairs, where `eighth`
  // is row / 8 as a constant.
  template <class Body>
  FDVL_DEVICE void for_pairs(Body body) {
    FDVL_UNROLL for (int eighth = 0; eighth < 2 * Strips; ++eighth) {
      FDVL_UNROLL for (int tile = 0; tile < Columns / 8; ++tile) {
        float (&sums)[4] = values[eighth / 2][tile];
        body(eighth, 8 * eighth + fragment_row(), 8 * tile + fragment_column(), sums[eighth % 2 * 2],
             sums[eighth % 2 * 2 + 1]);
      }
    }
  }
};

}  // namespace fdvl::cuda
