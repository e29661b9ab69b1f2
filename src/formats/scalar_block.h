// Decoding one row at a time, with a scalar for a word.
#pragma once

#include "formats/format.h"

namespace ferrule::formats {

/// The arithmetic half of a scalar `Block`.
struct ScalarWords {
  using Word = uint32_t;
  using Float = float;

  static FERRULE_INLINE float low_half(uint32_t word) { return ferrule::to_float(Half{static_cast<uint16_t>(word)}); }
  static FERRULE_INLINE float to_float(uint32_t word) { return static_cast<float>(static_cast<int32_t>(word)); }
  static FERRULE_INLINE uint32_t lookup(const uint32_t* table, uint32_t index) { return table[index]; }
};

/// A block in GGUF order, in host memory.
struct ScalarBlock : ScalarWords {
  const uint8_t* bytes;

  FERRULE_INLINE uint32_t word(int at) const { return load_unaligned<uint32_t>(bytes + at); }
  FERRULE_INLINE Array<uint32_t, 4> words(int at, int shift) const { return shifted_words(*this, at, shift); }
  FERRULE_INLINE float half(int at) const { return low_half(load_unaligned<uint16_t>(bytes + at)); }
};

/// The values of one slice. Products of a scale and a code are exact in fp32, so these are ggml's bits.
template <class Format, class Block>
FERRULE_INLINE Array<float, kSliceSize> decode_slice(const Block& block, int slice) {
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
