// The activations of the elementwise kernel, for a CPU's vectors and a GPU thread's scalars alike.
//
// A `Math` class has the type `Values`, `fma`, `sigmoid`, `exp2` and `reciprocal` for it, and `map(batch, f)`.
// Every comparison here lets a NaN through.
#pragma once

#include "kernel/gate_args.h"
#include "kernel/sigmoid.h"

namespace ferrule {

/// The normal distribution's CDF. Its tail is computed directly, since 1 + erf(x) cancels where x is negative.
template <class Math, class Values>
FERRULE_INLINE Values normal_cdf(const Math& math, Values x) {
  // The tail is t * 2^(P(t) - x^2 log2(e) / 2) with t = 1 / (1 + |x| / 4). P is a least-squares fit at Chebyshev nodes
  // for |x| <= 14.5, which leaves a relative error of 3e-7.
  const auto line = [&](Values at, float slope, float intercept)
                        FERRULE_INLINE_LAMBDA { return math.fma(at, slope - Values{}, intercept - Values{}); };
  const Values t = math.reciprocal(line(x < 0.0F ? -x : x, 0.25F, 1.0F));
  // Estrin's scheme, since Horner's chain of multiply-adds would bound the speed by its latency.
  const Values t2 = t * t;
  const Values t4 = t2 * t2;
  const Values low = math.fma(line(t, 1.13398194F, 0.445377439F), t2, line(t, 1.46562064F, -3.32694674F));
  const Values high = math.fma(line(t, 1.81840146F, -3.8142972F), t2, line(t, 3.76250482F, -2.15625525F));
  const Values fit = math.fma(math.fma(t4, -0.328386754F - Values{}, high), t4, low);
  const Values tail = t * math.exp2(math.fma(x * x, -kLog2E / 2 - Values{}, fit));
  return x < 0.0F ? tail : 1.0F - tail;
}

template <class Math, class Batch>
FERRULE_INLINE Batch activate(const Math& math, ActivationFn activation, float alpha, const Batch& batch) {
  using Values = typename Math::Values;
  if (activation == ActivationFn::kNone) return batch;
  if (activation == ActivationFn::kSilu)
    return math.map(batch, [&](Values x) FERRULE_INLINE_LAMBDA { return math.sigmoid(x * alpha) * x; });
  if (activation == ActivationFn::kGeluTanh)
    return math.map(batch, [&](Values x) FERRULE_INLINE_LAMBDA { return math.sigmoid(gelu_argument(x)) * x; });
  if (activation == ActivationFn::kSigmoid)
    return math.map(batch, [&](Values x) FERRULE_INLINE_LAMBDA { return math.sigmoid(x); });
  if (activation == ActivationFn::kGelu)
    return math.map(batch, [&](Values x) FERRULE_INLINE_LAMBDA { return normal_cdf(math, x) * x; });
  if (activation == ActivationFn::kTanh) {
    return math.map(batch, [&](Values x) FERRULE_INLINE_LAMBDA {
      return x * x < kSmallTanhSquare ? small_tanh(x) : math.sigmoid(x * 2.0F) * 2.0F - 1.0F;
    });
  }
  if (activation == ActivationFn::kRelu)
    return math.map(batch, [](Values x) FERRULE_INLINE_LAMBDA { return x < 0.0F ? Values{} : x; });
  return math.map(batch, [](Values x) FERRULE_INLINE_LAMBDA { return x < 0.0F ? Values{} : x * x; });
}

template <class Math, class Args, class Batch>
FERRULE_INLINE void clamp_operands(const Math& math, const Args& args, Batch& gates, Batch& factors) {
  using Values = typename Math::Values;
  const Values limit = args.limit - Values{};
  const float offset = args.factor_offset;
  gates = math.map(gates, [&](Values x) FERRULE_INLINE_LAMBDA { return x > limit ? limit : x; });
  factors = math.map(factors, [&](Values x) FERRULE_INLINE_LAMBDA {
    return (x > limit ? limit : (x < -limit ? -limit : x)) + offset;
  });
}

}  // namespace ferrule
