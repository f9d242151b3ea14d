#include "recording.h"

namespace {

int32_t default_threads = 1;
thread_local int32_t own_threads = 0;
thread_local fdvl::Recording* active = nullptr;

}  // namespace

fdvl::Recording* fdvl::active_recording() { return active; }
int32_t fdvl::thread_count() { return own_threads > 0 ? own_threads : default_threads; }

void fdvl_set_default_threads(int32_t threads) { default_threads = threads; }
void fdvl_set_threads(int32_t threads) { own_threads = threads; }
fdvl::Recording* fdvl_begin_recording() { return active = new fdvl::Recording; }
void fdvl_end_recording() { active = nullptr; }
void fdvl_free_recording(fdvl::Recording* recording) { delete recording; }

void fdvl_replay(const fdvl::Recording* recording) {
  for (const auto& call : *recording) call();
}
