// The activations of gates.
#pragma once

#include <utility>

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/pairs.h"
#include "backends/cpu/simd/powers.h"
#include "kernel/activations.h"
#include "kernel/define.h"

namespace ferrule::cpu {

template <class Simd>
FERRULE_INLINE Pair<Simd> activated(Activation activation, const Pair<Simd>& gates) {
  const Pair<Simd> sigmoids{sigmoid<Simd>(gates.first), sigmoid<Simd>(gates.second)};
  return activation == Activation::kSilu ? sigmoids * gates : sigmoids;
}

/// For the convolution, which has SiLU, a sigmoid or neither.
template <class Simd>
FERRULE_INLINE Pair<Simd> apply_activation(ActivationFn activation, const Pair<Simd>& x) {
  if (activation == ActivationFn::kNone) return x;
  return activated(activation == ActivationFn::kSilu ? Activation::kSilu : Activation::kSigmoid, x);
}

template <class Simd>
struct PairMath {
  using Values = typename Simd::Floats;

  FERRULE_INLINE Values sigmoid(Values x) const { return cpu::sigmoid<Simd>(x); }
  FERRULE_INLINE Values fma(Values a, Values b, Values c) const { return Simd::fma(a, b, c); }
  FERRULE_INLINE Values exp2(Values x) const { return cpu::exp2<Simd>(x); }
  FERRULE_INLINE Values reciprocal(Values x) const { return 1.0F / x; }
  template <class Function>
  FERRULE_INLINE Pair<Simd> map(const Pair<Simd>& pair, const Function& function) const {
    return {function(pair.first), function(pair.second)};
  }
};

/// Every second value of the pair, from `kFirst` on.
template <int kFirst, class Simd, int... kLane>
FERRULE_INLINE typename Simd::Floats every_second(const Pair<Simd>& pair,
                                                  std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(pair.first, pair.second, (2 * kLane + kFirst)...);
}

/// From two pairs that follow each other to the even values and the odd ones.
template <class Simd>
FERRULE_INLINE void deinterleave(Pair<Simd>& low, Pair<Simd>& high) {
  constexpr std::make_integer_sequence<int, Simd::kLanes> kLanes;
  const Pair<Simd> even{every_second<0>(low, kLanes), every_second<0>(high, kLanes)};
  high = {every_second<1>(low, kLanes), every_second<1>(high, kLanes)};
  low = even;
}

/// Branches in the loop cost up to a third of its time. So a `kPlain` kernel has one activation and no options.
template <class Simd, class T, bool kPlain, ActivationFn kPlainActivation = ActivationFn::kNone>
void gate(const GateArgs& shared_args, const Queue& queue) {
  using Values = Pair<Simd>;
  parallel_for(queue, shared_args.out.count, 3 * shared_args.out.row_bytes(), [&](int64_t begin, int64_t end) {
    const GateArgs args = shared_args;  // The compiler knows that no store changes a copy.
    for (int64_t row = begin; row < end; ++row) {
      const void* gate_row = args.gate.row(row);
      const void* factor_row = args.factor.row(row);
      const void* addend_row = args.addend_row(row);
      T* out = args.out.row<T>(row);
      for_each_pair<Simd>(0, args.out.width, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
        Values gates;
        Values factors{};
        if (!kPlain && args.is_interleaved) {
          const T* both = static_cast<const T*>(gate_row) + 2 * i;
          gates = Values::load(both, 2 * count);
          if (2 * count > Values::kValues) factors = Values::load(both + Values::kValues, 2 * count - Values::kValues);
          deinterleave(gates, factors);
        } else {
          gates = Values::template load<T>(gate_row, args.gate.dtype, i, count);
          if (factor_row != nullptr) factors = Values::template load<T>(factor_row, args.factor.dtype, i, count);
        }
        if (!kPlain && args.clamps) clamp_operands(PairMath<Simd>{}, args, gates, factors);
        Values values =
            activate(PairMath<Simd>{}, kPlain ? kPlainActivation : args.activation, kPlain ? 1 : args.alpha, gates);
        if (factor_row != nullptr) values = values * factors;
        if (addend_row != nullptr) values = values + Values::template load<T>(addend_row, args.addend.dtype, i, count);
        values.store(out + i, count);
      });
    }
  });
}

template <class Simd, class T>
Kernel gate_kernel(const GateArgs& args) {
  using enum ActivationFn;
  if (args.alpha == 1 && !args.clamps && !args.is_interleaved) {
    if (args.activation == kNone) return make_kernel<gate<Simd, T, true>>(args.name());
    if (args.activation == kSilu) return make_kernel<gate<Simd, T, true, kSilu>>(args.name());
    if (args.activation == kSigmoid) return make_kernel<gate<Simd, T, true, kSigmoid>>(args.name());
    if (args.activation == kGelu) return make_kernel<gate<Simd, T, true, kGelu>>(args.name());
    if (args.activation == kGeluTanh) return make_kernel<gate<Simd, T, true, kGeluTanh>>(args.name());
  }
  return make_kernel<gate<Simd, T, false>>(args.name());
}

}  // namespace ferrule::cpu
