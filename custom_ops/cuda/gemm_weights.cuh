// How each type of weights gets into shared memory, and from there to the tensor cores.
//
// `fetch` starts the block's copy of one step of the depth into a stage, with zeros past the matrix.
// `multiply` adds a warp's product over kDepth inputs of a stage, whose rows of x lie kXPitch apart.
#pragma once

#include "gemm.cuh"

namespace fdvl::cuda {

// Of the activations' type.
template <class T, class Shape>
class PlainWeights {
  using Tile = SharedTile<T, Shape::kColumns>;
  static constexpr int kRowChunks = Shape::kColumns / kChunk;

 public:
  static constexpr int kDepth = 16, kXPitch = SharedTile<T, Shape::kDepth>::kPitch;
  static constexpr int kStageBytes = Tile::bytes(Shape::kDepth);

  FDVL_DEVICE PlainWeights(const FdvlMatrix& matrix, int expert, int)
      : pitch_(matrix.out << matrix.gated), aligned_(matrix.out % kChunk == 0) {
    const TileColumn<Shape> column(matrix, thread_index() % kRowChunks * kChunk);
    columns_ = matrix.out - column.out;
    const bool inside = columns_ > 0;
    rows_ = inside ? matrix.in : 0;
    source_ = static_cast<const T*>(matrix.data) + int64_t{expert} * matrix.in * pitch_ +
              (inside ? column.stored : 0);
  }

  FDVL_DEVICE void fetch(void* stage, int step) const {
    if (!aligned_) return fetch_by_value(Tile{static_cast<T*>(stage)}, step);
    FDVL_UNROLL for (int first = 0; first < Shape::kDepth; first += Shape::kThreads / kRowChunks) {
      const int row = first + thread_index() / kRowChunks, depth = step * Shape::kDepth + row;
      copy_async(Tile{static_cast<T*>(stage)}.at(row, thread_index() % kRowChunks * kChunk),
                 source_ + (depth < rows_ ? int64_t{depth} * pitch_ : 0), depth < rows_);
    }
  }

  FDVL_DEVICE void multiply(typename Shape::WarpSums& sums, T* x, void* stage, int depth, int column) const {
    uint32_t left[Shape::kStrips][4];
    FDVL_UNROLL for (int s = 0; s < Shape::kStrips; ++s) {
      SharedTile<T, Shape::kDepth>{x}.load_left(left[s], 16 * s, depth);
    }
    sums.template add_product<T>(left, [&](uint32_t (&to)[4], int offset) {
      Tile{static_cast<T*>(stage)}.load_right(to, depth, column + offset);
    });
  }

 private:
  // Slow, but no published model has such a width.
  FDVL_DEVICE void fetch_by_value(Tile tile, int step) const {
    FDVL_NO_UNROLL for (int row = thread_index() / kRowChunks; row < Shape::kDepth;
                        row += Shape::kThreads / kRowChunks) {
      const int depth = step * Shape::kDepth + row;
      T* to = tile.at(row, thread_index() % kRowChunks * kChunk);
      FDVL_NO_UNROLL for (int i = 0; i < kChunk; ++i) {
        to[i] = depth < rows_ && i < columns_ ? source_[int64_t{depth} * pitch_ + i] : T{};
      }
    }
  }

  const T* source_;
  int pitch_, rows_, columns_;  // of the matrix: values in a row, rows to copy, columns from source_ on
  bool aligned_;
};

// FDVL_UINT8 or FDVL_UINT4. Words stay packed in shared memory; a weight is computed in float32, in
// a register, and rounded once.
//
// A sum may take its inputs in any order, if both operands agree. Here lane l has the eight inputs
// from 8 * (l % 4) on of each group: whole words of the weights, and one chunk of a row of x.
template <class T, class Shape, int Bits>
class PackedWeights {
  static constexpr int kGroupRows = Bits == 4 ? 5 : 8, kRows = Shape::kDepth / FDVL_GROUP_SIZE * kGroupRows;
  static constexpr int kChunkWords = 4, kRowChunks = Shape::kColumns / kChunkWords;
  static constexpr int kTiles = Shape::kWarpColumns / 8;
  static constexpr int kPitch = Shape::kColumns + 32 / Bits;  // a warp's 4 x 8 words lie in different banks

