// Warp-level `mma.sync` and `ldmatrix`.
//
// In the m16n8k16 layout, lane 4 g + t holds rows g and g + 8 of the A operand and of the accumulators, and column g of
// the B operand. Along the other axis it holds the pair 2 t, 2 t + 1, and the pair 8 further on.
#pragma once

#include "backends/cuda/primitives/tma.cuh"

namespace ferrule::cuda {

using Words4 = Array<uint32_t, 4>;

/// `choose(T{})`, for the 16-bit float type of that `dtype`.
template <class Choose>
Kernel for_half_type(DType dtype, const Choose& choose) {
  return dtype == DType::kFloat16 ? choose(Half{}) : choose(BFloat16{});
}

/// The accumulators `sums` (16 x 8) += `left` (16 x 16) times `right` (16 x 8), for `T` Half or BFloat16.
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

/// `ldmatrix`: four matrices of 8 rows of 16 bytes, from shared memory. Lane 8 m + r names row r of matrix m.
template <bool kTransposes>
FERRULE_INLINE Words4 load_matrices(const void* row) {
  Words4 words;
#define FERRULE_LOAD(form)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(shared_address(row))                                                 \
               : "memory")
  if constexpr (kTransposes) {
    FERRULE_LOAD(".trans");
  } else {
    FERRULE_LOAD("");
  }
#undef FERRULE_LOAD
  return words;
}

/// Loads a 16 x 16 tile from shared memory, or its transpose, as two B operands.
template <bool kTransposes>
FERRULE_INLINE Words4 load_tile(const uint8_t* tile, int pitch, int octet_pitch) {
  const int deeper = Simt::lane() / 8 % 2;
  const int further = Simt::lane() / 16;
  const uint8_t* row = tile + Simt::lane() % 8 * pitch + (kTransposes ? further : deeper) * octet_pitch;
  return load_matrices<!kTransposes>(row + 16 * (kTransposes ? deeper : further));
}

template <bool kTransposes>
FERRULE_INLINE Words4 load_tile(const uint8_t* tile, int pitch) {
  return load_tile<kTransposes>(tile, pitch, 8 * pitch);
}

/// `sums` (16 x 16) += `left` times a tile from `load_tile`.
template <class T>
FERRULE_INLINE void multiply_tile(float* sums, const Words4& left, const Words4& right) {
  mma<T>(sums, left, right[0], right[1]);
  mma<T>(sums + 4, left, right[2], right[3]);
}

/// Rounds accumulators into A operands, one for each 16 columns.
template <class T, int kCount>
FERRULE_INLINE Array<Words4, kCount / 8> as_operands(const Array<float, kCount>& sums) {
  Array<Words4, kCount / 8> operands;
  FERRULE_UNROLL
  for (int i = 0; i < kCount / 2; ++i) operands[i / 4][i % 4] = round_pair<T>(sums[2 * i], sums[2 * i + 1]);
  return operands;
}

/// Reduces over the four lanes that hold a row.
FERRULE_INLINE float row_max(float value) {
  value = fmaxf(value, Simt::shuffle_xor(value, 1));
  return fmaxf(value, Simt::shuffle_xor(value, 2));
}

FERRULE_INLINE float row_sum(float value) {
  value += Simt::shuffle_xor(value, 1);
  return value + Simt::shuffle_xor(value, 2);
}

}  // namespace ferrule::cuda
