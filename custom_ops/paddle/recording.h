// Records the kernel calls that a thread makes, to replay them in one call, as a CUDA graph does.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace fdvl {

// Each call owns the tensors that it reads and writes.
using Recording = std::vector<std::function<void()>>;

Recording* active_recording();  // the calling thread's, or null
int32_t thread_count();         // for the calling thread's kernels

}  // namespace fdvl

// Called through ctypes.
extern "C" {
void fdvl_set_default_threads(int32_t threads);
void fdvl_set_threads(int32_t threads);
fdvl::Recording* fdvl_begin_recording();
void fdvl_end_recording();
void fdvl_replay(const fdvl::Recording* recording);
void fdvl_free_recording(fdvl::Recording* recording);
}
