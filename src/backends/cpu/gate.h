// The activations of gates.
#pragma once

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/pairs.h"
#include "kernel/sigmoid.h"

namespace ferrule::cpu {

template <class Simd>
FERRULE_INLINE typename Simd::Floats sigmoid(typename Simd::Floats gates) {
  using Floats = typename Simd::Floats;
  // 2^f for |f| <= 1/2, within 2e-7 of its value, from the highest power down.
  constexpr float kTerms[] = {1.327647e-3F, 9.675541e-3F, 5.550713e-2F, 2.402212e-1F, 6.931470e-1F, 1.0F};
  // Below the first, the power is lost in the sum. At the second it is infinite.
  const Floats least = Simd::splat(2 * kSigmoidShift);
  const Floats most = Simd::splat(128.0F);

  const Floats exponent =
      Simd::clamp(Simd::fma(gates, Simd::splat(kMinusLog2E), Simd::splat(kSigmoidShift)), least, most);
  const Floats biased = exponent + (kRoundingBias + 127);
  const Floats fraction = exponent - (biased - (kRoundingBias + 127));
  Floats power = Simd::splat(kTerms[0]);
  FERRULE_UNROLL
  for (int i = 1; i < 6; ++i) power = Simd::fma(power, fraction, Simd::splat(kTerms[i]));
  const auto whole_power = bit_cast<Floats>(bit_cast<typename Simd::Words>(biased) << 23);
  return kSigmoidUnit / Simd::fma(power, whole_power, Simd::splat(kSigmoidUnit));
}

template <class Simd>
FERRULE_INLINE Pair<Simd> activated(Activation activation, const Pair<Simd>& gates) {
  const Pair<Simd> sigmoids{sigmoid<Simd>(gates.first), sigmoid<Simd>(gates.second)};
  return activation == Activation::kSilu ? sigmoids * gates : sigmoids;
}

template <class Simd, class T>
void gate(const GateArgs& args, const Queue& queue) {
  parallel_for(queue, args.out.count, 3 * args.out.row_bytes(), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const void* gates = args.gate.row(row);
      const T* factors = args.factor.row<T>(row);
      T* out = args.out.row<T>(row);
      for_each_pair<Simd>(0, args.out.width, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
        auto values = Pair<Simd>::template load<T>(gates, args.gate.dtype, i, count);
        if (args.activates) values = activated(args.activation, values);
        if (factors != nullptr) values = values * Pair<Simd>::load(factors + i, count);
        values.store(out + i, count);
      });
    }
  });
}

}  // namespace ferrule::cpu
