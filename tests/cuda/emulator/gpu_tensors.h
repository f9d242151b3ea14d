// While the emulator is enabled, the binding takes CPU tensors for GPU ones.
#pragma once

#include "device.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor_utils.h"

namespace fdvl {

inline bool on_gpu(const paddle::Tensor&) { return emulator_controls.enabled; }
inline int32_t device_of(const paddle::Tensor&) { return emulator_controls.device; }
inline void* stream_of(const paddle::Tensor&) { return &emulator_controls; }

inline paddle::Tensor gpu_empty(const std::vector<int64_t>& shape, paddle::DataType dtype,
                                const paddle::Tensor& near) {
  size_t bytes = phi::SizeOf(dtype);
  for (const int64_t extent : shape) bytes *= extent;
  return paddle::from_blob(emulator_allocate(bytes), shape, dtype, phi::DataLayout::NCHW, near.place(),
                           emulator_release);
}

}  // namespace fdvl
