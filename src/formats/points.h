// What the formats with code books share. A slice is 4 runs of 8 values.
//
// A run's word has the nibbles that choose its codes: values 0 to 3 in the low ones, and 4 to 7 in the high ones. The
// code book gives a nibble's lower bits, and a sign is the bit above them.
#pragma once

#include "formats/code_books.h"
#include "formats/levels.h"

namespace ferrule::formats {

/// `run_nibbles(run)` gives a run's word.
template <class Choices, class Block, class RunNibbles>
FERRULE_INLINE Codes<Block> run_levels(const RunNibbles& run_nibbles) {
  Codes<Block> codes;
  FERRULE_UNROLL
  for (int run = 0; run < 4; ++run) {
    const auto chosen = Block::template choose<Choices>(run_nibbles(run));
    codes[2 * run] = chosen[0];
    codes[2 * run + 1] = chosen[1];
  }
  return codes;
}

/// Moves bits 0 to 6 to bit `kBit` of the nibbles of values 0 to 6.
template <int kBit, class Word>
FERRULE_INLINE Word seven_signs(const Word& bits) {
  return ((bits & 0x7fU) * (0x00204081U << kBit)) & (0x11111111U << kBit);
}

template <int kBit, class Word>
FERRULE_INLINE Word eight_signs(const Word& bits) {
  return seven_signs<kBit>(bits) | ((bits & 0x80U) << (21 + kBit));
}

/// The eighth sign is not stored: it makes the number of negative values even. The multiplication sums the others.
template <int kBit, class Word>
FERRULE_INLINE Word even_signs(const Word& bits) {
  const Word seven = seven_signs<kBit>(bits);
  return seven | ((seven * 0x11111111U) & (0x10000000U << kBit));
}

}  // namespace ferrule::formats
