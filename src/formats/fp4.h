// MXFP4 and NVFP4: nibbles that are floats of 2 exponent bits and 1 fraction bit. Codes are twice their values.
#pragma once

#include "formats/levels.h"

namespace ferrule::formats {

template <QuantType kId, int kValues, int kBytes>
struct Fp4Block : Format<kId, kValues, kBytes> {
  static constexpr int kCodeBias = 12;
  static constexpr int kMaxCode = 24;
  using Fp4Levels = Levels<kCodeBias, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;
};

/// a byte of exponent | 16 bytes
struct MXFP4 : Fp4Block<QuantType::kMXFP4, 32, 17> {
  static constexpr bool kSplitsByWords = true;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int /*slice*/) {
    return nibble_levels<Fp4Levels>(block, 1);
  }

  /// 2^(exponent - 128), which is subnormal for the first two.
  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int /*group*/) {
    const auto exponent = block.byte(0);
    return {bit_cast<typename Block::Float>(exponent < 2U ? (exponent + 1U) << 21 : (exponent - 1U) << 23)};
  }
};

/// 4 unsigned FP8 scales | 4 x 8 bytes, each with 8 values in its low nibbles and the next 8 in its high ones
struct NVFP4 : Fp4Block<QuantType::kNVFP4, 64, 36> {
  static constexpr int kGroupSize = 16;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    const Codes<Block> halves = nibble_levels<Fp4Levels>(block, 4 + 16 * slice);
    return {halves[0], halves[1], halves[4], halves[5], halves[2], halves[3], halves[6], halves[7]};
  }

  /// Within an fp16, an FP8 number's bits stand for 2^-8 of it. The NaN, 0x7f, counts as zero.
  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    const auto bits = byte_of(block.word(0), group);
    return {Block::low_half(bits == 0x7fU ? bits ^ 0x7fU : (bits & 0x7fU) << 7) * 0x1p7F};
  }
};

}  // namespace ferrule::formats
