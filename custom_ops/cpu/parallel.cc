// Implements the thread pool.
//
// A decode step is hundreds of loops of some 20 microseconds each. OpenMP's barriers would cost a
// system call per loop and wait for every thread; here a loop waits only for tasks that were begun.
#include "parallel.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "simd.h"

namespace fdvl {
namespace {

// An idle worker spins this long before it sleeps, which is longer than the Python work between two steps.
constexpr auto kStayAwake = std::chrono::milliseconds(2);
// A paused thread looks at its signal this often.
constexpr auto kPausePollInterval = std::chrono::microseconds(500);
// A thread yields after this many spins, which take some tens of microseconds.
constexpr int kSpinsBeforeYield = 1024;

// Spins until `done` holds, and returns true. If that takes too long, it yields the core and returns false.
template <class Condition>
bool spin_briefly(Condition done) {
  for (int spin = 0; spin < kSpinsBeforeYield; ++spin) {
    if (done()) return true;
    spin_pause();
  }
  std::this_thread::yield();
  return false;
}

thread_local const int32_t* own_signal = nullptr;

bool signalled(const int32_t* signal, FdvlSignal value) {
  return signal && __atomic_load_n(signal, __ATOMIC_RELAXED) == value;
}

void wait_out_pause(const int32_t* signal) {
  while (signalled(signal, FDVL_PAUSE)) std::this_thread::sleep_for(kPausePollInterval);
}

// Runs one loop at a time. The caller is thread 0, and works beside the `threads - 1` workers.
class Pool {
 public:
  explicit Pool(int threads) : threads_(threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::work, this, thread);
    } catch (const std::system_error&) {
      // The system allows no more threads; those that started share all the tasks.
    }
  }

  ~Pool() {
    stopping_ = true;
    wake();
    for (std::thread& worker : workers_) worker.join();
  }

  int threads() const { return threads_; }

  void run(int tasks, TaskFunction function, const void* closure) {
    tasks_ = tasks;
    function_ = function;
    closure_ = closure;
    signal_ = own_signal;
    unfinished_.store(tasks, std::memory_order_relaxed);
    unclaimed_ = tasks;
    if (sleepers_ > 0) wake();
    drain(0);
    while (!spin_briefly([&] { return unfinished_ == 0; })) continue;
  }

 private:
  // Claims and runs tasks until none is left. A claimed task keeps `run` from returning, so the loop's fields
  // are stable once one is claimed.
  void drain(int thread) {
    int finished = 0;
    while (true) {
      const int remaining = unclaimed_.fetch_sub(1);
      if (remaining <= 0) break;
      if (!signalled(signal_, FDVL_ABANDON)) function_(closure_, tasks_ - remaining, thread);
      // There is no pause after the last task, since the caller would spin all through it.
      if (signal_ && unclaimed_ > 0) wait_out_pause(signal_);
      ++finished;
    }
    if (finished) unfinished_ -= finished;
  }

  // Runs a worker: it drains each loop, spins for the next one, and sleeps if none comes.
  void work(int thread) {
    const auto is_needed = [&] { return unclaimed_ > 0 || stopping_; };
    while (!stopping_) {
      drain(thread);
      const auto sleep_time = std::chrono::steady_clock::now() + kStayAwake;
      while (!spin_briefly(is_needed)) {
        if (std::chrono::steady_clock::now() < sleep_time) continue;
        std::unique_lock lock(mutex_);
        ++sleepers_;
        if (!is_needed()) alarm_.wait(lock);
        --sleepers_;
        break;
      }
    }
  }

  void wake() {
    const std::lock_guard lock(mutex_);
    alarm_.notify_all();
  }

  alignas(kCacheLine) std::atomic<int> unclaimed_{0};
  int tasks_ = 0;
  TaskFunction function_ = nullptr;
  const void* closure_ = nullptr;
  const int32_t* signal_ = nullptr;
  alignas(kCacheLine) std::atomic<int> unfinished_{0};
  alignas(kCacheLine) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  const int threads_;
  std::mutex mutex_;
  std::condition_variable alarm_;
  std::vector<std::thread> workers_;
};

}  // namespace

void run_tasks(int threads, int tasks, TaskFunction function, const void* closure) {
  wait_out_pause(own_signal);
  if (threads <= 1 || tasks <= 1) {
    for (int task = 0; task < tasks && !signalled(own_signal, FDVL_ABANDON); ++task) {
      function(closure, task, 0);
      wait_out_pause(own_signal);
    }
    return;
  }
  // Each caller has a pool of its own, so that callers need no lock.
  thread_local std::unique_ptr<Pool> pool;
  if (!pool || pool->threads() != threads) pool = std::make_unique<Pool>(threads);
  pool->run(tasks, function, closure);
}

}  // namespace fdvl

void fdvl_cpu_obey(const int32_t* signal) { fdvl::own_signal = signal; }
