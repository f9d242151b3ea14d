// Offers devices, CUDA graphs and copies to callers that have no CUDA headers.
#include "common.cuh"

using namespace fdvl::cuda;

namespace {

__global__ void empty_kernel(int) {}

}  // namespace

FdvlStatus fdvl_cuda_use_device(int32_t device) { return use_device(device); }

FdvlStatus fdvl_cuda_check_device(int32_t device) {
  const FdvlStatus status = use_device(device);
  return status == FDVL_OK ? load_kernel(empty_kernel) : status;
}

FdvlStatus fdvl_cuda_capture(FdvlStatus (*calls)(void* stream, void* data), void* data, void** graph) {
  return capture([=](void* stream) { return calls(stream, data); }, graph);
}

FdvlStatus fdvl_cuda_replay(void* graph, void* stream) { return replay(graph, stream); }
void fdvl_cuda_free_graph(void* graph) { free_graph(graph); }

FdvlStatus fdvl_cuda_upload(void* to, const void* from, size_t bytes, void* stream) {
  return copy_memory(to, from, bytes, stream);
}

FdvlStatus fdvl_cuda_download(void* to, const void* from, size_t bytes, void* stream) {
  const FdvlStatus status = copy_memory(to, from, bytes, stream);
  return status == FDVL_OK ? wait_for(stream) : status;
}

const char* fdvl_cuda_last_error(void) { return last_error_text(); }
