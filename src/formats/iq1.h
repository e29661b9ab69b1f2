// IQ1_S and IQ1_M: each run is a point of a code book, with coordinates -1, 0 and 1, moved up or down by 1/8.
#pragma once

#include "formats/points.h"

namespace ferrule::formats {

template <QuantType kId, int kBytes>
struct Iq1Block : Format<kId, 256, kBytes> {
  static constexpr int kCodeBias = 9;
  static constexpr int kMaxCode = 18;
  /// In eighths.
  using Iq1Levels = Levels<kCodeBias, -7, 1, 9, 0, -9, -1, 7>;
  static constexpr uint32_t kMovedDown = 0x44444444U;
};

/// fp16 unit of scales | 32 low bytes of point numbers | 8 x (4 x their 3 top bits, 3-bit scale, the move's sign)
struct IQ1_S : Iq1Block<QuantType::kIQ1_S, 50> {
  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    const auto low = block.word(2 + 4 * slice);
    const auto high = field<16>(block, 34, slice);
    const auto move = (high >> 15) * kMovedDown;
    return run_levels<Iq1Levels, Block>([&](int run) FERRULE_INLINE_LAMBDA {
      return Block::lookup(kIq1Points, byte_of(low, run) | ((high << 8 >> (3 * run)) & 0x700U)) | move;
    });
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    return {block.half(0) * 0.125F * Block::to_float(((field<16>(block, 34, group) >> 11) & 0xeU) | 1U)};
  }
};

/// 32 low bytes of point numbers | 32 x (their 3 top bits, the move's sign) |
/// 4 x (4 x 3-bit scale, 4 bits of fp16 unit)
struct IQ1_M : Iq1Block<QuantType::kIQ1_M, 56> {
  static constexpr int kGroupSize = 16;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    const auto low = block.word(4 * slice);
    const auto nibbles = field<16>(block, 32, slice);
    return run_levels<Iq1Levels, Block>([&](int run) FERRULE_INLINE_LAMBDA {
      const auto high = nibbles >> (4 * run);
      return Block::lookup(kIq1Points, byte_of(low, run) | ((high & 7U) << 8)) | ((high >> 3) & 1U) * kMovedDown;
    });
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int group) {
    const auto tops = ((block.word(48) >> 12) & 0x000f000fU) | ((block.word(52) >> 4) & 0x0f000f00U);
    const auto scale = (field<16>(block, 48, group >> 2) >> (3 * (group & 3))) & 7U;
    return {Block::low_half(tops | (tops >> 12)) * 0.125F * Block::to_float(2U * scale + 1U)};
  }
};

}  // namespace ferrule::formats
