// Implements attention within packed sequences of varying lengths, for the vision towers.
//
// Method: Each block runs flash.cuh on one tile of one head's queries, straight from the fused qkv.
//         With a prefix, a token sees the prefix, itself and earlier tokens. Otherwise it sees its sequence.
// Shapes: qkv [tokens, 3, heads, head_dim], cu_seqlens [sequences + 1], out [tokens, heads, head_dim].
// Layout: The grid is (tiles of queries, heads). The blocks and their shared memory are those of flash.cuh.
#include "flash.cuh"

namespace fdvl::cuda {
namespace {

// Describes a block's tile, as a `Work` of `flash_attention`.
template <class T>
struct ImageWork {
  const T* qkv;  // This points at the head's query in the sequence's first token.
  T* result;     // This points at the head's output in the tile's first token.
  int first_row;
  int rows;
  int length;  // The sequence has this many tokens.
  int dim;
  int value_dim;
  int width;   // heads * head_dim
  int stride;  // A token has this many values in qkv.
  int prefix;  // Every token sees this many keys. Without a mask, this is the length.

  FDVL_DEVICE const T* query(int r) const { return qkv + int64_t{first_row + r} * stride; }
  FDVL_DEVICE Rows<T> keys(int first) const { return {qkv + int64_t{first} * stride + width, stride}; }
  FDVL_DEVICE Rows<T> values(int first) const { return {keys(first).first + width, stride}; }
  FDVL_DEVICE T* out(int r) const { return result + r * width; }
  FDVL_DEVICE int visible_keys(int r) const { return min(length, max(prefix, first_row + r + 1)); }
};

template <class T, int Dim>
__global__ void __launch_bounds__(kFlashThreads) attend(FdvlVarlenAttention args) {
  const Tiling tiling{args.cu_seqlens, 1, kFlashRows};
  const int tile = static_cast<int>(blockIdx.x);
  const int sequence = tiling.sequence_of(tile, args.sequences);
  const int64_t start = args.cu_seqlens[sequence];
  const int length = args.cu_seqlens[sequence + 1] - args.cu_seqlens[sequence];
  const int first_row = (tile - tiling.first_tile(sequence)) * kFlashRows;
  if (first_row >= length) return;

  const int width = args.heads * args.head_dim;
  const int column = static_cast<int>(blockIdx.y) * args.head_dim;
  ImageWork<T> work;
  work.qkv = static_cast<const T*>(args.qkv) + start * 3 * width + column;
  work.result = static_cast<T*>(args.out) + (start + first_row) * width + column;
  work.first_row = first_row;
  work.rows = min(kFlashRows, length - first_row);
  work.length = length;
  work.dim = args.head_dim;
  work.value_dim = args.head_dim;
  work.width = width;
  work.stride = 3 * width;
  work.prefix = args.prefix > 0 ? args.prefix : length;
  flash_attention<T, Dim>(work, args.scale * kLog2E);
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_varlen_attention_workspace(const FdvlVarlenAttention*, int32_t) { return 0; }

FdvlStatus fdvl_cuda_varlen_attention(const FdvlVarlenAttention* args, const FdvlContext* context) {
  if (!aligned(args->qkv, args->out) || !(args->scale > 0) || args->window) return FDVL_UNSUPPORTED;
  const dim3 grid(Tiling{nullptr, 1, kFlashRows}.tiles(args->tokens, args->sequences), args->heads);
  return with_type(args->dtype, [&](auto type) {
    return with_head_size(args->head_dim, [&](auto size) {
      using T = decltype(type);
      constexpr int kDim = decltype(size)::value;
      return launch(attend<T, kDim>, grid, kFlashThreads, kFlashBytes<T, kDim>, context->stream, *args);
    });
  });
}
