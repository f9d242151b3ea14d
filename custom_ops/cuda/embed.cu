// Looks up embeddings: out = table[ids].
//
// Method: Each thread copies one chunk of a row. The bits are not converted, so one kernel serves both types.
// Shapes: ids [rows], table [vocabulary, width], out [rows, width].
// Layout: The grid is (rows, pieces of kThreads chunks). A block has kThreads threads and no shared memory.
#include "common.cuh"

namespace fdvl::cuda {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) embed(FdvlEmbed args) {
  const int column = (static_cast<int>(blockIdx.y) * kThreads + thread_index()) * kChunk;
  if (column >= args.width) return;
  const uint16_t* row = static_cast<const uint16_t*>(args.table) + int64_t{args.ids[blockIdx.x]} * args.width;
  uint16_t* out = static_cast<uint16_t*>(args.out) + int64_t{blockIdx.x} * args.width;
  store_chunk(out + column, load_chunk(row + column));
}

}  // namespace
}  // namespace fdvl::cuda

using namespace fdvl::cuda;

size_t fdvl_cuda_embed_workspace(const FdvlEmbed*, int32_t) { return 0; }

FdvlStatus fdvl_cuda_embed(const FdvlEmbed* args, const FdvlContext* context) {
  if (args->dtype != args->table_dtype || args->width % kChunk || !aligned(args->table, args->out)) {
    return FDVL_UNSUPPORTED;
  }
  const dim3 grid(args->rows, fdvl::divide_up(args->width, kThreads * kChunk));
  return with_type(args->dtype,
                   [&](auto) { return launch(embed, grid, kThreads, 0, context->stream, *args); });
}
