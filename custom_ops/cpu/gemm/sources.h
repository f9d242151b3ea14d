// Slabs of a block's panels as float32, whatever they are stored as.
#pragma once

#include "block.h"
#include "panels.h"

namespace fdvl {

// A source's `each` calls body(pair, vec, weights at the even depth, those at the odd one) for a slab.
template <class T>
struct PlainSource {
  static constexpr int kBitsPerWeight = 8 * sizeof(T);

  static const void* position(const Block& block, int panel, int start) {
    return block.panel<T>(panel) + int64_t{start} * kPanel;
  }

  template <class Body>
  static FDVL_INLINE void each(const Block& block, int panel, int start, int depth, Body body) {
    const T* pair = static_cast<const T*>(position(block, panel, start));
    for (int k = 0; k < depth; k += 2, pair += 2 * kPanel) {
      const bool whole = kRun<T> == 2 || k + 1 < depth;
      FDVL_EACH(v, kPanelVecs)
      body(k / 2, v, load_weights<0>(pair, v), whole ? load_weights<1>(pair, v) : Vec{});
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
  static constexpr int kBitsPerWeight = CodeBits == 4 ? 5 : 8, kCodes = 32 / CodeBits;

  static const void* position(const Block& block, int panel, int start) {
    return block.panel<uint32_t>(panel) + start / FDVL_GROUP_SIZE * kBitsPerWeight * kPanel;
  }

  template <class Body>
  static FDVL_INLINE void each(const Block& block, int panel, int start, int depth, Body body) {
    const auto* words = static_cast<const uint32_t*>(position(block, panel, start));
    const uint32_t* channel_scales = block.panel<uint32_t>(panel) + block.panel_bytes / 4 - kPanel;
    for (int k = 0; k < depth; k += FDVL_GROUP_SIZE, words += kBitsPerWeight * kPanel) {
      FDVL_EACH(v, kPanelVecs) {
        const Bits both = read_as<Bits>((CodeBits == 4 ? words + 4 * kPanel : channel_scales) + v * kLanes);
        const Vec scale = widen_pairs(both, false), offset = widen_pairs(both, true);
        for (int word = 0; word < CodeBits; ++word) {
          const Bits codes = read_as<Bits>(words + word * kPanel + v * kLanes);
          const auto weight = [&](int i) FDVL_INLINE_LAMBDA {
            return fma(to_floats(Ints(codes >> i * CodeBits & ((1u << CodeBits) - 1))), scale, offset);
          };
          FDVL_EACH(i, kCodes / 2) body((k + word * kCodes) / 2 + i, v, weight(2 * i), weight(2 * i + 1));
        }
      }
    }
  }
};

}  // namespace fdvl
