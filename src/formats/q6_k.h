// Q6_K: 16 groups of 16 six-bit codes, each with an int8 scale.
//
//     2 x 64 bytes of low nibbles | 2 x 32 bytes of top bit pairs | 16 int8 scales | fp16 unit of scales
//
// In each half of the block, slices 0 and 1 are the low nibbles of the 64 bytes and slices 2 and 3 the high ones.
// Slice i has bit pair i of the 32 bytes.
#pragma once

#include "formats/rounding.h"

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

  /// Rounds to the nearest code, with each group's extreme at -32. ggml searches further, so its bytes differ.
  template <class Values>
  static FERRULE_INLINE void quantize_block(const Values& values, uint8_t* bytes) {
    float scales[16];
    for (int group = 0; group < 16; ++group) scales[group] = extreme_of(values, 16 * group, 16) / -kCodeBias;
    const float unit = store_half(bytes + kShortFieldAt, extreme_of(scales, 0, 16) / -128);

    for (int i = 0; i < kScalesAt; ++i) bytes[i] = 0;
    for (int group = 0; group < 16; ++group) {
      const int scale = round_to_code(scales[group] * inverse_or_zero(unit) + 128, 255) - 128;
      bytes[kScalesAt + group] = static_cast<uint8_t>(scale);

      const float inverse = inverse_or_zero(unit * static_cast<float>(scale));
      const int slice = group / 2;
      for (int i = 16 * group; i < 16 * (group + 1); ++i) {
        const int code = round_to_code(values[i] * inverse + kCodeBias, kMaxCode);
        bytes[nibbles_at(slice) + i % 32] |= static_cast<uint8_t>((code & 0xf) << nibble_shift(slice));
        bytes[pairs_at(slice) + i % 32] |= static_cast<uint8_t>((code >> 4) << pair_shift(slice));
      }
    }
  }

 private:
  static FERRULE_INLINE int nibbles_at(int slice) { return 64 * (slice >> 2) + 32 * (slice & 1); }
  static FERRULE_INLINE int nibble_shift(int slice) { return 2 * (slice & 2); }
  static FERRULE_INLINE int pairs_at(int slice) { return 128 + 32 * (slice >> 2); }
  static FERRULE_INLINE int pair_shift(int slice) { return 2 * (slice & 3); }
};

}  // namespace ferrule::formats