 public:
  static constexpr int kDepth = FDVL_GROUP_SIZE;
  static constexpr int kXPitch = Shape::kDepth | 32;  // so do the same group's inputs of two adjacent rows
  static constexpr int kStageBytes = kRows * kPitch * int{sizeof(uint32_t)};

  FDVL_DEVICE PackedWeights(const FdvlMatrix& matrix, int expert, int warp_column)
      : pitch_(matrix.out << matrix.gated),
        rows_(divide_up(matrix.in, FDVL_GROUP_SIZE) * kGroupRows),
        aligned_(matrix.out % kChunkWords == 0) {
    const uint32_t* words =
        static_cast<const uint32_t*>(matrix.data) + int64_t{expert} * (rows_ + (Bits == 8)) * pitch_;
    const TileColumn<Shape> column(matrix, thread_index() % kRowChunks * kChunkWords);
    columns_ = matrix.out - column.out;
    source_ = words + (columns_ > 0 ? column.stored : 0);
    if constexpr (Bits == 8) {
      FDVL_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
        const TileColumn<Shape> own(matrix, warp_column + 8 * tile + fragment_row());
        scales_[tile] = own.out < matrix.out ? words[int64_t{rows_} * pitch_ + own.stored] : 0;
      }
    }
  }

  FDVL_DEVICE void fetch(void* stage, int step) const {
    constexpr int kRowsAtOnce = Shape::kThreads / kRowChunks;
    uint32_t* to = static_cast<uint32_t*>(stage) + thread_index() % kRowChunks * kChunkWords;
    const int own_row = thread_index() / kRowChunks;
    const auto copy = [&](int row, int word, auto start) {
      const bool valid = step * kRows + row < rows_ && word < columns_;
      const int64_t offset = valid ? int64_t{step * kRows + row} * pitch_ + word : 0;
      if (row < kRows) start(to + row * kPitch + word, source_ + offset, valid);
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
    const int quarter = lane_index() % 4;
    const uint32_t* group =
        static_cast<uint32_t*>(stage) + depth / kDepth * kGroupRows * kPitch + column + fragment_row();
    uint4 right[kTiles];
    FDVL_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      const uint32_t* codes = group + 8 * tile + quarter * (Bits / 4) * kPitch;
      if constexpr (Bits == 4) {
        right[tile] = expand(codes[0], unpack(BFloat16{}, group[4 * kPitch + 8 * tile]));
      } else {
        right[tile] = expand(codes[0], codes[kPitch], unpack(BFloat16{}, scales_[tile]));
      }
    }
    FDVL_UNROLL for (int strip = 0; strip < Shape::kStrips; ++strip) {
      const T* inputs = x + (16 * strip + fragment_row()) * kXPitch + depth + quarter * kChunk;
      const uint4 upper = load_chunk(inputs), lower = load_chunk(inputs + 8 * kXPitch);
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
  // `line` is the scale and the offset.
  static FDVL_DEVICE uint4 expand(uint32_t nibbles, float2 line) {
    const uint32_t bytes[] = {nibbles & 0x0f0f0f0f, nibbles >> 4 & 0x0f0f0f0f};
    const float offset = fmaf(-128, line.x, line.y);
    float weights[kChunk];
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) {
      const float raised = float_of_bytes(bytes[i % 2], 0x43000000, 0x7044 | i / 2 << 8);  // 128 + code
      weights[i] = fmaf(raised, line.x, offset);
    }
    return narrow<T>(weights);
  }

  static FDVL_DEVICE uint4 expand(uint32_t low, uint32_t high, float2 line) {
    float weights[kChunk];
    FDVL_UNROLL for (int i = 0; i < kChunk; ++i) {
      const float code = float_of_bytes(i < 4 ? low : high, 0x4b000000, 0x7440 | i % 4) - 0x1p23f;
      weights[i] = fmaf(code, line.x, line.y);
    }
    return narrow<T>(weights);
  }

  const uint32_t* source_;
  int pitch_, rows_, columns_;  // of the matrix: words in a row, rows to copy, columns from source_ on
  bool aligned_;
  uint32_t scales_[kTiles];  // with their offsets, for 8 bits
};

}  // namespace fdvl::cuda
