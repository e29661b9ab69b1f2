#pragma once

#include <cstdint>

namespace ferrule {

/// The gated norm and the convolution take only the first two.
enum class Activation : std::uint8_t {
  kSilu = 0,
  kSigmoid = 1,
  kGelu = 2,  // The exact form, with erf.
  kGeluTanh = 3,
  kQuickGelu = 4,  // x * sigmoid(1.702 x)
  kRelu = 5,
  kRelu2 = 6,  // ReLU, squared.
  kTanh = 7,
};

}  // namespace ferrule
