// IQ4_NL and IQ4_XS: nibbles that choose among 16 unevenly spaced levels.
#pragma once

#include "formats/levels.h"

namespace ferrule::formats {

using Iq4Levels = Levels<0, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

/// fp16 scale | 16 bytes
struct IQ4_NL : Format<QuantType::kIQ4_NL, 32, 18> {
  static constexpr bool kSplitsByWords = true;
  static constexpr bool kSignedCodes = true;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int /*slice*/) {
    return nibble_levels<Iq4Levels>(block, 2);
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int /*group*/) {
    return {block.half(0)};
  }
};

/// fp16 unit of scales | their top bit pairs | their nibbles | 8 x 16 bytes. Scales are centred on 32.
struct IQ4_XS : Format<QuantType::kIQ4_XS, 256, 136> {
  static constexpr bool kSplitsByWords = true;
  static constexpr bool kSignedCodes = true;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    return nibble_levels<Iq4Levels>(block, 8 + 16 * slice);
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    const auto head = block.word(0);
    const auto scale = ((block.word(4) >> (4 * group)) & 0xfU) | ((head >> (12 + 2 * group)) & 0x30U);
    return {Block::low_half(head) * Block::to_float(scale - 32U)};
  }
};

}  // namespace ferrule::formats
