// Moves each type of weights into shared memory, and from there to the tensor cores.
//
// Both classes offer the kernel in grouped_gemm.cuh the same members:
//   fetch        starts the block's copy of one step of the depth into a stage, with zeros past the matrix
//   multiply     adds a warp's product over kDepth inputs of a stage
//   kXPitch      is the distance between rows of x in a stage, in values
//   kStageBytes  is the size of the weights in a stage
#pragma once

#include "gemm.cuh"

namespace fdvl::cuda {

// Handles weights that have the activations' type.
template <class T, class Shape>
class PlainWeights {
  using Tile = SharedTile<T, Shape::kColumns>;
  static constexpr int kRowChunks = Shape::kColumns / kChunk;
  static constexpr int kRowsAtOnce = Shape::kThreads / kRowChunks;

 public:
  static constexpr int kDepth = kMmaDepth;
  static constexpr int kXPitch = SharedTile<T, Shape::kDepth>::kPitch;
  static constexpr int kStageBytes = Tile::bytes(Shape::kDepth);

  FDVL_DEVICE PlainWeights(const FdvlMatrix& matrix, int expert, int)
      : pitch_(matrix.out << matrix.gated), aligned_(matrix.out % kChunk == 0) {
    const TileColumn<Shape> column(matrix, thread_index() % kRowChunks * kChunk);
    columns_ = matrix.out - column.out;
    const bool inside = columns_ > 0;
    rows_ = inside ? matrix.in : 0;
    const T* weights = static_cast<const T*>(matrix.data) + int64_t{expert} * matrix.in * pitch_;
    source_ = weights + (inside ? column.stored : 0);
  }

  FDVL_DEVICE void fetch(void* stage, int step) const {
    const Tile tile{static_cast<T*>(stage)};
    if (!aligned_) return fetch_by_value(tile, step);
    FDVL_UNROLL for (int first = 0; first < Shape::kDepth; first += kRowsAtOnce) {
      const int row = first + thread_index() / kRowChunks;
      const int depth = step * Shape::kDepth + row;
      T* to = tile.at(row, thread_index() % kRowChunks * kChunk);
      const bool valid = depth < rows_;
      copy_async(to, source_ + (valid ? int64_t{depth} * pitch_ : 0), valid);
    }
  }

  FDVL_DEVICE void multiply(typename Shape::WarpSums& sums, T* x, void* stage, int depth, int column) const {
    uint32_t left[Shape::kStrips][4];
    FDVL_UNROLL for (int s = 0; s < Shape::kStrips; ++s) {
      SharedTile<T, Shape::kDepth>{x}.load_left(left[s], kStripRows * s, depth);
    }
    sums.template add_product<T>(left, [&](uint32_t (&to)[4], int offset) {
      Tile{static_cast<T*>(stage)}.load_right(to, depth, column + offset);
    });
  }

 private:
  // Copies rows that are not aligned to chunks. This is slow, but no published model has such a width.
  FDVL_DEVICE void fetch_by_value(Tile tile, int step) const {
    FDVL_NO_UNROLL for (int row = thread_index() / kRowChunks; row < Shape::kDepth; row += kRowsAtOnce) {
      const int depth = step * Shape::kDepth + row;
      T* to = tile.at(row, thread_index() % kRowChunks * kChunk);
      FDVL_NO_UNROLL for (int i = 0; i < kChunk; ++i) {
        to[i] = depth < rows_ && i < columns_ ? source_[int64_t{depth} * pitch_ + i] : T{};
      }
    }
  }

  const T* source_;
  int pitch_;    // A row of the matrix has this many values.
  int rows_;     // This many rows are copied.
  int columns_;  // The matrix has this many columns from source_ on.
  bool aligned_;
};

// Handles FDVL_UINT8 and FDVL_UINT4 weights, whose format is in fdvl_ops.h. Words stay packed in shared
// memory. A weight is dequantized in float32, in a register, and rounded once.
//
// A sum may take its inputs in any order, if both operands agree. Here lane l has the eight inputs
// from 8 * (l % 4) on of each group: whole words of the weights, and one chunk of a row of x.
template <class T, class Shape, int Bits>
class PackedWeights {
  // A group has rows of codes. With 4 bits, its own row of scales and offsets follows them.
  static constexpr int kCodeRows = FDVL_GROUP_SIZE * Bits / 32;
  static constexpr int kGroupRows = Bits == 4 ? kCodeRows + 1 : kCodeRows;
  // With 8 bits, one row of scales and offsets follows all groups instead.
  static constexpr int kTrailingRows = Bits == 8 ? 1 : 0;
  static constexpr int kRows = Shape::kDepth / FDVL_GROUP_SIZE * kGroupRows;  // per stage
  static constexpr int kChunkWords = 4;
  static constexpr int kRowChunks = Shape::kColumns / kChunkWords;
  static constexpr int kTiles = Shape::kWarpColumns / kMmaColumns;
  // This pitch puts a warp's 4 x 8 words in different banks.
  static constexpr int kPitch = Shape::kColumns + 32 / Bits;

 public:
  static constexpr int kDepth = FDVL_GROUP_SIZE;
  // This pitch puts the same group's inputs of two adjacent rows in different banks.
  static constexpr int kXPitch = Shape::kDepth | 32;
  static constexpr int kStageBytes = kRows * kPitch * int{sizeof(uint32_t)};

