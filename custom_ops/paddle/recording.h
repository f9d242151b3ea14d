// Records the kernel calls that a thread makes, to replay them in one call: as a CUDA graph on a GPU.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "fdvl_ops.h"

namespace fdvl {

struct Recording {
  // Each call owns the tensors that it reads and writes.
  std::vector<std::function<FdvlStatus(const FdvlContext*)>> calls;
  FdvlContext context = {};  // with the largest of the calls' workspaces, which serves them all
  size_t workspace_bytes = 0;
  std::shared_ptr<void> workspace_owner;
  int32_t device = -1;  // the GPU, if any
  std::shared_ptr<void> graph;
};

// These return the calling thread's settings.
Recording* active_recording();  // null unless it is recording
int32_t thread_count();
bool uses_int16();

}  // namespace fdvl

// Python calls these through ctypes. Those that return text return null on success, and otherwise the cause.
extern "C" {
void fdvl_set_default_threads(int32_t threads);
void fdvl_set_threads(int32_t threads);
int32_t fdvl_set_use_int16(int32_t use_int16);  // Returns the earlier setting.
fdvl::Recording* fdvl_begin_recording();
const char* fdvl_end_recording();
const char* fdvl_replay(fdvl::Recording* recording);  // Does not wait for a GPU.
void fdvl_free_recording(fdvl::Recording* recording);
// These copy between the host and a recording's GPU, in the order of its replays.
const char* fdvl_upload(const fdvl::Recording* recording, void* to, const void* from, size_t bytes);
const char* fdvl_download(const fdvl::Recording* recording, void* to, const void* from, size_t bytes);
}
