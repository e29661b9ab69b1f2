// What every back end's sigmoid, tanh and softmax share. All take powers of 2.
#pragma once

#include "base/inline.h"

namespace ferrule {

inline constexpr float kLog2E = 1.44269504089F;

/// sigmoid(g) is kSigmoidUnit / (kSigmoidUnit + 2^(g * kMinusLog2E + kSigmoidShift)). Unshifted, the power would
/// overflow at g = -88, where SiLU is still a normal number.
inline constexpr float kMinusLog2E = -kLog2E;
inline constexpr float kSigmoidShift = -32.0F;
inline constexpr float kSigmoidUnit = 0x1p-32F;

/// GELU's tanh form is x * sigmoid(gelu_argument(x)).
template <class Values>
FERRULE_INLINE Values gelu_argument(Values x) {
  return x * (x * x * 0.0713548163F + 1.5957691216F);
}

/// Where x^2 is below this, a tanh made of a sigmoid loses digits, and its series does not.
inline constexpr float kSmallTanhSquare = 0.04F;

template <class Values>
FERRULE_INLINE Values small_tanh(Values x) {
  const Values square = x * x;
  return x * (((square * (-17.0F / 315) + 2.0F / 15) * square - 1.0F / 3) * square + 1.0F);
}

}  // namespace ferrule
