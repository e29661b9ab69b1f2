// Q4_0, Q4_1, Q5_0 and Q5_1: 32 values in the nibbles of 16 bytes.
//
//     fp16 scale | fp16 offset (the _1 types) | 32 fifth bits (the Q5 types) | 16 bytes
//
// The low nibbles are values 0 to 15. Without an offset, codes are centred on zero.
#pragma once

#include "formats/scale_search.h"

namespace ferrule::formats {

template <QuantType kId, int kBits, bool kOffset>
struct NibbleBlock : Format<kId, 32, (kOffset ? 4 : 2) + kBits * 4> {
  static constexpr int kMaxCode = (1 << kBits) - 1;
  static constexpr int kCodeBias = kOffset ? 0 : 1 << (kBits - 1);
  static constexpr bool kHasOffset = kOffset;
  static constexpr bool kCanQuantize = true;
  static constexpr bool kSplitsByWords = true;
  static constexpr int kFifthBitsAt = kOffset ? 4 : 2;
  static constexpr int kNibblesAt = kFifthBitsAt + (kBits == 5 ? 4 : 0);

  template <class Block>
  static FERRULE_INLINE Codes<Block> codes(const Block& block, int /*slice*/) {
    const auto nibbles = block.words(kNibblesAt, 0);
    Codes<Block> codes;
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i) {
      codes[i] = nibbles[i] & kLowNibbles;
      codes[i + 4] = (nibbles[i] >> 4) & kLowNibbles;
    }
    if constexpr (kBits == 5) {
      const auto fifth_bits = block.value_bits(kFifthBitsAt);
      FERRULE_UNROLL
      for (int i = 0; i < kSliceWords; ++i) codes[i] |= spread_bits<4>(fifth_bits >> (4 * i));
    }
    return codes;
  }

  template <class Block>
  static FERRULE_INLINE Scaling<Block> scaling(const Block& block, int /*group*/) {
    if constexpr (kOffset) {
      const auto halves = block.word(0);
      return {Block::low_half(halves), Block::low_half(halves >> 16)};
    } else {
      return {block.half(0)};
    }
  }

  /// Without `importance`, the bytes are those of the `gguf` package.
  template <class Values>
  static FERRULE_INLINE void quantize_block(const Values& values, const float* importance, uint8_t* bytes) {
    uint8_t codes[32];
    if (importance == nullptr) {
      round_codes(values, bytes, codes);
    } else {
      search_codes(values, importance, bytes, codes);
    }
    store_nibbles(codes, 16, bytes + kNibblesAt);
    if constexpr (kBits == 5) {
      uint32_t fifth_bits = 0;
      for (int i = 0; i < 32; ++i) fifth_bits |= static_cast<uint32_t>(codes[i] >> 4) << i;
      for (int i = 0; i < 4; ++i) bytes[kFifthBitsAt + i] = static_cast<uint8_t>(byte_of(fifth_bits, i));
    }
  }

 private:
  template <class Values>
  static FERRULE_INLINE void round_codes(const Values& values, uint8_t* bytes, uint8_t* codes) {
    float scale = 0.0F;
    float low = 0.0F;
    if constexpr (kOffset) {
      const Range range = range_of(values, 0, 32);
      low = range.low;
      scale = (range.high - low) / kMaxCode;
      store_half(bytes + 2, low);
    } else {
      scale = extreme_of(values, 0, 32) / -kCodeBias;
    }
    store_half(bytes, scale);
    const float inverse = inverse_or_zero(scale);
    for (int i = 0; i < 32; ++i) {
      codes[i] = static_cast<uint8_t>(truncate_to_code((values[i] - low) * inverse + (kCodeBias + 0.5F), kMaxCode));
    }
  }

  template <class Values>
  static FERRULE_INLINE void search_codes(const Values& values, const float* importance, uint8_t* bytes,
                                          uint8_t* codes) {
    const SearchedGroup<EvenGrid<-kCodeBias, kMaxCode - kCodeBias>, 32> group(values, importance, 0);
    if constexpr (kOffset) {
      const Fit fit = group.template best_scale_and_offset<false>();
      group.write_codes({store_half(bytes, fit.scale), store_half(bytes + 2, fit.offset)}, codes);
    } else {
      group.write_codes({store_half(bytes, group.best_scale().scale), 0.0F}, codes);
    }
  }
};

struct Q4_0 : NibbleBlock<QuantType::kQ4_0, 4, false> {};
struct Q4_1 : NibbleBlock<QuantType::kQ4_1, 4, true> {};
struct Q5_0 : NibbleBlock<QuantType::kQ5_0, 5, false> {};
struct Q5_1 : NibbleBlock<QuantType::kQ5_1, 5, true> {};

}  // namespace ferrule::formats
