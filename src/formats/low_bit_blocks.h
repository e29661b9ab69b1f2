// Formats whose values are -1, 0, 1 or 2 times the block's one fp16 scale.
#pragma once

#include "formats/format.h"

namespace ferrule::formats {

template <QuantType kId, int kValues, int kBytes, int kScaleAt>
struct LowBitBlock : Format<kId, kValues, kBytes> {
  static constexpr int kMaxCode = 3;
  static constexpr int kCodeBias = 1;
  static constexpr int kShortFieldAt = kScaleAt;

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int /*group*/) {
    return {block.half(kScaleAt)};
  }
};

/// scale | 128 bits, in order: a set one is +1, and a clear one -1
struct Q1_0 : LowBitBlock<QuantType::kQ1_0, 128, 18, 0> {
  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    const auto bits = block.word(2 + 4 * slice);
    Codes<Block> codes;
    FERRULE_UNROLL
    for (int i = 0; i < kSliceWords; ++i) codes[i] = spread_bits<1>(bits >> (4 * i));
    return codes;
  }
};

/// scale | 64 bit pairs, in order
struct Q2_0 : LowBitBlock<QuantType::kQ2_0, 64, 18, 0> {
  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    Codes<Block> codes;
    FERRULE_UNROLL
    for (int i = 0; i < kSliceWords; ++i) {
      const auto nibbles = field<8>(block, 2 + 8 * slice, i) * 0x1001U;
      codes[i] = (nibbles | (nibbles << 6)) & 0x03030303U;
    }
    return codes;
  }
};

/// 2 x 32 bytes of bit pairs | scale
struct TQ2_0 : LowBitBlock<QuantType::kTQ2_0, 256, 66, 64> {
  static constexpr bool kSplitsByWords = true;

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    return bit_pairs(block, 0, slice);
  }
};

/// 32 bytes of 5 digits | 16 bytes of 5 | 4 bytes of 4 | scale
///
/// A byte is a fraction in base 3. Each run of bytes gives all its first digits, then all its second ones, and so on.
struct TQ1_0 : LowBitBlock<QuantType::kTQ1_0, 256, 54, 52> {
  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int slice) {
    const bool in_first_run = slice < 5;
    const auto first = block.words(in_first_run ? 0 : 32, 0);
    const auto second = block.words(in_first_run ? 16 : 32, 0);
    const int place = in_first_run ? slice : 2 * (slice - 5);
    Codes<Block> codes;
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i) {
      codes[i] = digits(first[i], place);
      codes[i + 4] = digits(slice == 7 ? block.word(48) : second[i], slice == 7 ? i : place + (in_first_run ? 0 : 1));
    }
    return codes;
  }

 private:
  // Multiplying by a power of 3 drops the digits before this one, and by 3 again carries it out of the byte.
  template <class Word>
  static FERRULE_INLINE Word digits(const Word& bytes, int place) {
    constexpr uint32_t kEven = 0x00ff00ffU;
    const uint32_t power = place == 4 ? 81 : byte_of(0x1b090301U, place & 3);
    const Word even = ((bytes & kEven) * power & kEven) * 3U;
    const Word odd = (((bytes >> 8) & kEven) * power & kEven) * 3U;
    return ((even >> 8) & kEven) | (odd & ~kEven);
  }
};

}  // namespace ferrule::formats
