// IQ3_XXS and IQ3_S: each run is two points of a code book, with signs. Slices have 4-bit scales.
#pragma once

#include "formats/points.h"

namespace ferrule::formats {

/// fp16 unit of scales | 64 bytes of point numbers | 8 x (4 x 7 sign bits, scale)
struct IQ3_XXS : Format<QuantType::kIQ3_XXS, 256, 98> {
  static constexpr int kCodeBias = 64;
  using Choices = Levels<kCodeBias, 4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62>;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    const auto signs = block.word(66 + 4 * slice);
    const auto point = [&](int index) FERRULE_INLINE_LAMBDA {
      return Block::lookup(kIq3XxsPoints, field<8>(block, 2 + 8 * slice, index));
    };
    return run_levels<Choices, Block>([&](int run) FERRULE_INLINE_LAMBDA {
      return point(2 * run) | (point(2 * run + 1) << 4) | even_signs<3>(signs >> (7 * run));
    });
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    return {block.half(0) * 0.25F * Block::to_float((block.word(66 + 4 * group) >> 27) | 1U)};
  }
};

/// fp16 unit of scales | 64 low bytes of point numbers | their ninth bits | 32 bytes of signs | 8 scales
struct IQ3_S : Format<QuantType::kIQ3_S, 256, 110> {
  static constexpr int kCodeBias = 16;
  static constexpr int kMaxCode = 31;
  using Choices = Levels<kCodeBias, 1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15>;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    const auto high = field<8>(block, 66, slice);
    const auto signs = block.word(74 + 4 * slice);
    const auto point = [&](int index) FERRULE_INLINE_LAMBDA {
      return Block::lookup(kIq3SPoints, field<8>(block, 2 + 8 * slice, index) | ((high << (8 - index)) & 0x100U));
    };
    return run_levels<Choices, Block>([&](int run) FERRULE_INLINE_LAMBDA {
      return point(2 * run) | (point(2 * run + 1) << 4) | eight_signs<3>(signs >> (8 * run));
    });
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    return {block.half(0) * Block::to_float(2U * field<4>(block, 106, group) + 1U)};
  }
};

}  // namespace ferrule::formats
