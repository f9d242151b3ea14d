// Turns Paddle tensors into a kernel call. It checks them, allocates the outputs and the workspace, launches
// the kernel, and adds the call to the thread's recording.
//
// A recording (recording.h) is a list of kernel calls that can be replayed without Python.
#pragma once

#include <memory>
#include <new>

#include "buffers.h"
#include "fdvl_ops.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/ext/tensor_compat.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/api/include/tensor_utils.h"
#include "recording.h"
#include "workspace.h"

#ifdef FDVL_WITH_CUDA
#include "gpu_tensors.h"
#endif

namespace fdvl {

using paddle::DataType;
using paddle::Tensor;
using OptionalTensor = paddle::optional<Tensor>;
using Shape = std::vector<int64_t>;

inline FdvlDType float_type(const Tensor& tensor) {
  if (tensor.dtype() == DataType::BFLOAT16) return FDVL_BFLOAT16;
  if (tensor.dtype() == DataType::FLOAT16) return FDVL_FLOAT16;
  PD_CHECK(tensor.dtype() == DataType::FLOAT32, "expected float32, bfloat16 or float16");
  return FDVL_FLOAT32;
}

inline FdvlDType matrix_type(const Tensor& tensor, int bits) {
  if (bits == 0) return float_type(tensor);
  return bits == 4 ? FDVL_UINT4 : FDVL_UINT8;
}

// Returns the rows in which a matrix with `in` inputs is stored. FdvlDType describes the quantized ones.
inline int64_t stored_rows(FdvlDType dtype, int32_t in) {
  const int32_t input_groups = divide_up(in, FDVL_GROUP_SIZE);
  // A group takes 4 or 8 rows of codes. Scales take a row for each group at 4 bits, and one in all at 8.
  if (dtype == FDVL_UINT4) return 5 * input_groups;
  if (dtype == FDVL_UINT8) return 8 * input_groups + 1;
  return in;
}

// Returns the length of an axis of a tensor that must have `rank` axes.
inline int32_t extent(const Tensor& tensor, int rank, int axis, const char* name) {
  PD_CHECK(tensor.dims().size() == rank, name, " must have ", rank, " axes");
  return static_cast<int32_t>(tensor.dims()[axis]);
}

template <class Args>
struct Kernel {
  FdvlStatus (*run)(const Args*, const FdvlContext*);
  size_t (*workspace)(const Args*, int32_t);
};

// A device that lacks the kernel has null pointers.
template <class Args>
struct Kernels {
  Kernel<Args> cpu;
  Kernel<Args> gpu;
};

#define FDVL_KERNEL_ON(device, name) {fdvl_##device##_##name, fdvl_##device##_##name##_workspace}
#ifdef FDVL_WITH_CUDA
#define FDVL_GPU_KERNEL(name) FDVL_KERNEL_ON(cuda, name)
#else
#define FDVL_GPU_KERNEL(name) \
  {                           \
  }
#endif
#define FDVL_KERNEL(name) {FDVL_KERNEL_ON(cpu, name), FDVL_GPU_KERNEL(name)}

// The Python side looks for these words in an error, and then runs the op's reference implementation.
constexpr const char* kUnsupported = "the kernel does not take these types or shapes";

// Returns a workspace of at least `bytes`. One buffer serves all of a thread's kernels, and a recording keeps
// an outgrown one alive.
inline std::shared_ptr<void> cpu_workspace(size_t bytes) {
  constexpr std::align_val_t kAlignment{kCacheLine};
  thread_local std::shared_ptr<void> buffer;
  thread_local size_t size = 0;
  if (bytes > size) {
    buffer.reset(::operator new(bytes, kAlignment),
                 [=](void* memory) { ::operator delete(memory, kAlignment); });
    size = bytes;
  }
  return buffer;
}

// Prepares and launches one call. Every pointer that a kernel gets comes from here, so that each is checked
// and can be kept alive.
class Call {
 public:
  // `first` sets the device and the type of the activations.
  explicit Call(const Tensor& first) : first_(first) {
#ifdef FDVL_WITH_CUDA
    PD_CHECK(!on_gpu(first) || fdvl_cuda_use_device(device_of(first)) == FDVL_OK, fdvl_cuda_last_error());
#endif
  }

  bool on_cpu() const {
#ifdef FDVL_WITH_CUDA
    if (on_gpu(first_)) return false;
#endif
    return first_.is_cpu();
  }

  // Checks a tensor's device, type and shape, and returns its data, or null if it is empty.
  void* pointer(const Tensor& tensor, DataType dtype, const Shape& shape, const char* name) {
    PD_CHECK(tensor.place() == first_.place(), name, " is on another device");
    PD_CHECK(tensor.dtype() == dtype, name, " has type ", tensor.dtype(), ", not ", dtype);
    PD_CHECK(tensor.shape() == shape, name, " has shape [", tensor.dims(), "], not [",
             common::make_ddim(shape), "]");
    tensors_.push_back(tensor);
    return tensor.numel() ? const_cast<void*>(tensor.data()) : nullptr;
  }

  // Works like `pointer` for a tensor of the first one's type. A missing tensor gives null.
  const void* activations(const OptionalTensor& tensor, const Shape& shape, const char* name) {
    return tensor ? pointer(*tensor, first_.dtype(), shape, name) : nullptr;
  }

  const float* floats(const OptionalTensor& tensor, const Shape& shape, const char* name) {
    return tensor ? static_cast<const float*>(pointer(*tensor, DataType::FLOAT32, shape, name)) : nullptr;
  }

