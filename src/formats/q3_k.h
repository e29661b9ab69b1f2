// Q3_K: 16 groups of 16 three-bit codes, each with a 6-bit scale that is centred on 32.
//
//     32 bytes of top bits | 2 x 32 bytes of bit pairs | 8 bytes of the scales' nibbles | 4 of their top bits |
//     fp16 unit
#pragma once

#include "formats/scale_search.h"

namespace ferrule::formats {

struct Q3_K : Format<QuantType::kQ3_K, 256, 110> {
  static constexpr int kGroupSize = 16;
  static constexpr int kMaxCode = 7;
  static constexpr int kCodeBias = 4;
  static constexpr bool kCanQuantize = true;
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

  template <class Values>
  static FERRULE_INLINE void quantize_block(const Values& values, const float* importance, uint8_t* bytes) {
    const auto found =
        search_scaled_groups<EvenGrid<-4, 3>, 16, EvenGrid<-32, 31>, false>(values, importance, bytes + kShortFieldAt);
    store_slice_fields<1, 2>(found.codes, bytes);
    store_slice_fields<2, 0>(found.codes, bytes + 32);
    uint8_t scales[16];
    for (int group = 0; group < 16; ++group) scales[group] = static_cast<uint8_t>(found.scales[group] + 32);
    store_nibbles(scales, 8, bytes + 96);
    for (int i = 0; i < 4; ++i) {
      int top_bits = 0;
      for (int pair = 0; pair < 4; ++pair) top_bits |= (scales[4 * pair + i] >> 4) << (2 * pair);
      bytes[104 + i] = static_cast<uint8_t>(top_bits);
    }
  }
};

}  // namespace ferrule::formats
