// Attention for the towers. Its memory does not grow with the number of patches.
#include "narrow_flash.h"
#include "parallel.h"

using namespace fdvl;

namespace {

// Queries in a task: many amortise copying the keys, but they and their outputs must stay in the L2 cache.
int capacity(int head_dim) { return round_up(std::clamp(65536 / head_dim, 1, 1024), kPanel); }

size_t thread_bytes(int head_dim) { return flash_bytes(head_dim, head_dim, capacity(head_dim)); }

// Of the queries [first, first + count) and one head, in a sequence of `length` rows.
template <class AnyFlash>
void attend(const FdvlVarlenAttention& args, AnyFlash flash, const float* qkv, int length, int first,
            int count, float* out) {
  const int dim = args.head_dim;
  const int64_t width = args.heads * dim, stride = 3 * width;
  flash.begin(count);
  for (int i = 0; i < count; ++i) {
    prefetch_row(qkv + (first + i + 4) * stride, dim);
    flash.set_query(i, qkv + (first + i) * stride, args.scale, length);
  }
  for (int key = 0; key < length; key += kBlock) {
    const float* keys = qkv + key * stride + width;
    const Upcoming next{keys + kBlock * stride, stride, width, dim, std::min(kBlock, length - key - kBlock)};
    flash.attend(keys, keys + width, stride, std::min(kBlock, length - key), key, next);
  }
  for (int i = 0; i < count; ++i) {
    prefetch_row(out + (first + i + 4) * width, dim);
    flash.finish(i, out + (first + i) * width);
  }
}

}  // namespace

size_t fdvl_cpu_varlen_attention_workspace(const FdvlVarlenAttention* args, int32_t threads) {
  return thread_bytes(args->head_dim) * threads;
}

FdvlStatus fdvl_cpu_varlen_attention(const FdvlVarlenAttention* args, const FdvlContext* context) {
  if (args->dtype != FDVL_FLOAT32) return FDVL_UNSUPPORTED;
  const int dim = args->head_dim;
  const int64_t width = args->heads * dim;
  for (int sequence = 0; sequence < args->sequences; ++sequence) {
    const int start = args->cu_seqlens[sequence], length = args->cu_seqlens[sequence + 1] - start;
    if (length == 0) continue;
    const int least =
        std::max(divide_up(length, capacity(dim)), divide_up(8 * context->threads, args->heads));
    const int size = round_up(divide_up(length, least), kPanel), groups = divide_up(length, size);
    parallel_for(context->threads, args->heads * groups, [&](int task, int thread) {
      const int head = task / groups, first = task % groups * size;
      Workspace workspace(static_cast<char*>(context->workspace) + thread * thread_bytes(dim));
      const auto run = [&](auto flash) {
        attend(*args, flash, static_cast<const float*>(args->qkv) + start * 3 * width + head * dim, length,
               first, std::min(size, length - first),
               static_cast<float*>(args->out) + start * width + head * dim);
      };
      context->narrow ? run(NarrowFlash(workspace, dim, dim, capacity(dim)))
                      : run(Flash(workspace, dim, dim, capacity(dim)));
    });
  }
  return FDVL_OK;
}
