// Gives the binding what it needs of Paddle's GPU tensors.
#pragma once

#include "paddle/phi/api/include/api.h"

namespace fdvl {

inline bool on_gpu(const paddle::Tensor& tensor) { return tensor.is_gpu(); }
inline int32_t device_of(const paddle::Tensor& tensor) { return tensor.place().GetDeviceId(); }

// Returns the stream of the thread's current device, whichever the tensor is on.
inline void* stream_of(const paddle::Tensor& tensor) { return tensor.stream(); }

// Returns an uninitialised tensor on the GPU that holds `near`.
// Paddle's allocator follows stream order, so a workspace may be dropped right after its launch.
inline paddle::Tensor gpu_empty(const std::vector<int64_t>& shape, paddle::DataType dtype,
                                const paddle::Tensor& near) {
  return paddle::empty(shape, dtype, near.place());
}

}  // namespace fdvl
