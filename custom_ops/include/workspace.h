// Rounds sizes, and divides a caller's workspace into arrays.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define FDVL_ANYWHERE __host__ __device__
#else
#define FDVL_ANYWHERE
#endif

namespace fdvl {

constexpr int kCacheLine = 64;  // bytes

template <class T>
FDVL_ANYWHERE constexpr T divide_up(T value, int by) {
  return (value + by - 1) / by;
}

template <class T>
FDVL_ANYWHERE constexpr T round_up(T value, int to) {
  return divide_up(value, to) * to;
}

// Hands out aligned arrays one after another. Without a base it only counts, so one piece of code
// both sizes a workspace and divides it.
class Workspace {
 public:
  explicit Workspace(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  template <class T>
  T* take(size_t count) {
    T* array = base_ ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += round_up(count * sizeof(T), kCacheLine);
    return array;
  }

  size_t used() const { return used_; }

 private:
  char* base_;
  size_t used_ = 0;
};

// Returns the bytes needed by a `Buffers`, whose constructor takes its arrays from a Workspace.
template <class Buffers, class... Sizes>
size_t workspace_bytes(const Sizes&... sizes) {
  Workspace counter;
  static_cast<void>(Buffers(counter, sizes...));
  return counter.used();
}

}  // namespace fdvl
