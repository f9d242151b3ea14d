// Reads a run of depths of a block's panel as float32, however the weights are stored.
//
// There is a source for each format, and all have the same members:
// - `kBitsPerWeight` says how much memory a run takes, for prefetching.
// - `position` returns the address of the depth `start`.
// - `each` calls body(pair, vec, even, odd) to cover `depth` depths from `start` on. `even` and `odd` are
//   vector `vec` of the weights at depths 2 * pair and 2 * pair + 1, counted from `start`.
#pragma once

#include "block.h"
#include "panels.h"

namespace fdvl {

template <class T>
struct PlainSource {
  static constexpr int kBitsPerWeight = 8 * sizeof(T);

  static const void* position(const Block& block, int panel, int start) {
    return block.panel<T>(panel) + int64_t{start} * kPanel;
  }

  template <class Body>
  static FDVL_INLINE void each(const Block& block, int panel, int start, int depth, Body body) {
    const T* pair = static_cast<const T*>(position(block, panel, start));
    for (int k = 0; k < depth; k += 2) {
      const bool has_odd = kDepthsPerLane<T> == 2 || k + 1 < depth;
      FDVL_EACH(v, kPanelVecs) {
        body(k / 2, v, load_weights<0>(pair, v), has_odd ? load_weights<1>(pair, v) : Vec{});
      }
      pair += 2 * kPanel;
    }
  }
};

struct CompactSource {
  static constexpr int kBitsPerWeight = 12;

  static const void* position(const Block& block, int panel, int start) {
    return block.reader(panel, start).position();
  }

  template <class Body>
  static FDVL_INLINE void each(const Block& block, int panel, int start, int depth, Body body) {
    CompactReader reader = block.reader(panel, start);
    for (int k = 0; k < depth; k += FDVL_STEP_DEPTH) {
      const CompactStep step = reader.read(start + k);
      FDVL_EACH(i, FDVL_STEP_DEPTH / 2) {
        FDVL_EACH(v, kPanelVecs) body(k / 2 + i, v, step.weights(2 * i, v), step.weights(2 * i + 1, v));
      }
    }
  }
};

template <int CodeBits>
struct QuantizedSource {
  // A group has 32 inputs and a word 32 bits, so this is also the rows of words in a group. With 4-bit codes,
  // the fifth row holds the scales and offsets.
  static constexpr int kBitsPerWeight = CodeBits == 4 ? 5 : 8;
  static constexpr int kCodesPerWord = 32 / CodeBits;
  static constexpr uint32_t kCodeMask = (1u << CodeBits) - 1;

  static const void* position(const Block& block, int panel, int start) {
    return block.panel<uint32_t>(panel) + start / FDVL_GROUP_SIZE * kBitsPerWeight * kPanel;
  }

  template <class Body>
  static FDVL_INLINE void each(const Block& block, int panel, int start, int depth, Body body) {
    const auto* words = static_cast<const uint32_t*>(position(block, panel, start));
    const uint32_t* channel_scales = block.panel<uint32_t>(panel) + block.panel_pitch / 4 - kPanel;
    for (int k = 0; k < depth; k += FDVL_GROUP_SIZE) {
      FDVL_EACH(v, kPanelVecs) {
        const uint32_t* scales = CodeBits == 4 ? words + 4 * kPanel : channel_scales;
        const Bits scale_and_offset = read_as<Bits>(scales + v * kLanes);
        const Vec scale = widen_pairs(scale_and_offset, false);
        const Vec offset = widen_pairs(scale_and_offset, true);
        for (int word = 0; word < CodeBits; ++word) {
          const Bits codes = read_as<Bits>(words + word * kPanel + v * kLanes);
          const auto weight = [&](int i) FDVL_INLINE_LAMBDA {
            const Ints code = Ints((codes >> (i * CodeBits)) & kCodeMask);
            return fma(to_floats(code), scale, offset);
          };
          FDVL_EACH(i, kCodesPerWord / 2) {
            body((k + word * kCodesPerWord) / 2 + i, v, weight(2 * i), weight(2 * i + 1));
          }
        }
      }
      words += kBitsPerWeight * kPanel;
    }
  }
};

}  // namespace fdvl
