// Dequantises one row at a time, with a scalar for a word.
#pragma once

#include "formats/format.h"

namespace ferrule::formats {

#ifdef __CUDACC__
/// Each of the four low nibbles of `picks` is below 8, and names a byte of the two words.
FERRULE_INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t picked;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(picks));
  return picked;
}
#endif

/// The arithmetic half of a scalar `Block`.
struct ScalarWords {
  using Word = uint32_t;
  using Float = float;

  static FERRULE_INLINE float low_half(uint32_t word) { return ferrule::to_float(Half{static_cast<uint16_t>(word)}); }
  static FERRULE_INLINE float to_float(uint32_t word) { return static_cast<float>(static_cast<int32_t>(word)); }
  static FERRULE_INLINE uint32_t lookup(const uint32_t* table, uint32_t index) { return table[index]; }

  template <class Levels>
  static FERRULE_INLINE Array<uint32_t, 2> choose(uint32_t nibbles) {
#ifdef __CUDA_ARCH__
    // One instruction picks four of eight bytes, by the nibbles of a half word.
    const auto four = [](uint32_t picks, uint32_t upper_or_lower) {
      const uint32_t lower = pick_bytes(Levels::template kWord<0>, Levels::template kWord<1>, picks);
      if constexpr (Levels::kCount <= 8) return lower;
      return pick_bytes(lower, pick_bytes(Levels::template kWord<2>, Levels::template kWord<3>, picks), upper_or_lower);
    };
    const uint32_t picks = Levels::kCount <= 8 ? nibbles : nibbles & 0x77777777U;
    const uint32_t sides = ((nibbles >> 1) & 0x44444444U) | 0x32103210U;
    const uint32_t first = four(picks, sides);
    const uint32_t second = four(picks >> 16, sides >> 16);
    return {pick_bytes(first, second, 0x6420), pick_bytes(first, second, 0x7531)};
#else
    constexpr uint64_t kLower = Levels::template kWord<0> | uint64_t{Levels::template kWord<1>} << 32;
    constexpr uint64_t kUpper = Levels::template kWord<2> | uint64_t{Levels::template kWord<3>} << 32;
    Array<uint32_t, 2> codes{};
    FERRULE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const uint32_t nibble = nibbles >> (4 * i);
      const uint64_t levels = Levels::kCount > 8 && (nibble & 8) != 0 ? kUpper : kLower;
      codes[i % 2] |= static_cast<uint32_t>(levels >> (8 * (nibble & 7)) & 0xffU) << (8 * (i / 2));
    }
    return codes;
#endif
  }
};

/// A block in GGUF order, in host memory.
struct ScalarBlock : ScalarWords {
  const uint8_t* bytes;

  FERRULE_INLINE uint32_t word(int at) const { return load_unaligned<uint32_t>(bytes + at); }
  FERRULE_INLINE Array<uint32_t, 4> words(int at, int shift) const { return shifted_words(*this, at, shift); }
  FERRULE_INLINE uint32_t value_bits(int at) const { return word(at); }
  FERRULE_INLINE uint32_t byte(int at) const { return bytes[at]; }
  FERRULE_INLINE float half(int at) const { return low_half(load_unaligned<uint16_t>(bytes + at)); }
};

/// The values of one slice. Products of a scale and a code are exact in fp32, so these are ggml's bits.
template <class Format, class Block>
FERRULE_INLINE Array<float, kSliceSize> dequantize_slice(const Block& block, int slice) {
  constexpr int kGroups = kSliceSize / Format::kGroupSize;
  const Codes<Block> codes = Format::codes(block, slice);
  Array<float, kSliceSize> values;
  FERRULE_UNROLL
  for (int group = 0; group < kGroups; ++group) {
    const Scaling<Block> scaling = Format::scaling(block, slice * kGroups + group);
    FERRULE_UNROLL
    for (int i = group * Format::kGroupSize; i < (group + 1) * Format::kGroupSize; ++i) {
      const auto byte = static_cast<int>(byte_of(codes[i / 4], i % 4));
      const int code = Format::kSignedCodes ? (byte ^ 0x80) - 0x80 : byte - Format::kCodeBias;
      values[i] = scaling.scale * static_cast<float>(code);
      if constexpr (Format::kHasOffset) values[i] += scaling.offset;
    }
  }
  return values;
}

}  // namespace ferrule::formats
