// Q3_K: 16 groups of 16 three-bit codes, each with a 6-bit scale that is centred on 32.
//
//     32 bytes of top bits | 2 x 32 bytes of bit pairs | 8 bytes of the scales' nibbles | 4 of their top bits |
//     fp16 unit
#pragma once

#include "formats/format.h"

namespace ferrule::formats {

struct Q3_K : Format<QuantType::kQ3_K, 256, 110> {
  static constexpr int kGroupSize = 16;
  static constexpr int kMaxCode = 7;
  static constexpr int kCodeBias = 4;
  static constexpr bool kSplitsByWords = true;
  static constexpr int kShortFieldAt = 108;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    return merged(bit_pairs(block, 32, slice), slice_fields<1, 2>(block, 0, slice));
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    const auto low = field<4>(block, 96, 2 * (group & 7) + (group >> 3));
    const auto high = field<2>(block, 104, 4 * (group & 3) + (group >> 2));
    return {block.half(kShortFieldAt) * Block::to_float((low | (high << 4)) - 32U)};
  }
};

}  // namespace ferrule::formats
