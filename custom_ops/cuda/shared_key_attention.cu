// Implements attention whose keys end in a part that all heads share: MLA with expanded keys, and SAM.
//
// Method: Each block runs flash.cuh on one tile of one head's queries. A key's two parts are joined as they
//         are copied to shared memory. If causal, late tiles see the most keys, so they go first.
// Shapes: query [tokens, heads, own_dim + shared_dim], keys_values [keys, heads, own_dim + value_dim],
//         shared_keys [keys, shared_width] (the last shared_dim count), out [tokens, heads, value_dim].
// Layout: The grid is (tiles of queries, heads). The blocks and their shared memory are those of flash.cuh.
#include <initializer_list>

#include "flash.cuh"

namespace fdvl::cuda {
namespace {

constexpr int kSamWindowKeyDim = 96;

// Presents a head's own keys and the shared keys as one source for `SharedTile::fill`.
template <class T>
struct JoinedRows {
  Rows<T> own;
  Rows<T> shared;
  int own_dim;

  FDVL_DEVICE const T* operator()(int row, int column) const {
    return column < own_dim ? own(row, column) : shared(row, column - own_dim);
  }
};

// Describes a block's tile, as a `Work` of `flash_attention`.
template <class T>
struct HeadWork {
  const FdvlSharedKeyAttention& args;
  int first_token;  // The tile starts here, among all tokens.
  int first_key;    // Its sequence starts here, among all keys.
  int rows;
  int first_visible;  // The first row sees this many keys.
  int dim;
  int value_dim;

  // Returns the index of the block's head in [tokens, heads].
  FDVL_DEVICE int64_t of_head(int token) const { return int64_t{token} * args.heads + blockIdx.y; }
  FDVL_DEVICE int visible_keys(int r) const { return first_visible + (args.causal ? r : 0); }

  FDVL_DEVICE const T* query(int r) const {
    return static_cast<const T*>(args.query) + of_head(first_token + r) * dim;
  }

  FDVL_DEVICE T* out(int r) const { return static_cast<T*>(args.out) + of_head(first_token + r) * value_dim; }

  // Returns the head's rows of `keys_values` from a key on, starting at a column.
  FDVL_DEVICE Rows<T> own(int first, int column) const {
    const int width = args.own_dim + value_dim;
    return {static_cast<const T*>(args.keys_values) + of_head(first_key + first) * width + column,
            args.heads * width};
  }

  FDVL_DEVICE JoinedRows<T> keys(int first) const {
    const T* row_end =
        static_cast<const T*>(args.shared_keys) + int64_t{first_key + first + 1} * args.shared_width;
    const Rows<T> shared{row_end - args.shared_dim, args.shared_width};
    return {own(first, 0), shared, args.own_dim};
  }

  FDVL_DEVICE Rows<T> values(int first) const { return own(first, args.own_dim); }
};

template <class T, int Dim, int ValueDim>
__global__ void __launch_bounds__(kFlashThreads) attend(FdvlSharedKeyAttention args) {
  const Tiling tiling{args.cu_seqlens_q, 1, kFlashRows};
  const int tile = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int sequence = tiling.sequence_of(tile, args.sequences);
  const int start = args.cu_seqlens_q[sequence];
  const int tokens = args.cu_seqlens_q[sequence + 1] - start;
  const int first_key = args.cu_seqlens_k[sequence];
  const int keys = args.cu_seqlens_k[sequence + 1] - first_key;
  const int first_row = (tile - tiling.first_tile(sequence)) * kFlashRows;
  if (first_row >= tokens) return;

  const int first_token = start + first_row;
  const int rows = min(kFlashRows, tokens - first_row);
  // Causal queries are the sequence's last tokens.
  const int first_visible = args.causal ? keys - tokens + first_row + 1 : keys;
  const int dim = args.own_dim + args.shared_dim;
  const HeadWork<T> work{args, first_token, first_key, rows, first_visible, dim, args.value_dim};
  flash_attention<T, Dim, ValueDim>(work, args.scale * kLog2E);
}

template <class T, int Dim, int ValueDim>
FdvlStatus launch_attend(const FdvlSharedKeyAttention& args, void* stream) {
  const dim3 grid(Tiling{nullptr, 1, kFlashRows}.tiles(args.tokens, args.sequences), args.heads);
  return launch(attend<T, Dim, ValueDim>, grid, kFlashThreads, kFlashBytes<T, Dim, ValueDim>, stream, args);
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_shared_key_attention_workspace(const FdvlSharedKeyAttention*, int32_t) { return 0; }

FdvlStatus fdvl_cuda_shared_key_attention(const FdvlSharedKeyAttention* args, const FdvlContext* context) {
  const int dim = args->own_dim + args->shared_dim;
  const bool short_values = args->value_dim <= FDVL_CUDA_SHORT_VALUE_DIM;
  const int max_dim = short_values ? FDVL_CUDA_MAX_LONG_KEY_DIM : FDVL_CUDA_MAX_KEY_DIM;
  for (const int width : {args->own_dim, args->shared_dim, args->shared_width, args->value_dim}) {
    if (width % kChunk) return FDVL_UNSUPPORTED;
  }
  if (dim > max_dim || args->value_dim > FDVL_CUDA_MAX_HEAD_DIM || !(args->scale > 0))
    return FDVL_UNSUPPORTED;
  if (!aligned(args->query, args->keys_values, args->shared_keys, args->out)) return FDVL_UNSUPPORTED;
  return with_type(args->dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kShort = FDVL_CUDA_SHORT_VALUE_DIM;
    void* const stream = context->stream;
    // These are the sizes of MLA, of SAM's windows, and of its global blocks up to 1,024 and 1,280 pixels.
    if (!short_values) return launch_attend<T, FDVL_CUDA_MAX_KEY_DIM, FDVL_CUDA_MAX_HEAD_DIM>(*args, stream);
    if (dim <= kSamWindowKeyDim) return launch_attend<T, kSamWindowKeyDim, kShort>(*args, stream);
    if (dim <= FDVL_CUDA_MAX_KEY_DIM) return launch_attend<T, FDVL_CUDA_MAX_KEY_DIM, kShort>(*args, stream);
    return launch_attend<T, FDVL_CUDA_MAX_LONG_KEY_DIM, kShort>(*args, stream);
  });
}
