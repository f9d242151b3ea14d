// Guarded buffers, for global and shared memory alike.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <new>

#include "device.h"

namespace {

constexpr size_t kFence = 1 << 20;  // inaccessible bytes on either side

struct Pages {
  char *begin, *used_end, *end;
  int32_t device;
};

std::mutex mutex;
auto& buffers = *new std::map<char*, Pages>;  // tensors may outlive static objects

bool poisoned(const char* begin, const char* end) {
  return std::all_of(begin, end, [](unsigned char byte) { return byte == emulator::kPoison; });
}

}  // namespace

void* emulator_allocate_on(int32_t device, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE), padded = (bytes + 15) / 16 * 16;
  const size_t size = (padded + page - 1) / page * page;
  void* mapping = mmap(nullptr, size + 2 * kFence, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  char* begin = static_cast<char*>(mapping) + kFence;
  if (mprotect(begin, size, PROT_READ | PROT_WRITE)) throw std::bad_alloc();
  std::memset(begin, emulator::kPoison, size);
  char* buffer = begin + size - padded;
  const std::lock_guard lock(mutex);
  buffers[buffer] = {begin, buffer + bytes, begin + size, device};
  return buffer;
}

void* emulator_allocate(size_t bytes) { return emulator_allocate_on(0, bytes); }

int32_t emulator_owner_of(const void* address) {
  char* byte = static_cast<char*>(const_cast<void*>(address));
  const std::lock_guard lock(mutex);
  const auto following = buffers.upper_bound(byte);
  if (following == buffers.begin()) return -1;
  const Pages& pages = std::prev(following)->second;
  return byte < pages.used_end ? pages.device : -1;
}

void emulator_release(void* buffer) {
  const std::lock_guard lock(mutex);
  const Pages pages = buffers.extract(static_cast<char*>(buffer)).mapped();
  munmap(pages.begin - kFence, pages.end - pages.begin + 2 * kFence);
}

// Also mends them, so that one fault fails one launch.
bool emulator::guard_zones_intact() {
  const std::lock_guard lock(mutex);
  bool intact = true;
  for (const auto& [buffer, pages] : buffers) {
    if (poisoned(pages.begin, buffer) && poisoned(pages.used_end, pages.end)) continue;
    intact = false;
    std::memset(pages.begin, kPoison, buffer - pages.begin);
    std::memset(pages.used_end, kPoison, pages.end - pages.used_end);
  }
  return intact;
}
