// Q4_K: 8 groups of 32 four-bit codes, each with a 6-bit scale and a 6-bit minimum.
//
//     fp16 unit of scales | fp16 unit of minimums | 12 bytes of scales and minimums | 4 x 32 bytes
//
// Each run of 32 bytes holds one group in its low nibbles and the next in its high ones.
#pragma once

#include "formats/scale_search.h"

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

  template <class Values>
  static FERRULE_INLINE void quantize_block(const Values& values, const float* importance, uint8_t* bytes) {
    store_slice_fields<4, 0>(search<kMaxCode>(values, importance, bytes).codes, bytes + kNibblesAt);
  }

  /// Writes the first 16 bytes, for codes up to `kHighest`.
  template <int kHighest, class Values>
  static FERRULE_INLINE ScaledGroups<32> search(const Values& values, const float* importance, uint8_t* bytes) {
    const auto found =
        search_scaled_groups<EvenGrid<0, kHighest>, 32, EvenGrid<0, 63>, true>(values, importance, bytes);
    for (int group = 0; group < 8; ++group) store_group(bytes + 4, group, found.scales[group], found.minimums[group]);
    return found;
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
