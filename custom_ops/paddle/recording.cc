// Keeps each thread's settings and active recording, and replays recordings.
//
// A recording is a list of kernel calls with their arguments. On a GPU it becomes a CUDA graph when it ends.
// A function that returns text returns null on success, and otherwise the cause.
#include "recording.h"

#include <utility>

using fdvl::Recording;

namespace {

int32_t default_threads = 1;
thread_local int32_t own_threads = 0;  // With 0, the thread uses `default_threads`.
thread_local int32_t own_use_int16 = 0;
thread_local Recording* active = nullptr;

// Runs the calls of the Recording at `data` on `stream`, and stops at the first that fails.
FdvlStatus run_calls(void* stream, void* data) {
  const Recording& recording = *static_cast<Recording*>(data);
  FdvlContext context = recording.context;
  context.stream = stream;
  for (const auto& call : recording.calls) {
    const FdvlStatus status = call(&context);
    if (status != FDVL_OK) return status;
  }
  return FDVL_OK;
}

#ifdef FDVL_WITH_CUDA
// Calls body(stream) on the recording's GPU. Returns null on success, and otherwise the cause.
template <class Body>
const char* on_device(const Recording* recording, Body body) {
  if (fdvl_cuda_use_device(recording->device) != FDVL_OK) return fdvl_cuda_last_error();
  if (body(recording->context.stream) != FDVL_OK) return fdvl_cuda_last_error();
  return nullptr;
}
#endif

}  // namespace

Recording* fdvl::active_recording() { return active; }
int32_t fdvl::thread_count() { return own_threads > 0 ? own_threads : default_threads; }
bool fdvl::uses_int16() { return own_use_int16; }

int32_t fdvl_set_use_int16(int32_t use_int16) { return std::exchange(own_use_int16, use_int16); }
void fdvl_set_default_threads(int32_t threads) { default_threads = threads; }
void fdvl_set_threads(int32_t threads) { own_threads = threads; }

Recording* fdvl_begin_recording() {
  active = new Recording;
  return active;
}

void fdvl_free_recording(Recording* recording) { delete recording; }

const char* fdvl_end_recording() {
  [[maybe_unused]] Recording* recording = std::exchange(active, nullptr);
#ifdef FDVL_WITH_CUDA
  if (recording->device >= 0) {
    void* graph = nullptr;
    const char* error =
        on_device(recording, [&](void*) { return fdvl_cuda_capture(run_calls, recording, &graph); });
    if (!error) recording->graph.reset(graph, fdvl_cuda_free_graph);
    return error;
  }
#endif
  return nullptr;
}

const char* fdvl_replay(Recording* recording) {
#ifdef FDVL_WITH_CUDA
  if (void* graph = recording->graph.get()) {
    return on_device(recording, [&](void* stream) { return fdvl_cuda_replay(graph, stream); });
  }
#endif
  return run_calls(nullptr, recording) == FDVL_OK ? nullptr : "a kernel refused its call";
}

#ifdef FDVL_WITH_CUDA
const char* fdvl_upload(const Recording* recording, void* to, const void* from, size_t bytes) {
  return on_device(recording, [&](void* stream) { return fdvl_cuda_upload(to, from, bytes, stream); });
}

const char* fdvl_download(const Recording* recording, void* to, const void* from, size_t bytes) {
  return on_device(recording, [&](void* stream) { return fdvl_cuda_download(to, from, bytes, stream); });
}
#endif
