// IQ2_XXS, IQ2_XS and IQ2_S: each run is a point of a code book, with signs. Groups have 4-bit scales.
#pragma once

#include "formats/points.h"

namespace ferrule::formats {

template <QuantType kId, int kBytes>
struct Iq2Block : Format<kId, 256, kBytes> {
  static constexpr int kCodeBias = 64;
  using Iq2Levels = Levels<kCodeBias, 8, 25, 43, 0, -8, -25, -43>;

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaled(const Block& block, const typename Block::Word& scale) {
    return {block.half(0) * 0.125F * Block::to_float(2U * scale + 1U)};
  }
};

/// fp16 unit of scales | 8 x (4 bytes of point numbers | 4 x 7 sign bits, scale)
struct IQ2_XXS : Iq2Block<QuantType::kIQ2_XXS, 66> {
  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    const auto points = block.word(2 + 8 * slice);
    const auto signs = block.word(6 + 8 * slice);
    return run_levels<Iq2Levels, Block>([&](int run) FERRULE_INLINE_LAMBDA {
      return Block::lookup(kIq2XxsPoints, byte_of(points, run)) | even_signs<2>(signs >> (7 * run));
    });
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    return scaled(block, block.word(6 + 8 * group) >> 28);
  }
};

/// fp16 unit of scales | 32 x (9 bits of point number, 7 sign bits) | 16 scales
struct IQ2_XS : Iq2Block<QuantType::kIQ2_XS, 74> {
  static constexpr int kGroupSize = 16;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    return run_levels<Iq2Levels, Block>([&](int run) FERRULE_INLINE_LAMBDA {
      const auto bits = field<16>(block, 2 + 8 * slice, run);
      return Block::lookup(kIq2XsPoints, bits & 0x1ffU) | even_signs<2>(bits >> 9);
    });
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    return scaled(block, field<4>(block, 66, group));
  }
};

/// fp16 unit of scales | 32 low bytes of point numbers | 32 bytes of signs | the numbers' top bit pairs | 16 scales
struct IQ2_S : Iq2Block<QuantType::kIQ2_S, 82> {
  static constexpr int kGroupSize = 16;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    const auto low = block.word(2 + 4 * slice);
    const auto signs = block.word(34 + 4 * slice);
    const auto high = field<8>(block, 66, slice);
    return run_levels<Iq2Levels, Block>([&](int run) FERRULE_INLINE_LAMBDA {
      const auto point = byte_of(low, run) | ((high << (8 - 2 * run)) & 0x300U);
      return Block::lookup(kIq2SPoints, point) | eight_signs<2>(signs >> (8 * run));
    });
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    return scaled(block, field<4>(block, 74, group));
  }
};

}  // namespace ferrule::formats
