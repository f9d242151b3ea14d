// Rewrites plain bfloat16 panels as compact ones, in place.
//
// compact.h describes the format. The matrix comes as room for the directory, and then [groups, panels] plain
// panels of [in / 2, kPanel, 2]. Each panel is read twice: once to choose its base, and once to write it step
// by step. No step grows, so the writing never overtakes the reading.
#include "compact.h"

using namespace fdvl;

namespace {

FDVL_INLINE Shorts magnitudes(const char* from) { return read_as<Shorts>(from) & 0x7fff; }

FDVL_INLINE Shorts larger(Shorts a, Shorts b) { return a > b ? a : b; }

FDVL_INLINE bool any(Shorts x) {
  uint64_t words[sizeof x / sizeof(uint64_t)];
  std::memcpy(words, &x, sizeof x);
  uint64_t all = 0;
  for (const uint64_t word : words) all |= word;
  return all;
}

// Returns the lowest base from which a code can reach the panel's largest magnitude.
uint16_t choose_base(const char* panel, int64_t bytes) {
  Shorts lanes = {};
  for (int64_t at = 0; at < bytes; at += sizeof(Shorts)) lanes = larger(lanes, magnitudes(panel + at));
  int largest = kMaxDistance;
  for (int i = 0; i < 2 * kLanes; ++i) largest = std::max<int>(largest, lanes[i]);
  return uint16_t(largest - kMaxDistance);
}

// Writes one step as codes, or returns false if the step must stay plain. `to` may overlap `from`.
bool write_coded(const char* from, uint16_t base, char* to) {
  Shorts distances = {};  // A magnitude below the base wraps around to a large distance.
  Bits codes[kStepVecs];
  FDVL_EACH(v, kStepVecs) {
    distances |= magnitudes(from + v * sizeof(Bits)) - base;
    codes[v] = Bits(read_as<Shorts>(from + v * sizeof(Bits)) - base);
  }
  if (any(distances & uint16_t(~kMaxDistance))) return false;
  FDVL_EACH(four, kStepVecs / 4) {
    const Bits a = codes[4 * four];
    const Bits b = codes[4 * four + 1];
    const Bits c = codes[4 * four + 2];
    // The spare bits must flip just these bits of what `fourth_codes` gives without them.
    const Bits flips = codes[4 * four + 3] ^ fourth_codes(a, b, c);
    const Bits spare_a = (flips & 0x000f000f) << 11;
    const Bits spare_b = (flips & 0x00f000f0) << 7;
    const Bits spare_c = ((flips & 0x07000700) << 3) | ((flips & 0x80008000) >> 1);
    const Bits stored[] = {a | spare_a, b | spare_b, c | spare_c};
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
    for (int step = 0; step < steps; ++step) {
      if (write_coded(from, base, to)) {
        to += kCodedStepBytes;
      } else {
        entry->flags()[step / kStepsPerWord] |= uint64_t{1} << (step % kStepsPerWord);
        std::memmove(to, from, kPlainStepBytes);
        to += kPlainStepBytes;
      }
      from += kPlainStepBytes;
    }
  }
  return to - data;
}
