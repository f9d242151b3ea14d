// Implements the pool of buffers. Each buffer is a mapping of its own, and is reused only for the same size.
#include "buffers.h"

#include <sys/mman.h>

#include <deque>
#include <mutex>
#include <new>

namespace fdvl {
namespace {

// The pool keeps this many idle bytes, and as many again as are in use. So large images get more while they
// are encoded.
constexpr size_t kIdleBytes = 24 << 20;

struct Buffer {
  void* memory;
  size_t bytes;
};

struct Pool {
  std::mutex mutex;
  std::deque<Buffer> idle;  // oldest first
  size_t idle_bytes = 0;
  size_t used_bytes = 0;

  // Unmaps the oldest idle buffers until no more than `max_idle_bytes` are left.
  void trim(size_t max_idle_bytes) {
    while (idle_bytes > max_idle_bytes) {
      const Buffer oldest = idle.front();
      munmap(oldest.memory, oldest.bytes);
      idle_bytes -= oldest.bytes;
      idle.pop_front();
    }
  }
};

// The pool is never destroyed, since tensors may outlive the library's statics.
Pool& pool = *new Pool;

}  // namespace

void* take_buffer(size_t bytes) {
  const std::lock_guard lock(pool.mutex);
  // The search starts with the latest buffer, which is the likeliest to be in the cache.
  for (size_t i = pool.idle.size(); i-- > 0;) {
    const Buffer candidate = pool.idle[i];
    if (candidate.bytes != bytes) continue;
    pool.idle.erase(pool.idle.begin() + i);
    pool.idle_bytes -= bytes;
    pool.used_bytes += bytes;
    return candidate.memory;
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
  pool.idle.push_back({buffer, bytes});
  pool.idle_bytes += bytes;
  pool.used_bytes -= bytes;
  pool.trim(kIdleBytes + pool.used_bytes);
}

}  // namespace fdvl
