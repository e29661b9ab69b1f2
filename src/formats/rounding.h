// What the quantisers share. Each step is one rounded fp32 operation, as in the `gguf` package.
#pragma once

#include "formats/format.h"

namespace ferrule::formats {

struct Range {
  float low;
  float high;
};

template <class Values>
FERRULE_INLINE Range range_of(const Values& values, int first, int count) {
  Range range{values[first], values[first]};
  for (int i = first + 1; i < first + count; ++i) {
    const float value = values[i];
    range.low = value < range.low || value != value ? value : range.low;
    range.high = value > range.high || value != value ? value : range.high;
  }
  return range;
}

/// The first value of the largest magnitude, with its sign. A NaN wins, so that it reaches the block's scale.
template <class Values>
FERRULE_INLINE float extreme_of(const Values& values, int first, int count) {
  float extreme = values[first];
  for (int i = first + 1; i < first + count; ++i) {
    const float value = values[i];
    extreme = magnitude_bits(value) > magnitude_bits(extreme) ? value : extreme;
  }
  return extreme;
}

FERRULE_INLINE float inverse_or_zero(float scale) { return scale == 0.0F ? 0.0F : 1.0F / scale; }

/// Truncates. What is not finite, as after a scale that underflowed, gives 0.
FERRULE_INLINE int truncate(float value) { return magnitude(value) < 0x1p30F ? static_cast<int>(value) : 0; }

FERRULE_INLINE int truncate_to_code(float value, int max_code) { return min_of(max_of(truncate(value), 0), max_code); }

/// Rounds halves away from zero.
FERRULE_INLINE int round_away(float value) {
  const int whole = truncate(value);
  return whole + truncate(2.0F * (value - static_cast<float>(whole)));
}

/// Stores a scale as fp16, and returns the value that dequantisation will see.
FERRULE_INLINE float store_half(uint8_t* bytes, float value) {
  const Half half = to_half(value);
  bytes[0] = static_cast<uint8_t>(half.bits);
  bytes[1] = static_cast<uint8_t>(half.bits >> 8);
  return to_float(half);
}

/// Writes the field of `kBits` bits that starts at bit `kFromBit` of 256 codes. Each run of 32 bytes holds
/// `8 / kBits` slices, the first in its low bits.
template <int kBits, int kFromBit>
FERRULE_INLINE void store_slice_fields(const uint8_t* codes, uint8_t* bytes) {
  constexpr int kPerByte = 8 / kBits;
  for (int run = 0; run < kBits; ++run) {
    for (int i = 0; i < kSliceSize; ++i) {
      int byte = 0;
      for (int slice = 0; slice < kPerByte; ++slice) {
        byte |= ((codes[kSliceSize * (kPerByte * run + slice) + i] >> kFromBit) & ((1 << kBits) - 1))
                << (kBits * slice);
      }
      bytes[kSliceSize * run + i] = static_cast<uint8_t>(byte);
    }
  }
}

/// Writes the low nibbles of `2 * count` codes. The first half goes to the bytes' low nibbles.
FERRULE_INLINE void store_nibbles(const uint8_t* codes, int count, uint8_t* bytes) {
  for (int i = 0; i < count; ++i) bytes[i] = static_cast<uint8_t>((codes[i] & 0xf) | (codes[count + i] << 4));
}

}  // namespace ferrule::formats
