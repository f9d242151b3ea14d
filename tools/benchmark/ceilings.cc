// Prints the GB/s that `argv[1]` threads read from memory, and their float32 GFLOPS.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include <sys/mman.h>

#if defined(__AVX512F__)
constexpr size_t kLanes = 16;
#elif defined(__AVX__)
constexpr size_t kLanes = 8;
#else
constexpr size_t kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

volatile float opaque = 0.25f;  // hides the operands from the optimizer
thread_local volatile float kept;

template <size_t N>
void Keep(const Vector (&sums)[N]) {
  Vector total{};
#pragma GCC unroll 16
  for (size_t i = 0; i < N; ++i) total += sums[i];
  for (size_t lane = 0; lane < kLanes; ++lane) kept = total[lane];
}

// The shortest of several runs, since other load can only lengthen one.
template <class Work>
double Seconds(int threads, Work work) {
  std::chrono::duration<double> best{1e9};
  for (int run = 0; run < 20; ++run) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int index = 0; index < threads; ++index) team.emplace_back(work, index);
    for (auto& member : team) member.join();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

int main(int, char** argv) {
  const int threads = std::atoi(argv[1]);
  constexpr size_t kBytes = size_t{1} << 30, kStreams = 4, kSums = 12, kRounds = 4'000'000;
  auto* memory = static_cast<Vector*>(std::aligned_alloc(2 << 20, kBytes));
  if (!memory) return 1;
  madvise(memory, kBytes, MADV_HUGEPAGE);
  std::fill_n(memory, kBytes / sizeof(Vector), Vector{} + opaque);

  // An odd length keeps the streams out of one another's cache sets.
  const size_t length = (kBytes / sizeof(Vector) / threads / kStreams - 67) | 1;
  const double reading = Seconds(threads, [=](int index) {
    const Vector* own = memory + index * kStreams * length;
    Vector sums[kStreams]{};
    for (size_t at = 0; at < length; ++at)
#pragma GCC unroll 16
      for (size_t s = 0; s < kStreams; ++s) sums[s] += own[s * length + at];
    Keep(sums);
  });
  const double computing = Seconds(threads, [](int) {
    const Vector term = Vector{} + opaque;
    Vector sums[kSums];  // enough independent ones to cover a multiply-add's latency
#pragma GCC unroll 16
    for (size_t s = 0; s < kSums; ++s) sums[s] = Vector{} + opaque;
    for (size_t round = 0; round < kRounds; ++round)
#pragma GCC unroll 16
      for (size_t s = 0; s < kSums; ++s) sums[s] = sums[s] * term + term;
    Keep(sums);
  });
  std::printf("%f %f\n", threads * kStreams * length * sizeof(Vector) / reading / 1e9,
              2.0 * threads * kRounds * kSums * kLanes / computing / 1e9);
}
