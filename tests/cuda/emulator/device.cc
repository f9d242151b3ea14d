// The scheduler is as unfair as CUDA allows: a lane runs until it needs its warp, and a warp until it
// needs its block. So whatever lacks a barrier goes wrong in one of the two orders.
#include "device.h"

#include <signal.h>
#include <ucontext.h>

#include <cstring>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;
EmulatorControls emulator_controls;

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxSharedBytes = 99 * 1024;  // of sm_86 and sm_89, the least since sm_80
constexpr size_t kStackBytes = 64 * 1024;
constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP, SIGFPE};

using Context = void* [5];  // for __builtin_setjmp, which unlike swapcontext makes no system call

enum class State { kNew, kAtWarp, kAtBlock, kDone };

struct Copy {
  void* to;
  size_t group, size;
  char bytes[16];
};

struct Fiber {
  Context start, paused;
  State state;
  int line;
  WarpOperation operation;
  void* operands;
  std::vector<Copy> copies;  // oldest first
  size_t committed_groups;
  std::unique_ptr<char[]> stack;
};

Fiber fibers[kMaxThreads];
Fiber* current;
Context scheduler;
const std::function<void()>* running_kernel;
char* shared;
size_t shared_size;
const char* fault;
thread_local std::string error;
bool block_has_copied;

[[noreturn, gnu::noipa]] void jump(Context to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_context(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

[[noreturn]] void fail(const char* reason) {
  fault = reason;
  jump(scheduler);
}

void on_signal(int number) {
  if (number == SIGFPE) fail("a division by zero");
  fail(number == SIGSEGV || number == SIGBUS ? "an access out of bounds" : "a misaligned access");
}

// Never returns, so `start` stays valid and every block can begin there.
void fiber_main() {
  if (!__builtin_setjmp(current->start)) jump(scheduler);
  (*running_kernel)();
  current->state = State::kDone;
  jump(scheduler);
}

[[gnu::noipa]] void create(Fiber& fiber) {
  static ucontext_t context;
  const size_t stagger = (&fiber - fibers) % 64 * 64;  // or all stacks would share a few cache sets
  fiber.stack.reset(new char[kStackBytes]);
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes - stagger;
  makecontext(&context, fiber_main, 0);
  current = &fiber;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

unsigned in_order(unsigned index, unsigned count) {
  return emulator_controls.descending ? count - 1 - index : index;
}

bool together(const Fiber& a, const Fiber& b) {
  return a.state == b.state && (a.state == State::kDone || (a.line == b.line && a.operation == b.operation));
}

// Up to the next block barrier, or to the end.
void run_warp(unsigned warp) {
  Fiber* lanes = fibers + warp * kLanes;
  while (true) {
    void* operands[kLanes];
    for (unsigned index = 0; index < kLanes; ++index) {
      const unsigned lane = in_order(index, kLanes);
      current = lanes + lane;
      threadIdx.x = warp * kLanes + lane;
      switch_context(scheduler, current->state == State::kNew ? current->start : current->paused);
      if (!fault && !together(*current, lanes[in_order(0, kLanes)])) fault = "the lanes of a warp diverged";
      if (fault) return;
      operands[lane] = current->operands;
    }
    if (lanes->state != State::kAtWarp) return;
    if (lanes->operation) lanes->operation(operands);
  }
}

void run_block() {
  std::memset(shared, kPoison, shared_size);
  for (Fiber* fiber = fibers; fiber < fibers + blockDim.x; ++fiber) {
    fiber->state = State::kNew;
    fiber->copies.clear();
    fiber->committed_groups = 0;
  }
  const unsigned warps = blockDim.x / kLanes;
  do {
    for (unsigned index = 0; index < warps; ++index) {
      run_warp(in_order(index, warps));
      if (!fault && !together(*current, fibers[in_order(0, warps) * kLanes])) {
        fault = "not all warps reached the same barrier";
      }
      if (fault) return;
    }
  } while (fibers->state != State::kDone);
}

void run_grid() {
  struct sigaction action = {}, previous[std::size(kSignals)];
  action.sa_handler = on_signal;
  action.sa_flags = SA_NODEFER;  // the handler does not return
  for (size_t i = 0; i < std::size(kSignals); ++i) sigaction(kSignals[i], &action, previous + i);
  int64_t copying = 0;
  for (unsigned z = 0; z < gridDim.z && !fault; ++z) {
    for (unsigned y = 0; y < gridDim.y && !fault; ++y) {
      for (unsigned x = 0; x < gridDim.x && !fault; ++x) {
        blockIdx = {in_order(x, gridDim.x), in_order(y, gridDim.y), in_order(z, gridDim.z)};
        block_has_copied = false;
        run_block();
        copying += block_has_copied;
      }
    }
  }
  if (copying > emulator_controls.widest) emulator_controls.widest = copying;
  for (size_t i = 0; i < std::size(kSignals); ++i) sigaction(kSignals[i], previous + i, nullptr);
}

const char* refusal(dim3 grid, int threads, int shared_bytes) {
  if (++emulator_controls.launches == emulator_controls.refused_launch) return "refused on request";
  if (grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535) return "the grid is too large";
  if (threads <= 0 || threads > kMaxThreads || threads % kLanes) return "a block must be 1 to 32 whole warps";
  return shared_bytes < 0 || shared_bytes > kMaxSharedBytes ? "too much shared memory" : nullptr;
}

void pause(State state, WarpOperation operation, void* operands, int line) {
  current->state = state;
  current->operation = operation;
  current->operands = operands;
  current->line = line;
  switch_context(current->paused, scheduler);
}

}  // namespace

void join_warp(WarpOperation operation, void* operands, int line) {
  pause(State::kAtWarp, operation, operands, line);
}

void join_block(int line) { pause(State::kAtBlock, nullptr, nullptr, line); }

char* shared_memory() { return shared; }

void check_shared_row(const void* row, size_t size) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(row) - reinterpret_cast<uintptr_t>(shared);
  if (offset >= shared_size || offset + size > shared_size) fail("a row out of bounds of shared memory");
  if (offset & (size - 1)) fail("a misaligned row of shared memory");
}

void start_copy(void* to, const void* from_or_null, size_t size) {
  check_shared_row(to, size);
  if (reinterpret_cast<uintptr_t>(from_or_null) & (size - 1)) fail("a misaligned source of a copy");
  block_has_copied = true;
  Copy copy{to, current->committed_groups, size, {}};
  if (from_or_null) std::memcpy(copy.bytes, from_or_null, size);
  current->copies.push_back(copy);
  std::memset(to, kPoison, size);
}

void commit_copies() { ++current->committed_groups; }

void land_copies(size_t pending_groups) {
  std::vector<Copy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending_groups < current->committed_groups; ++copy) {
    std::memcpy(copy->to, copy->bytes, copy->size);
  }
  copies.erase(copies.begin(), copy);
}

