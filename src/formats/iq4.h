// IQ4_NL and IQ4_XS: nibbles that choose among 16 unevenly spaced levels.
#pragma once

#include "formats/scale_search.h"

namespace ferrule::formats {

using Iq4Levels = Levels<0, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

/// fp16 scale | 16 bytes
struct IQ4_NL : Format<QuantType::kIQ4_NL, 32, 18> {
  static constexpr bool kCanQuantize = true;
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

  template <class Values>
  static FERRULE_INLINE void quantize_block(const Values& values, const float* importance, uint8_t* bytes) {
    const SearchedGroup<UnevenGrid<Iq4Levels>, 32> group(values, importance, 0);
    uint8_t codes[32];
    group.write_codes({store_half(bytes, group.best_scale().scale), 0.0F}, codes);
    store_nibbles(codes, 16, bytes + 2);
  }
};

/// fp16 unit of scales | their top bit pairs | their nibbles | 8 x 16 bytes. Scales are centred on 32.
struct IQ4_XS : Format<QuantType::kIQ4_XS, 256, 136> {
  static constexpr bool kCanQuantize = true;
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

  template <class Values>
  static FERRULE_INLINE void quantize_block(const Values& values, const float* importance, uint8_t* bytes) {
    const auto found =
        search_scaled_groups<UnevenGrid<Iq4Levels>, 32, EvenGrid<-32, 31>, false>(values, importance, bytes);
    uint32_t top_bits = 0;
    uint32_t nibbles = 0;
    for (int group = 0; group < 8; ++group) {
      const auto scale = static_cast<uint32_t>(found.scales[group] + 32);
      top_bits |= (scale >> 4) << (2 * group);
      nibbles |= (scale & 0xfU) << (4 * group);
      store_nibbles(found.codes + 32 * group, 16, bytes + 8 + 16 * group);
    }
    for (int i = 0; i < 2; ++i) bytes[2 + i] = static_cast<uint8_t>(byte_of(top_bits, i));
    for (int i = 0; i < 4; ++i) bytes[4 + i] = static_cast<uint8_t>(byte_of(nibbles, i));
  }
};

}  // namespace ferrule::formats
