// One warp's products on tensor cores. Lane 4 g + t holds row g (and g + 8) of the left operand and of the sums, column
// g of the right operand, and the pair 2 t, 2 t + 1 (and 8 further on) along the other axis.
#pragma once

#include "backends/cuda/simt_layer.cuh"

namespace ferrule::cuda {

using Words4 = Array<uint32_t, 4>;

/// sums (16 x 8) += left (16 x 16) times right (16 x 8), for `T` Half or BFloat16.
template <class T>
FERRULE_INLINE void mma(float* sums, const Words4& left, uint32_t right_low, uint32_t right_high) {
#define FERRULE_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high))
  if constexpr (std::is_same_v<T, Half>) {
    FERRULE_MMA("f16");
  } else {
    FERRULE_MMA("bf16");
  }
#undef FERRULE_MMA
}

/// Over the four lanes that hold a row.
FERRULE_INLINE float row_max(float value) {
  value = fmaxf(value, Simt::shuffle_xor(value, 1));
  return fmaxf(value, Simt::shuffle_xor(value, 2));
}

FERRULE_INLINE float row_sum(float value) {
  value += Simt::shuffle_xor(value, 1);
  return value + Simt::shuffle_xor(value, 2);
}

}  // namespace ferrule::cuda
