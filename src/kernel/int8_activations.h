// How the matmul kernels of every back end round a slice of 32 activations to int8.
#pragma once

#include "base/scalar.h"

namespace ferrule {

struct Int8Scale {
  float scale;
  float inverse;
};

/// From the slice's largest `magnitude_bits`. A NaN or an infinity reaches the scale, and so the token's outputs.
FERRULE_INLINE Int8Scale int8_scale(uint32_t largest_bits) {
  constexpr uint32_t kSmallestInvertible = (127 - 119) << 23;  // 127 / 2^-119 is finite, and 2^-119 / 127 is normal.
  const auto largest = bit_cast<float>(max_of(largest_bits, kSmallestInvertible));
  return {largest * (1.0F / 127), 127 / largest};
}

}  // namespace ferrule
