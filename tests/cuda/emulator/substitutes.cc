// Lets a test put another build of a kernel behind the binding, by way of the linker's --wrap.
#include "fdvl_ops.h"

#define SUBSTITUTABLE(name, Args)                                                            \
  decltype(fdvl_cuda_##name) __real_fdvl_cuda_##name, *substitute_##name;                    \
  FdvlStatus __wrap_fdvl_cuda_##name(const Args* args, const FdvlContext* context) {         \
    return (substitute_##name ? substitute_##name : __real_fdvl_cuda_##name)(args, context); \
  }

extern "C" {
SUBSTITUTABLE(embed, FdvlEmbed)
SUBSTITUTABLE(linear, FdvlLinear)
SUBSTITUTABLE(mla_attention, FdvlMlaAttention)
SUBSTITUTABLE(sample, FdvlSample)
SUBSTITUTABLE(shared_key_attention, FdvlSharedKeyAttention)
SUBSTITUTABLE(norm, FdvlNorm)
SUBSTITUTABLE(varlen_attention, FdvlVarlenAttention)
}
