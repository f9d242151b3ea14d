// Attention for the towers.
#include "flash.cuh"

namespace fdvl::cuda {
namespace {

template <class T>
struct ImageWork {
  const T* qkv;  // this head's, at the sequence's first token
  T* result;     // this head's, at the tile's first token
  int first_row, rows, length, dim, value_dim, width, stride;
  int prefix;  // every token sees so many; without a mask, it is the length

  FDVL_DEVICE const T* query(int r) const { return qkv + int64_t{first_row + r} * stride; }
  FDVL_DEVICE Rows<T> keys(int first) const { return {qkv + int64_t{first} * stride + width, stride}; }
  FDVL_DEVICE Rows<T> values(int first) const { return {keys(first).first + width, stride}; }
  FDVL_DEVICE T* out(int r) const { return result + r * width; }
  FDVL_DEVICE int horizon(int r) const { return min(length, max(prefix, first_row + r + 1)); }
};

// Grid: tiles, heads.
template <class T, int Dim>
__global__ void __launch_bounds__(kFlashThreads) attend(FdvlVarlenAttention args) {
  const Tiling tiling{args.cu_seqlens, 1, kFlashRows};
  const int tile = static_cast<int>(blockIdx.x), sequence = tiling.sequence_of(tile, args.sequences);
  const int64_t start = args.cu_seqlens[sequence];
  const int length = args.cu_seqlens[sequence + 1] - args.cu_seqlens[sequence];
  const int first_row = (tile - tiling.first_tile(sequence)) * kFlashRows;
  if (first_row >= length) return;
  const int width = args.heads * args.head_dim, column = static_cast<int>(blockIdx.y) * args.head_dim;
  const ImageWork<T> work{static_cast<const T*>(args.qkv) + start * 3 * width + column,
                          static_cast<T*>(args.out) + (start + first_row) * width + column,
                          first_row,
                          min(kFlashRows, length - first_row),
                          length,
                          args.head_dim,
                          args.head_dim,
                          width,
                          3 * width,
                          args.prefix > 0 ? args.prefix : length};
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
