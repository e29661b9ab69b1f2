// Powers of two, and what is made of them.
#pragma once

#include "backends/cpu/simd/vectors.h"
#include "kernel/sigmoid.h"

namespace ferrule::cpu {

/// 2^exponent is their product.
template <class Simd>
struct PowerOfTwo {
  typename Simd::Floats of_fraction;
  typename Simd::Floats of_whole;

  /// For exponents from -127, which gives 0, to 128, which gives infinity.
  static FERRULE_INLINE PowerOfTwo of(typename Simd::Floats exponent) {
    // 2^f for |f| <= 1/2, within 2e-7 of its value, from the highest power down.
    constexpr float kTerms[] = {1.327647e-3F, 9.675541e-3F, 5.550713e-2F, 2.402212e-1F, 6.931470e-1F, 1.0F};
    const auto biased = exponent + (kRoundingBias + 127);
    const auto fraction = exponent - (biased - (kRoundingBias + 127));
    auto power = Simd::splat(kTerms[0]);
    FERRULE_UNROLL
    for (int i = 1; i < 6; ++i) power = Simd::fma(power, fraction, Simd::splat(kTerms[i]));
    return {power, bit_cast<typename Simd::Floats>(bit_cast<typename Simd::Words>(biased) << 23)};
  }
};

template <class Simd>
FERRULE_INLINE typename Simd::Floats exp2(typename Simd::Floats exponent) {
  const auto power = PowerOfTwo<Simd>::of(Simd::clamp(exponent, Simd::splat(-127.0F), Simd::splat(128.0F)));
  return power.of_fraction * power.of_whole;
}

template <class Simd>
FERRULE_INLINE float exp2(float exponent) {
  return exp2<Simd>(Simd::splat(exponent))[0];
}

template <class Simd>
FERRULE_INLINE typename Simd::Floats sigmoid(typename Simd::Floats gates) {
  const auto exponent = Simd::fma(gates, Simd::splat(kMinusLog2E), Simd::splat(kSigmoidShift));
  // Below the lower bound, the power is lost in the sum.
  const auto power = PowerOfTwo<Simd>::of(Simd::clamp(exponent, Simd::splat(2 * kSigmoidShift), Simd::splat(128.0F)));
  return kSigmoidUnit / Simd::fma(power.of_fraction, power.of_whole, Simd::splat(kSigmoidUnit));
}

template <class Simd>
FERRULE_INLINE typename Simd::Floats tanh(typename Simd::Floats values) {
  const auto squares = values * values;
  return squares < kSmallTanhSquare ? small_tanh(values) : sigmoid<Simd>(values * 2.0F) * 2.0F - 1.0F;
}

}  // namespace ferrule::cpu
