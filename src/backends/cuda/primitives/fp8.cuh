// FP8 codes as the fp16 operands of tensor cores. That type holds every code's value, and is the cheapest to convert
// to.
#pragma once

#include "backends/cuda/primitives/mma.cuh"

namespace ferrule::cuda {

/// A word's four codes, as two pairs of fp16.
FERRULE_INLINE Array<uint32_t, 2> halves_of_codes(uint32_t codes) {
  Array<uint32_t, 2> halves;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(halves[0]), "=r"(halves[1])
      : "r"(codes));
#else
  FERRULE_UNROLL
  for (int i = 0; i < 2; ++i) {
    const uint32_t spread = __byte_perm(codes, 0, i == 0 ? 0x1404 : 0x3424);
    const uint32_t sizes = spread >> 1 & 0x3f803f80U;
    const uint32_t nans = (sizes + 0x00800080U) & 0x40004000U;
    constexpr uint32_t kBiasDifference = 0x5c005c00U;  // 2^8, twice.
    asm("mul.f16x2 %0, %1, %2;" : "=r"(halves[i]) : "r"((spread & 0x80008000U) | sizes | nans), "r"(kBiasDifference));
  }
#endif
  return halves;
}

}  // namespace ferrule::cuda
