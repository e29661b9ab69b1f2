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

  /// 2^f for |f| <= 1/2, within 2e-7 of its value.
  static FERRULE_INLINE typename Simd::Floats of_small(typename Simd::Floats fraction) {
    constexpr float kTerms[] = {1.327647e-3F, 9.675541e-3F, 5.550713e-2F, 2.402212e-1F, 6.931470e-1F, 1.0F};
    auto power = Simd::splat(kTerms[0]);
    FERRULE_UNROLL
    for (int i = 1; i < 6; ++i) power = Simd::fma(power, fraction, Simd::splat(kTerms[i]));
    return power;
  }

  /// For exponents from -127, which gives 0, to 128, which gives infinity.
  static FERRULE_INLINE PowerOfTwo of(typename Simd::Floats exponent) {
    const auto biased = exponent + (kRoundingBias + 127);
    return {of_small(exponent - (biased - (kRoundingBias + 127))),
            bit_cast<typename Simd::Floats>(bit_cast<typename Simd::Words>(biased) << 23)};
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
  if constexpr (requires { Simd::scale(gates, gates); }) {
    // This needs no clamp. An infinite exponent has the fraction 0.
    const auto fraction = Simd::fraction(exponent);
    return kSigmoidUnit / (Simd::scale(PowerOfTwo<Simd>::of_small(fraction), exponent - fraction) + kSigmoidUnit);
  }
  // Below the lower bound, the power is lost in the sum.
  const auto power = PowerOfTwo<Simd>::of(Simd::clamp(exponent, Simd::splat(2 * kSigmoidShift), Simd::splat(128.0F)));
  return kSigmoidUnit / Simd::fma(power.of_fraction, power.of_whole, Simd::splat(kSigmoidUnit));
}

/// log(1 + e^x) = max(x, 0) + 2 atanh(z), where z is at most 1/3.
template <class Simd>
FERRULE_INLINE typename Simd::Floats softplus(typename Simd::Floats values) {
  const auto power = exp2<Simd>((values < 0 ? values : -values) * kLog2E);
  const auto z = power / (power + 2.0F);
  auto series = Simd::splat(2.0F / 13);
  FERRULE_UNROLL
  for (int odd = 11; odd > 0; odd -= 2) series = Simd::fma(series, z * z, Simd::splat(2.0F / static_cast<float>(odd)));
  return Simd::fma(series, z, values < 0 ? 0.0F : values);
}

template <class Simd>
FERRULE_INLINE typename Simd::Floats tanh(typename Simd::Floats values) {
  const auto squares = values * values;
  return squares < kSmallTanhSquare ? small_tanh(values) : sigmoid<Simd>(values * 2.0F) * 2.0F - 1.0F;
}

}  // namespace ferrule::cpu
