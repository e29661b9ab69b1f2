// IQ2_XXS: runs of 8 values, each a point of a code book with a pattern of signs.
//
//     fp16 unit of scales | 8 x (4 bytes of point numbers | 4 x 7 sign bits, 4-bit scale)
#pragma once

#include "formats/code_books.h"
#include "formats/format.h"

namespace ferrule::formats {

struct IQ2_XXS : Format<QuantType::kIQ2_XXS, 256, 66> {
  static constexpr bool kSignedCodes = true;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    const auto points = block.word(2 + 8 * slice);
    const auto sign_bits = block.word(6 + 8 * slice);
    Codes<Block> codes;
    FERRULE_UNROLL
    for (int run = 0; run < 4; ++run) {
      const auto point = byte_of(points, run);
      const auto signs = with_even_parity((sign_bits >> (7 * run)) & 0x7fU);
      codes[2 * run] = negate_bytes(Block::lookup(kIq2XxsPoints, point * 2U), signs);
      codes[2 * run + 1] = negate_bytes(Block::lookup(kIq2XxsPoints, point * 2U + 1U), signs >> 4);
    }
    return codes;
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    return {block.half(0) * (0.5F + Block::to_float(block.word(6 + 8 * group) >> 28)) * 0.25F};
  }

 private:
  // The eighth sign is not stored: it makes the number of negative values even.
  template <class Word>
  static FERRULE_INLINE Word with_even_parity(const Word& seven_bits) {
    Word parity = seven_bits ^ (seven_bits << 4);
    parity ^= parity << 2;
    parity ^= parity << 1;
    return seven_bits | (parity & 0x80U);
  }

  // No point has a zero, so adding 1 to a complemented byte never carries.
  template <class Word>
  static FERRULE_INLINE Word negate_bytes(const Word& bytes, const Word& signs) {
    const Word ones = spread_bits<0>(signs);
    return (bytes ^ (ones * 0xffU)) + ones;
  }
};

}  // namespace ferrule::formats
