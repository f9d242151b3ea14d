// Rewrites plain bfloat16 panels as compact ones, in place.
#include "compact.h"

using namespace fdvl;

namespace {

FDVL_INLINE Shorts magnitudes(const char* from) { return read_as<Shorts>(from) & 0x7fff; }

FDVL_INLINE Shorts larger(Shorts a, Shorts b) { return a > b ? a : b; }

FDVL_INLINE bool any(Shorts x) {
  uint64_t words[sizeof x / sizeof(uint64_t)], all = 0;
  std::memcpy(words, &x, sizeof x);
  for (const uint64_t word : words) all |= word;
  return all;
}

uint16_t choose_base(const char* panel, int64_t bytes) {
  Shorts lanes = {};
  for (int64_t at = 0; at < bytes; at += sizeof(Shorts)) lanes = larger(lanes, magnitudes(panel + at));
  int largest = kLargestDistance;
  for (int i = 0; i < 2 * kLanes; ++i) largest = std::max<int>(largest, lanes[i]);
  return uint16_t(largest - kLargestDistance);
}

// Codes one step, unless it must stay plain. `to` may overlap `from`.
bool write_coded(const char* from, uint16_t base, char* to) {
  Shorts distances = {};  // they wrap below the base
  Bits codes[kStepVecs];
  FDVL_EACH(v, kStepVecs) {
    distances |= magnitudes(from + v * sizeof(Bits)) - base;
    codes[v] = Bits(read_as<Shorts>(from + v * sizeof(Bits)) - base);
  }
  if (any(distances & uint16_t(~kLargestDistance))) return false;
  FDVL_EACH(four, kStepVecs / 4) {
    const Bits a = codes[4 * four], b = codes[4 * four + 1], c = codes[4 * four + 2];
    const Bits wanted = codes[4 * four + 3] ^ fourth_codes(a, b, c);
    const Bits stored[] = {a | (wanted & 0x000f000f) << 11, b | (wanted & 0x00f000f0) << 7,
                           c | (wanted & 0x07000700) << 3 | (wanted & 0x80008000) >> 1};
    std::memcpy(to + four * sizeof stored, stored, sizeof stored);
  }
  return true;
}

}  // namespace

size_t fdvl_cpu_directory_bytes(int32_t panels, int32_t in) {
  return (panels * entry_bytes(in) + kCacheLine - 1) / kCacheLine * kCacheLine;
}

size_t fdvl_cpu_compact(void* matrix, int32_t groups, int32_t panels, int32_t in) {
  char* const data = static_cast<char*>(matrix);
  const int steps = in / FDVL_STEP_DEPTH;
  const size_t directory = groups * fdvl_cpu_directory_bytes(panels, in);
  std::memset(data, 0, directory);
  const char* from = data + directory;
  char* to = data + directory;  // never ahead of `from`
  for (int64_t panel = 0; panel < int64_t{groups} * panels; ++panel) {
    auto* entry = reinterpret_cast<CompactEntry*>(data + panel * entry_bytes(in));
    const uint16_t base = choose_base(from, int64_t{steps} * kPlainStepBytes);
    entry->start = to - data;
    entry->base = base * 0x10001u;
    for (int step = 0; step < steps; ++step, from += kPlainStepBytes) {
      if (write_coded(from, base, to)) {
        to += kCodedStepBytes;
        continue;
      }
      entry->flags()[step / kStepsPerWord] |= uint64_t{1} << step % kStepsPerWord;
      std::memmove(to, from, kPlainStepBytes);
      to += kPlainStepBytes;
    }
  }
  return to - data;
}
