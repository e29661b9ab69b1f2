// Q4_K: 8 groups of 32 four-bit codes, each with a 6-bit scale and a 6-bit minimum.
//
//     fp16 unit of scales | fp16 unit of minimums | 12 bytes of scales and minimums | 4 x 32 bytes
//
// Each run of 32 bytes holds one group in its low nibbles and the next in its high ones.
#pragma once

#include "formats/rounding.h"

namespace ferrule::formats {

struct Q4_K : Format<QuantType::kQ4_K, 256, 144> {
  static constexpr int kMaxCode = 15;
  static constexpr bool kHasOffset = true;
  static constexpr bool kCanQuantize = true;
  static constexpr bool kSplitsByWords = true;
  static constexpr int kNibblesAt = 16;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    return slice_fields<4>(block, kNibblesAt + 32 * (slice >> 1), 4 * (slice & 1));
  }

  // Groups 0 to 3 have the low 6 bits of words 1 (scales) and 2 (minimums). Groups 4 to 7 have the nibbles of
  // word 3, topped by the 2 bits that those bytes leave over.
  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    const auto head = block.words(0, 0);
    const auto scales = group < 4 ? head[1] : (head[3] & kLowNibbles) | ((head[1] >> 2) & 0x30303030U);
    const auto minimums = group < 4 ? head[2] : ((head[3] >> 4) & kLowNibbles) | ((head[2] >> 2) & 0x30303030U);
    const int shift = 8 * (group & 3);
    return {Block::low_half(head[0]) * Block::to_float((scales >> shift) & 0x3fU),
            -(Block::low_half(head[0] >> 16) * Block::to_float((minimums >> shift) & 0x3fU))};
  }

  /// Rounds to the nearest code over each group's range. ggml searches further, so its bytes differ.
  template <class Values>
  static FERRULE_INLINE void quantize_block(const Values& values, uint8_t* bytes) {
    float scales[8];
    float minimums[8];
    for (int group = 0; group < 8; ++group) {
      const Range range = range_of(values, 32 * group, 32);
      minimums[group] = -min_of(range.low, 0.0F);  // The format can only subtract.
      scales[group] = (range.high + minimums[group]) / kMaxCode;
    }
    const float scale_unit = store_half(bytes, extreme_of(scales, 0, 8) / 63);
    const float minimum_unit = store_half(bytes + 2, extreme_of(minimums, 0, 8) / 63);

    for (int group = 0; group < 8; ++group) {
      const int scale = round_to_code(scales[group] * inverse_or_zero(scale_unit), 63);
      const int minimum = round_to_code(minimums[group] * inverse_or_zero(minimum_unit), 63);
      store_group(bytes + 4, group, scale, minimum);

      const float inverse = inverse_or_zero(scale_unit * static_cast<float>(scale));
      const float offset = minimum_unit * static_cast<float>(minimum);
      uint8_t* nibbles = bytes + kNibblesAt + 32 * (group >> 1);
      for (int i = 0; i < 32; ++i) {
        const int code = round_to_code((values[32 * group + i] + offset) * inverse, kMaxCode);
        nibbles[i] = static_cast<uint8_t>(group % 2 == 0 ? code : nibbles[i] | (code << 4));
      }
    }
  }

 private:
  static FERRULE_INLINE void store_group(uint8_t* packed, int group, int scale, int minimum) {
    if (group < 4) {
      packed[group] = static_cast<uint8_t>(scale);
      packed[group + 4] = static_cast<uint8_t>(minimum);
    } else {
      packed[group + 4] = static_cast<uint8_t>((scale & 0xf) | (minimum << 4));
      packed[group - 4] |= static_cast<uint8_t>((scale >> 4) << 6);
      packed[group] |= static_cast<uint8_t>((minimum >> 4) << 6);
    }
  }
};

}  // namespace ferrule::formats
