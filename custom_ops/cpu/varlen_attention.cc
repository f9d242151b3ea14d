// Attention for the towers. Its memory does not grow with the number of patches.
#include "flash.h"
#include "parallel.h"

using namespace fdvl;

size_t fdvl_cpu_varlen_attention_workspace(const FdvlVarlenAttention* args, int32_t threads) {
  return workspace_bytes<Flash>(args->head_dim, args->head_dim) * threads;
}

FdvlStatus fdvl_cpu_varlen_attention(const FdvlVarlenAttention* args, const FdvlContext* context) {
  if (args->dtype != FDVL_FLOAT32) return FDVL_UNSUPPORTED;
  const int dim = args->head_dim, capacity = Flash::capacity(dim, dim);
  const int64_t width = args->heads * dim, stride = 3 * width;
  const size_t share = workspace_bytes<Flash>(dim, dim);
  for (int sequence = 0; sequence < args->sequences; ++sequence) {
    const int start = args->cu_seqlens[sequence], length = args->cu_seqlens[sequence + 1] - start;
    const int groups = divide_up(length, capacity);
    parallel_for(context->threads, args->heads * groups, [&](int task, int thread) {
      const int head = task / groups, first = task % groups * capacity;
      const int queries = std::min(capacity, length - first);
      const float* qkv = static_cast<const float*>(args->qkv) + start * stride + head * dim;
      Workspace workspace(static_cast<char*>(context->workspace) + thread * share);
      Flash flash(workspace, dim, dim);
      flash.begin(queries);
      for (int i = 0; i < queries; ++i) flash.set_query(i, qkv + (first + i) * stride, args->scale, length);
      for (int key = 0; key < length; key += kBlock) {
        const float* keys = qkv + key * stride + width;
        flash.attend(keys, keys + width, stride, std::min(kBlock, length - key), key);
      }
      float* out = static_cast<float*>(args->out) + (start + first) * width + head * dim;
      for (int i = 0; i < queries; ++i) flash.finish(i, out + i * width);
    });
  }
  return FDVL_OK;
}
