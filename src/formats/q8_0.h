// Q8_0: fp16 scale | 32 int8 codes
#pragma once

#include "formats/rounding.h"

namespace ferrule::formats {

struct Q8_0 : Format<QuantType::kQ8_0, 32, 34> {
  static constexpr bool kSignedCodes = true;
  static constexpr bool kCanQuantize = true;
  static constexpr bool kSplitsByWords = true;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int /*slice*/) {
    return slice_fields<8>(block, 2, 0);
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int /*group*/) {
    return {block.half(0)};
  }

  template <class Values>
  static FERRULE_INLINE void quantize_block(const Values& values, const float* /*importance*/, uint8_t* bytes) {
    const float scale = magnitude(extreme_of(values, 0, 32)) / 127;
    const float inverse = inverse_or_zero(scale);
    store_half(bytes, scale);
    for (int i = 0; i < 32; ++i) bytes[2 + i] = static_cast<uint8_t>(round_away(values[i] * inverse));
  }
};

}  // namespace ferrule::formats
