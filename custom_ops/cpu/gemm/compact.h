// Defines and reads FDVL_COMPACT_PANELS, which hold bfloat16 weights in 12 bits each, with nothing lost.
//
// Nearly all of a panel's magnitudes lie within a factor of 2^16 below its largest. Such a weight's code is
// its sign, in bit 15, and its magnitude's distance from the panel's base, in bits 0 to 10. Four vectors of
// codes fit in three, as the fourth goes into the others' spare bits. A panel is a run of steps of four
// depths, and a step that has any other weight stays plain. The matrix begins with a directory of panels.
#pragma once

#include "panels.h"
#include "workspace.h"

namespace fdvl {

constexpr int kStepVecs = FDVL_STEP_DEPTH / 2 * kPanelVecs;  // vectors in a plain step
constexpr int kPlainStepBytes = kStepVecs * sizeof(Bits);
constexpr int kCodedStepBytes = kPlainStepBytes / 4 * 3;
constexpr int kStepsPerWord = 64;           // flags in a word
constexpr uint32_t kCodeBits = 0x87ff87ff;  // the sign and the distance, in both halves of a lane
constexpr int kMaxDistance = 0x7ff;

// Describes one panel in the directory. Words of flags follow it, with a bit set for each plain step.
struct CompactEntry {
  int64_t start;  // bytes from the matrix's beginning
  uint32_t base;  // in both halves

  uint64_t* flags() { return reinterpret_cast<uint64_t*>(this + 1); }
  const uint64_t* flags() const { return reinterpret_cast<const uint64_t*>(this + 1); }
};

inline int64_t entry_bytes(int in) {
  return sizeof(CompactEntry) + sizeof(uint64_t) * divide_up(in / FDVL_STEP_DEPTH, kStepsPerWord);
}

// Returns the fourth vector's codes, in the bits of kCodeBits. Each spare bit decides one of those bits.
// Masking the other bits away would cost time, so the writer makes up for what they add.
FDVL_INLINE Bits fourth_codes(Bits a, Bits b, Bits c) { return (a >> 11) ^ (b >> 7) ^ (c >> 3) ^ (c << 1); }

struct CompactStep {
  Bits pairs[kStepVecs];  // as a plain panel has them

  FDVL_INLINE Vec weights(int depth, int vec) const {
    return widen_pairs(pairs[depth / 2 * kPanelVecs + vec], depth % 2);
  }
};

// Reads one panel's steps in order.
class CompactReader {
 public:
  CompactReader() = default;

  // Starts at `depth`. Plain steps are longer than coded ones, so it counts those that come before.
  CompactReader(const FdvlMatrix& weight, const CompactEntry* entry, int depth)
      : entry_(entry), at_(static_cast<const char*>(weight.data) + entry->start) {
    const int first_step = std::min(depth, weight.in) / FDVL_STEP_DEPTH;
    int64_t plain = 0;
    for (int step = 0; step < first_step; step += kStepsPerWord) {
      const int beyond = std::max(step + kStepsPerWord - first_step, 0);
      plain += __builtin_popcountll(entry->flags()[step / kStepsPerWord] << beyond);
    }
    at_ += plain * kPlainStepBytes + (first_step - plain) * kCodedStepBytes;
  }

  const char* position() const { return at_; }

  // Reads and expands the next step. `depth` is where the last step ended.
  FDVL_INLINE CompactStep read(size_t depth) {
    const size_t step = depth / FDVL_STEP_DEPTH;
    CompactStep found;
    const uint64_t is_plain = (entry_->flags()[step / kStepsPerWord] >> (step % kStepsPerWord)) & 1;
    if (__builtin_expect(is_plain, 0)) {
      FDVL_EACH(v, kStepVecs) found.pairs[v] = take();
      return found;
    }
    FDVL_EACH(four, kStepVecs / 4) {
      const Bits a = take();
      const Bits b = take();
      const Bits c = take();
      const Bits codes[] = {a, b, c, fourth_codes(a, b, c)};
      FDVL_EACH(v, 4) found.pairs[4 * four + v] = (codes[v] & kCodeBits) + entry_->base;
    }
    return found;
  }

 private:
  FDVL_INLINE Bits take() { return read_as<Bits>(std::exchange(at_, at_ + sizeof(Bits))); }

  const CompactEntry* entry_;
  const char* at_;
};

}  // namespace fdvl
