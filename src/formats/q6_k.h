// Q6_K: 16 groups of 16 six-bit codes, each with an int8 scale.
//
//     2 x 64 bytes of low nibbles | 2 x 32 bytes of top bit pairs | 16 int8 scales | fp16 unit of scales
//
// In each half of the block, slices 0 and 1 are the low nibbles of the 64 bytes and slices 2 and 3 the high ones.
// Slice i has bit pair i of the 32 bytes.
#pragma once

#include "formats/scale_search.h"

namespace ferrule::formats {

struct Q6_K : Format<QuantType::kQ6_K, 256, 210> {
  static constexpr int kGroupSize = 16;
  static constexpr int kMaxCode = 63;
  static constexpr int kCodeBias = 32;
  static constexpr bool kCanQuantize = true;
  static constexpr bool kSplitsByWords = true;
  static constexpr int kScalesAt = 192;
  static constexpr int kShortFieldAt = 208;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    return merged(slice_fields<4>(block, nibbles_at(slice), nibble_shift(slice)),
                  slice_fields<2, 4>(block, pairs_at(slice), pair_shift(slice)));
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    // In a word's top byte the scale has its sign, and is 2^24 times too large.
    const auto scale = (block.word(kScalesAt + (group & ~3)) << (24 - 8 * (group & 3))) & 0xff000000U;
    return {block.half(kShortFieldAt) * 0x1p-24F * Block::to_float(scale)};
  }

  template <class Values>
  static FERRULE_INLINE void quantize_block(const Values& values, const float* importance, uint8_t* bytes) {
    const auto found = search_scaled_groups<EvenGrid<-32, 31>, 16, EvenGrid<-128, 127>, false>(values, importance,
                                                                                               bytes + kShortFieldAt);
    for (int half = 0; half < 2; ++half) store_nibbles(found.codes + 128 * half, 64, bytes + 64 * half);
    store_slice_fields<2, 4>(found.codes, bytes + pairs_at(0));
    for (int group = 0; group < 16; ++group) bytes[kScalesAt + group] = static_cast<uint8_t>(found.scales[group]);
  }

 private:
  static FERRULE_INLINE int nibbles_at(int slice) { return 64 * (slice >> 2) + 32 * (slice & 1); }
  static FERRULE_INLINE int nibble_shift(int slice) { return 2 * (slice & 2); }
  static FERRULE_INLINE int pairs_at(int slice) { return 128 + 32 * (slice >> 2); }
  static FERRULE_INLINE int pair_shift(int slice) { return 2 * (slice & 3); }
};

}  // namespace ferrule::formats