  FDVL_DEVICE PackedWeights(const FdvlMatrix& matrix, int expert, int warp_column)
      : pitch_(matrix.out << matrix.gated),
        rows_(divide_up(matrix.in, FDVL_GROUP_SIZE) * kGroupRows),
        aligned_(matrix.out % kChunkWords == 0) {
    const uint32_t* words =
        static_cast<const uint32_t*>(matrix.data) + int64_t{expert} * (rows_ + kTrailingRows) * pitch_;
    const TileColumn<Shape> column(matrix, thread_index() % kRowChunks * kChunkWords);
    columns_ = matrix.out - column.out;
    source_ = words + (columns_ > 0 ? column.stored : 0);
    if constexpr (Bits == 8) {
      FDVL_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
        const TileColumn<Shape> own(matrix, warp_column + kMmaColumns * tile + fragment_row());
        scales_[tile] = own.out < matrix.out ? words[int64_t{rows_} * pitch_ + own.stored] : 0;
      }
    }
  }

  FDVL_DEVICE void fetch(void* stage, int step) const {
    constexpr int kRowsAtOnce = Shape::kThreads / kRowChunks;
    uint32_t* to = static_cast<uint32_t*>(stage) + thread_index() % kRowChunks * kChunkWords;
    const int own_row = thread_index() / kRowChunks;
    const auto copy = [&](int row, int word, auto start_copy) {
      const bool valid = step * kRows + row < rows_ && word < columns_;
      const int64_t offset = valid ? int64_t{step * kRows + row} * pitch_ + word : 0;
      if (row < kRows) start_copy(to + row * kPitch + word, source_ + offset, valid);
    };
    if (aligned_) {
      FDVL_UNROLL for (int first = 0; first < kRows; first += kRowsAtOnce) {
        copy(first + own_row, 0, [](auto... arguments) { copy_async(arguments...); });
      }
      return;
    }
    FDVL_NO_UNROLL for (int row = own_row; row < kRows; row += kRowsAtOnce) {
      FDVL_UNROLL for (int word = 0; word < kChunkWords; ++word) {
        copy(row, word, [](auto... arguments) { copy_word_async(arguments...); });
      }
    }
  }

  FDVL_DEVICE void multiply(typename Shape::WarpSums& sums, T* x, void* stage, int depth, int column) const {
    const int quarter = lane_index() % kLanesPerRow;
    const uint32_t* group =
        static_cast<uint32_t*>(stage) + depth / kDepth * kGroupRows * kPitch + column + fragment_row();
    uint4 right[kTiles];
    FDVL_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      const uint32_t* codes = group + kMmaColumns * tile + quarter * (kCodeRows / kLanesPerRow) * kPitch;
      if constexpr (Bits == 4) {
        const uint32_t scale_and_offset = group[kCodeRows * kPitch + kMmaColumns * tile];
        right[tile] = dequantize(codes[0], unpack(BFloat16{}, scale_and_offset));
      } else {
        right[tile] = dequantize(codes[0], codes[kPitch], unpack(BFloat16{}, scales_[tile]));
      }
    }
    FDVL_UNROLL for (int strip = 0; strip < Shape::kStrips; ++strip) {
      const T* inputs = x + (kStripRows * strip + fragment_row()) * kXPitch + depth + quarter * kChunk;
      const uint4 upper = load_chunk(inputs);
      const uint4 lower = load_chunk(inputs + 8 * kXPitch);
      const uint32_t first[] = {upper.x, lower.x, upper.y, lower.y};
      const uint32_t second[] = {upper.z, lower.z, upper.w, lower.w};
      FDVL_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
        mma(T{}, sums.values[strip][tile], first, right[tile].x, right[tile].y);
        mma(T{}, sums.values[strip][tile], second, right[tile].z, right[tile].w);
      }
    }
  }

 private:
  // Converting an integer is slow, so a code is put into the mantissa of a power of two instead.
  static constexpr uint32_t kBitsOf128 = 0x43000000;    // Its byte 2 counts in ones, up to 127.
  static constexpr uint32_t kBitsOf2To23 = 0x4b000000;  // Its byte 0 counts in ones.

  // Returns the weights of eight 4-bit codes.
  static FDVL_DEVICE uint4 dequantize(uint32_t nibbles, float2 scale_and_offset) {
    constexpr uint32_t kLowNibbles = 0x0f0f0f0f;
    const uint32_t bytes[] = {nibbles & kLowNibbles, (nibbles >> 4) & kLowNibbles};  // even, odd codes
    const float scale = scale_and_offset.x;
    const float offset = fmaf(-128, scale, scale_and_offset.y);
    float weights[kChunk];
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) {
      const uint32_t code_as_byte_2 = 0x7044 | (i / 2 << 8);
      const float code_plus_128 = float_of_bytes(bytes[i % 2], kBitsOf128, code_as_byte_2);
      weights[i] = fmaf(code_plus_128, scale, offset);
    }
    return narrow<T>(weights);
  }

  // Returns the weights of eight 8-bit codes, which lie in two words.
  static FDVL_DEVICE uint4 dequantize(uint32_t low, uint32_t high, float2 scale_and_offset) {
    float weights[kChunk];
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) {
      const uint32_t word = i < 4 ? low : high;
      const uint32_t code_as_byte_0 = 0x7440 | (i % 4);
      const float code = float_of_bytes(word, kBitsOf2To23, code_as_byte_0) - 0x1p23f;
      weights[i] = fmaf(code, scale_and_offset.x, scale_and_offset.y);
    }
    return narrow<T>(weights);
  }

  const uint32_t* source_;
  int pitch_;    // A row of the matrix has this many words.
  int rows_;     // This many rows are copied.
  int columns_;  // The matrix has this many columns from source_ on.
  bool aligned_;
  uint32_t scales_[kTiles];  // With 8 bits, each holds a scale and an offset.
};

}  // namespace fdvl::cuda
