// Codes that nibbles choose from a short list.
#pragma once

#include "formats/format.h"

namespace ferrule::formats {

/// Up to 16 codes: each of the values plus the bias.
template <int kBias, int... kValues>
struct Levels {
  static constexpr int kCount = sizeof...(kValues);

  /// Codes 4 * kIndex to 4 * kIndex + 3.
  template <int kIndex>
  static constexpr uint32_t kWord = [] {
    constexpr int kAll[16] = {(kValues + kBias)...};
    uint32_t word = 0;
    for (int i = 0; i < 4; ++i) word |= (static_cast<uint32_t>(kAll[4 * kIndex + i]) & 0xffU) << (8 * i);
    return word;
  }();
};

/// The codes that the low nibbles of 16 bytes choose, and then those of the high ones.
template <class Choices, class Block>
FERRULE_INLINE Codes<Block> nibble_levels(const Block& block, int at) {
  const auto nibbles = block.words(at, 0);
  Codes<Block> codes;
  FERRULE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const auto chosen = Block::template choose<Choices>(nibbles[i]);
    codes[i] = chosen[0];
    codes[i + 4] = chosen[1];
  }
  return codes;
}

}  // namespace ferrule::formats
