// While the emulator is enabled, the binding takes CPU tensors for GPU ones.
#pragma once

#include "device.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor_utils.h"

namespace fdvl {

inline bool on_gpu(const paddle::Tensor&) { return emulator_controls.enabled; }

inline int32_t device_of(const paddle::Tensor& tensor) {
  const int32_t owner = tensor.numel() ? emulator_owner_of(tensor.data()) : -1;
  return owner >= 0 ? owner : emulator_controls.device;
}

// As in Paddle, it is that of the thread's current device, whichever the tensor is on.
inline void* stream_of(const paddle::Tensor&) { return emulator_current_stream(); }

inline paddle::Tensor gpu_empty(const std::vector<int64_t>& shape, paddle::DataType dtype,
                                const paddle::Tensor& near) {
  size_t bytes = phi::SizeOf(dtype);
  for (const int64_t extent : shape) bytes *= extent;
  void* memory = emulator_allocate_on(device_of(near), bytes);
  return paddle::from_blob(memory, shape, dtype, phi::DataLayout::NCHW, near.place(), emulator_release);
}

}  // namespace fdvl