thread_local int current_device = 0;
thread_local Graph* capturing = nullptr;

bool use_device(int device) {
  if (emulator_controls.device_error) {
    error = emulator_controls.device_error;
    return false;
  }
  if (device < 0 || device >= kDevices) {
    error = "invalid device ordinal";
    return false;
  }
  current_device = device;
  return true;
}

bool check_address(const void* address) {
  const int owner = emulator_owner_of(address);
  if (owner < 0 || owner == current_device) return true;
  error = "device " + std::to_string(current_device) + " was given memory of device " + std::to_string(owner);
  return false;
}

bool check_parameters(const void* parameters, size_t size) {
  for (size_t offset = 0; offset + sizeof(void*) <= size; offset += sizeof(void*)) {
    const void* word;
    std::memcpy(&word, static_cast<const char*>(parameters) + offset, sizeof word);
    if (!check_address(word)) return false;
  }
  return true;
}

bool load_code() {
  if (emulator_controls.code_error) {
    error = emulator_controls.code_error;
    return false;
  }
  return true;
}

bool submit(const std::function<bool()>& work, void* stream) {
  if (stream != (capturing ? capturing : emulator_current_stream())) {
    error = "work was given to another stream than the current device's";
    return false;
  }
  if (!capturing) return work();
  capturing->launches.push_back(work);
  return true;
}

bool replay(const Graph& graph, void* stream) {
  ++emulator_controls.replays;
  if (graph.device != current_device) {
    error = "the graph was captured on another device";
    return false;
  }
  for (const auto& launch : graph.launches) {
    if (!submit(launch, stream)) return false;
  }
  return true;
}

bool run(const std::function<void()>& kernel, dim3 grid, int threads, int shared_bytes) {
  static std::mutex mutex;  // all threads and devices share the fibers
  const std::lock_guard lock(mutex);
  if (!load_code()) return false;
  if ((fault = refusal(grid, threads, shared_bytes))) {
    error = fault;
    return false;
  }
  for (int thread = 0; thread < threads; ++thread) {
    if (!fibers[thread].stack) create(fibers[thread]);
  }
  running_kernel = &kernel;
  gridDim = grid;
  blockDim = dim3(threads);
  threadIdx = {0, 0, 0};
  shared = static_cast<char*>(emulator_allocate(shared_size = shared_bytes));
  run_grid();
  if (fault) {
    using std::to_string;
    error = fault + (" in block " + to_string(blockIdx.x)) + ", " + to_string(blockIdx.y) + ", " +
            to_string(blockIdx.z) + ", thread " + to_string(threadIdx.x) + ", after line " +
            to_string(current->line);
  }
  if (!guard_zones_intact() && !fault) error = fault = "a write out of bounds, into a guard zone";
  emulator_release(shared);
  return !fault;
}

const char* last_error() { return error.c_str(); }

}  // namespace emulator

void* emulator_current_stream() {
  return reinterpret_cast<char*>(&emulator_controls) + emulator::current_device;
}