  const int32_t* ints(const Tensor& tensor, const Shape& shape, const char* name) {
    return static_cast<const int32_t*>(pointer(tensor, DataType::INT32, shape, name));
  }

  // Describes a matrix, whose tensor must have the shape that the other arguments imply. `bits` is 0 unless
  // the matrix is quantized.
  FdvlMatrix matrix(const Tensor& tensor, int32_t in, int32_t out, bool gated, int layout, int bits,
                    const char* name) {
    PD_CHECK(in > 0 && out > 0 && tensor.dims().size() > 0, name, " is empty");
    const FdvlDType dtype = matrix_type(tensor, bits);
    const int32_t groups = static_cast<int32_t>(tensor.dims()[0]);
    const int64_t rows = stored_rows(dtype, in);
    const int32_t halves = gated ? 2 : 1;
    const int32_t width = fdvl_cpu_panel_width();
    const int32_t run = dtype == FDVL_BFLOAT16 ? 2 : 1;
    const int64_t panels = divide_up(out, width) * halves;
    Shape shape = {groups, rows, out * halves};
    if (layout == FDVL_PANELS) shape = {groups, panels, divide_up(rows, run), width, run};
    if (layout == FDVL_COMPACT_PANELS) {
      PD_CHECK(dtype == FDVL_BFLOAT16 && in % FDVL_STEP_DEPTH == 0, name, " cannot be compact");
      // The tensor has room for the directory and the plain panels.
      const int64_t directory = int64_t(fdvl_cpu_directory_bytes(panels, in) / sizeof(uint16_t));
      shape = {groups, directory + panels * in * width};
    }
    const void* data = pointer(tensor, bits ? DataType::INT32 : tensor.dtype(), shape, name);
    return {data, dtype, static_cast<FdvlLayout>(layout), groups, in, out, gated};
  }

  void* output(const Shape& shape) { return output(shape, first_.dtype()); }

  void* output(const Shape& shape, DataType dtype) {
    outputs_.push_back(allocate(shape, dtype));
    return pointer(outputs_.back(), dtype, shape, "an output");
  }

  // Runs the kernel, and returns the outputs in the order in which they were made.
  template <class Args>
  std::vector<Tensor> launch(const Args& args, Kernels<Args> kernels) {
#ifdef FDVL_WITH_CUDA
    if (on_gpu(first_)) return launch_on_gpu(args, kernels.gpu);
#endif
    const Kernel<Args> kernel = kernels.cpu;
    PD_CHECK(first_.is_cpu() && kernel.run, kUnsupported);
    const int32_t threads = thread_count();
    const size_t bytes = kernel.workspace(&args, threads);
    const std::shared_ptr<void> workspace = cpu_workspace(bytes);
    const FdvlContext context{nullptr, workspace.get(), threads, uses_int16()};
    PD_CHECK(kernel.run(&args, &context) == FDVL_OK, kUnsupported);
    record(args, kernel, context, workspace, bytes);
    return outputs_;
  }

 private:
  // Adds the call to the thread's recording, if there is one. The recording keeps the largest workspace.
  template <class Args>
  void record(const Args& args, Kernel<Args> kernel, const FdvlContext& context,
              std::shared_ptr<void> workspace, size_t bytes) const {
    Recording* recording = active_recording();
    if (!recording) return;
    recording->calls.push_back(
        [args, kernel, tensors = tensors_](const FdvlContext* given) { return kernel.run(&args, given); });
    if (bytes < recording->workspace_bytes) return;
    recording->context = context;
    recording->workspace_bytes = bytes;
    recording->workspace_owner = workspace;
  }

  Tensor allocate(const Shape& shape, DataType dtype) const {
#ifdef FDVL_WITH_CUDA
    if (on_gpu(first_)) return gpu_empty(shape, dtype, first_);
#endif
    size_t bytes = phi::SizeOf(dtype);
    for (const int64_t length : shape) bytes *= length;
    if (bytes < kMinPooledBytes || !first_.is_cpu()) return paddle::empty(shape, dtype, first_.place());
    return paddle::from_blob(take_buffer(bytes), shape, dtype, phi::DataLayout::NCHW, first_.place(),
                             [bytes](void* buffer) { return_buffer(buffer, bytes); });
  }

#ifdef FDVL_WITH_CUDA
  template <class Args>
  std::vector<Tensor> launch_on_gpu(const Args& args, Kernel<Args> kernel) {
    PD_CHECK(kernel.run, kUnsupported);
    const int64_t bytes = static_cast<int64_t>(kernel.workspace(&args, 0));
    Tensor workspace = bytes ? allocate({bytes}, DataType::UINT8) : Tensor();
    const FdvlContext context{stream_of(first_), bytes ? workspace.data() : nullptr, 0, 0};
    const FdvlStatus status = kernel.run(&args, &context);
    PD_CHECK(status != FDVL_UNSUPPORTED, kUnsupported);
    PD_CHECK(status == FDVL_OK, "a CUDA launch failed: ", fdvl_cuda_last_error());
    if (Recording* recording = active_recording()) {
      recording->device = device_of(first_);
      record(args, kernel, context, std::make_shared<Tensor>(workspace), bytes);
    }
    return outputs_;
  }
#endif

  const Tensor& first_;
  std::vector<Tensor> tensors_;
  std::vector<Tensor> outputs_;
};

}  // namespace fdvl
