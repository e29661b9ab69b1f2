// Kernels take sigmoid(g) as kSigmoidUnit / (kSigmoidUnit + 2^(g * kMinusLog2E + kSigmoidShift)). Unshifted, the power
// would overflow at g = -88, where SiLU is still a normal number.
#pragma once

namespace ferrule {

inline constexpr float kMinusLog2E = -1.44269504089F;
inline constexpr float kSigmoidShift = -32.0F;
inline constexpr float kSigmoidUnit = 0x1p-32F;

}  // namespace ferrule
