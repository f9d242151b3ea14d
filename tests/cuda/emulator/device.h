// Two GPUs made of fibers. One launch runs at a time, block after block, on the caller's thread.
//
// Each has one stream and its own memory. As in CUDA without peer access, neither can use the other's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

// `Controls` of emulation.py.
struct EmulatorControls {
  int64_t enabled;     // the binding takes CPU tensors for GPU ones
  int64_t descending;  // the order of blocks, warps and lanes
  int64_t launches;
  int64_t refused_launch;    // fails when `launches` reaches it
  int64_t device;            // where the binding takes tensors to be that Paddle has allocated
  int64_t replays;           // of graphs
  int64_t widest;            // the most blocks of one launch that have copied into shared memory
  const char* device_error;  // if set, no device can be used, as with a driver that is too old
  const char* code_error;    // if set, no kernel can be loaded or launched
};

extern "C" {
extern EmulatorControls emulator_controls;

// Poisoned memory, aligned to 16 bytes, that ends at inaccessible pages. What is left of its own
// pages is a guard zone, which is checked after every launch.
void* emulator_allocate_on(int32_t device, size_t bytes);
void* emulator_allocate(size_t bytes);  // on device 0
void emulator_release(void* buffer);

// The device that has allocated this address, or -1.
int32_t emulator_owner_of(const void* address);

// The stream of the calling thread's current device. That of device 0 is the address of the controls.
void* emulator_current_stream();
}

namespace emulator {

constexpr int kDevices = 2;
constexpr int kLanes = 32;
constexpr int kPoison = 0xff;  // NaN in every float type, and -1 as an index

// Gets each lane's operands, once all have arrived.
using WarpOperation = void (*)(void* const (&operands)[kLanes]);

// `line` is the caller's: threads that wait at different lines have diverged.
void join_warp(WarpOperation operation, void* operands, int line);
void join_block(int line);

char* shared_memory();
void check_shared_row(const void* row, size_t size);  // aligned to its size, which is 4 or 16

void start_copy(void* to, const void* from_or_null, size_t size);
void commit_copies();
void land_copies(size_t pending_groups);

// The controls can make these two fail.
bool use_device(int device);
bool load_code();

// Fails if the address is in the memory of a device that is not the calling thread's current one.
bool check_address(const void* address);

// Checks each word of a kernel's parameters as an address. Their padding must be zeros.
bool check_parameters(const void* parameters, size_t size);

bool run(const std::function<void()>& kernel, dim3 grid, int threads, int shared_bytes);

// A capturing stream is a graph, which keeps launches with their parameters and runs none.
struct Graph {
  int device;
  std::vector<std::function<bool()>> launches;
};

bool submit(const std::function<bool()>& work, void* stream);
bool replay(const Graph& graph, void* stream);
extern thread_local int current_device;
extern thread_local Graph* capturing;

const char* last_error();
bool guard_zones_intact();

}  // namespace emulator
