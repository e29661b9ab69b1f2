// Rows of a cache or of queries, which hold floats of any type or FP8 codes.
#pragma once

#include "backends/simt/primitives/floats.h"

namespace ferrule::simt {

/// `load_floats`, for FP8 codes too.
template <class Simt>
FERRULE_INLINE Pack load_values(const Simt& simt, const uint8_t* row, DType dtype, int64_t first,
                                int64_t count = kPack) {
  if (dtype != DType::kFloat8E4M3) return load_floats<kPack>(simt, row, dtype, first, count);
  uint64_t codes = 0;
  if (count >= kPack && reinterpret_cast<uintptr_t>(row + first) % kPack == 0) {
    codes = *reinterpret_cast<const uint64_t*>(row + first);
  } else {
    FERRULE_NO_UNROLL
    for (int i = 0; i < kPack && i < count; ++i) codes |= uint64_t{row[first + i]} << (8 * i);
  }
  Pack values;
  FERRULE_UNROLL
  for (int i = 0; i < kPack; ++i) values[i] = fp8_value(static_cast<uint32_t>(codes >> (8 * i)));
  return values;
}

/// By one thread, for any dtypes and alignment.
template <class Simt>
FERRULE_INLINE float dot_of_rows(const Simt& simt, const uint8_t* left, DType left_dtype, const uint8_t* right,
                                 DType right_dtype, int64_t width) {
  float sum = 0;
  FERRULE_NO_UNROLL
  for (int at = 0; at < width; at += kPack) {
    const Pack one = load_values(simt, left, left_dtype, at, width - at);
    const Pack other = load_values(simt, right, right_dtype, at, width - at);
    float part = 0;
    FERRULE_UNROLL
    for (int i = 0; i < kPack; ++i) part = simt.fma(one[i], other[i], part);
    sum += part;
  }
  return sum;
}

/// Starts to copy a pack of a row that is aligned to 16 bytes into local memory. The row holds `T` or FP8 codes.
template <class Simt, class T>
FERRULE_INLINE void copy_as_operand(const Simt& simt, T* to, const uint8_t* row, DType dtype, int first) {
  if (dtype == DType::kFloat8E4M3) {
    Stored<T, kPack>::round(load_values(simt, row, DType::kFloat8E4M3, first)).store(simt, to);
  } else {
    simt.copy_async(to, row + first * sizeof(T));
  }
}

}  // namespace ferrule::simt
