// The activations of gates.
#pragma once

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/pairs.h"
#include "backends/cpu/simd/powers.h"

namespace ferrule::cpu {

template <class Simd>
FERRULE_INLINE Pair<Simd> activated(Activation activation, const Pair<Simd>& gates) {
  const Pair<Simd> sigmoids{sigmoid<Simd>(gates.first), sigmoid<Simd>(gates.second)};
  return activation == Activation::kSilu ? sigmoids * gates : sigmoids;
}

template <class Simd>
FERRULE_INLINE Pair<Simd> apply_activation(ActivationFn activation, const Pair<Simd>& x) {
  if (activation == ActivationFn::kNone) return x;
  const auto gates =
      activation == ActivationFn::kGelu ? Pair<Simd>{gelu_argument(x.first), gelu_argument(x.second)} : x;
  const Pair<Simd> sigmoids = activated(Activation::kSigmoid, gates);
  return activation == ActivationFn::kSigmoid ? sigmoids : sigmoids * x;
}

template <class Simd, class T>
void gate(const GateArgs& args, const Queue& queue) {
  parallel_for(queue, args.out.count, 3 * args.out.row_bytes(), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const void* gates = args.gate.row(row);
      const void* factors = args.factor.row(row);
      const void* addends = args.addend.row(row);
      T* out = args.out.row<T>(row);
      for_each_pair<Simd>(0, args.out.width, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
        const auto load = [&](const void* from, DType dtype)
                              FERRULE_INLINE_LAMBDA { return Pair<Simd>::template load<T>(from, dtype, i, count); };
        auto values = apply_activation(args.activation, load(gates, args.gate.dtype));
        if (factors != nullptr) values = values * load(factors, args.factor.dtype);
        if (addends != nullptr) values = values + load(addends, args.addend.dtype);
        values.store(out + i, count);
      });
    }
  });
}

}  // namespace ferrule::cpu
