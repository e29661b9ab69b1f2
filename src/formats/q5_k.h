// Q5_K: Q4_K with a fifth bit for each code. Slice i has bit i of the 32 bytes.
//
//     Q4_K's 16 bytes of scales and minimums | 32 bytes of fifth bits | 4 x 32 bytes of nibbles
#pragma once

#include "formats/q4_k.h"

namespace ferrule::formats {

struct Q5_K : Format<QuantType::kQ5_K, 256, 176> {
  static constexpr int kMaxCode = 31;
  static constexpr bool kHasOffset = true;
  static constexpr bool kCanQuantize = true;
  static constexpr bool kSplitsByWords = true;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    return merged(slice_fields<4>(block, 48 + 32 * (slice >> 1), 4 * (slice & 1)),
                  slice_fields<1, 4>(block, 16, slice));
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    return Q4_K::scaling(block, group);
  }

  template <class Values>
  static FERRULE_INLINE void quantize_block(const Values& values, const float* importance, uint8_t* bytes) {
    const auto found = Q4_K::search<kMaxCode>(values, importance, bytes);
    store_slice_fields<1, 4>(found.codes, bytes + 16);
    store_slice_fields<4, 0>(found.codes, bytes + 48);
  }
};

}  // namespace ferrule::formats
