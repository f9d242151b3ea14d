#include "buffers.h"

#include <sys/mman.h>

#include <deque>
#include <mutex>
#include <new>

namespace fdvl {
namespace {

constexpr size_t kIdleBytes = 24 << 20;

struct Pool {
  std::mutex mutex;
  std::deque<std::pair<void*, size_t>> idle;  // oldest first
  size_t idle_bytes = 0, used_bytes = 0;

  void trim(size_t most) {
    for (; idle_bytes > most; idle.pop_front()) {
      munmap(idle.front().first, idle.front().second);
      idle_bytes -= idle.front().second;
    }
  }
};

Pool& pool = *new Pool;  // never destroyed: tensors may outlive the library's statics

}  // namespace

void* take_buffer(size_t bytes) {
  const std::lock_guard lock(pool.mutex);
  for (size_t i = pool.idle.size(); i-- > 0;) {  // the latest is likeliest to be in cache
    if (const auto [buffer, size] = pool.idle[i]; size == bytes) {
      pool.idle.erase(pool.idle.begin() + i);
      pool.idle_bytes -= bytes;
      pool.used_bytes += bytes;
      return buffer;
    }
  }
  void* buffer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (buffer == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(buffer, bytes, MADV_HUGEPAGE);
#endif
  pool.used_bytes += bytes;
  return buffer;
}

void return_buffer(void* buffer, size_t bytes) {
  const std::lock_guard lock(pool.mutex);
  pool.idle.emplace_back(buffer, bytes);
  pool.idle_bytes += bytes;
  pool.used_bytes -= bytes;
  pool.trim(kIdleBytes + pool.used_bytes);  // large images get more while they are encoded
}

}  // namespace fdvl
