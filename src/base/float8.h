// float8_e4m3fn: 4 exponent bits, 3 fraction bits, no infinity.
#pragma once

#include "base/scalar.h"

namespace ferrule {

inline constexpr float kLargestFp8 = 448.0F;
/// With it, the least positive code stands for 1 / (448 * 512 * 512), and an all-zero row has a finite scale.
inline constexpr float kLeastFp8Scale = 1.0F / (kLargestFp8 * 512);

/// The nearest code, ties to even, saturating. Takes a float, or a vector of them with its vector of words.
template <class Word = uint32_t, class Float>
FERRULE_INLINE Word fp8_code(const Float& value) {
  constexpr float kSubnormalRounder = 0x1p14F;  // Floats of this size are 2^-9 apart, as the subnormal codes are.
  const auto bits = bit_cast<Word>(value);
  const auto size = bit_cast<Float>(bits & 0x7fffffffU);
  const auto clamped = bit_cast<Word>(size < kLargestFp8 ? size : float{kLargestFp8});
  const Word normal = (clamped - ((127U - 7U) << 23) + 0x7ffffU + ((clamped >> 20) & 1U)) >> 20;
  const Word subnormal = bit_cast<Word>(size + kSubnormalRounder) & 0xffU;
  const Word code = (size < 0x1p-6F ? subnormal : normal) | ((bits >> 24) & 0x80U);
  return size >= 0.0F ? code : 0x7fU;
}

/// The value of the code in a word's low byte. It makes no subnormal float, which a processor may flush.
template <class Float = float, class Word>
FERRULE_INLINE Float fp8_value(const Word& code) {
  const Word size = code & 0x7fU;
  const Word normal = (size << 20) + ((127U - 7U) << 23);
  const auto subnormal = bit_cast<Word>(bit_cast<Float>(normal + (1U << 23)) - 0x1p-6F);
  return bit_cast<Float>((size < 8U ? subnormal : (size == 0x7fU ? normal | 0x7fc00000U : normal)) | (code & 0x80U)
                                                                                                         << 24);
}

/// |value|, or 0 for an infinity or a NaN.
template <class Word = uint32_t, class Float>
FERRULE_INLINE Float finite_magnitude(const Float& value) {
  const auto size = bit_cast<Float>(bit_cast<Word>(value) & 0x7fffffffU);
  return size <= 0x1.fffffep127F ? size : 0.0F;
}

}  // namespace ferrule
