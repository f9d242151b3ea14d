// Pools the memory of large CPU outputs.
//
// A model asks for the same few sizes layer after layer. Taken from the heap, they would fragment it to
// several times their total. Taken from the system, each would fault its pages in anew.
#pragma once

#include <cstddef>

namespace fdvl {

// Smaller outputs come from Paddle's own allocator.
constexpr size_t kMinPooledBytes = 128 << 10;

// Both may be called from any thread. `take_buffer` throws std::bad_alloc.
void* take_buffer(size_t bytes);
void return_buffer(void* buffer, size_t bytes);

}  // namespace fdvl
