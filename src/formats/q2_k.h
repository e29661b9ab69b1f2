// Q2_K: 16 groups of 16 two-bit codes, each with a 4-bit scale and a 4-bit minimum.
//
//     16 bytes of scales (low nibbles) and minimums | 2 x 32 bytes | fp16 unit of scales | fp16 unit of minimums
#pragma once

#include "formats/format.h"

namespace ferrule::formats {

struct Q2_K : Format<QuantType::kQ2_K, 256, 84> {
  static constexpr int kGroupSize = 16;
  static constexpr int kMaxCode = 3;
  static constexpr bool kHasOffset = true;
  static constexpr bool kSplitsByWords = true;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    return bit_pairs(block, 16, slice);
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    const auto units = block.word(80);
    return {Block::low_half(units) * Block::to_float(field<4>(block, 0, 2 * group)),
            -Block::low_half(units >> 16) * Block::to_float(field<4>(block, 0, 2 * group + 1))};
  }
};

}  // namespace ferrule::formats
