// Rows of a cache or of queries, which hold floats of any type or FP8 codes.
#pragma once

#include "backends/cpu/simd/vectors.h"
#include "base/float8.h"

namespace ferrule::cpu {

struct Fp8Code {
  uint8_t bits;
};

/// `visit_float_type`, for FP8 too.
template <class Visit>
FERRULE_INLINE auto visit_value_type(DType dtype, const Visit& visit) {
  return dtype == DType::kFloat8E4M3 ? visit(Fp8Code{}) : visit_float_type(dtype, visit);
}

/// `load_some`, for FP8 codes too.
template <class Simd, class T>
FERRULE_INLINE typename Simd::Floats load_values(const T* values, int64_t count) {
  if constexpr (std::is_same_v<T, Fp8Code>) {
    uint8_t codes[Simd::kLanes] = {};
    memcpy(codes, values, min_of<int64_t>(count, Simd::kLanes));
    return fp8_value<typename Simd::Floats>(Simd::load_bytes(codes));
  } else {
    return load_some<Simd>(values, count);
  }
}

/// Calls `visit(index, lanes, floats)` for each vector of a row.
template <class Simd, class Visit>
FERRULE_INLINE void for_each_value(const uint8_t* row, DType dtype, int64_t count, const Visit& visit) {
  const auto over = [&]<class T>(T) FERRULE_INLINE_LAMBDA {
    for_each_vector<Simd>(0, count, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
      visit(i, lanes, load_values<Simd>(reinterpret_cast<const T*>(row) + i, lanes));
    });
  };
  dtype == DType::kFloat8E4M3 ? over(Fp8Code{}) : on_float_type(dtype, over);
}

template <class Simd, class T>
void read_values(T* to, const uint8_t* row, DType dtype, int64_t count, float factor) {
  for_each_value<Simd>(row, dtype, count,
                       [&](int64_t i, int64_t lanes, typename Simd::Floats values)
                           FERRULE_INLINE_LAMBDA { store_some<Simd>(to + i, lanes, values * factor); });
}

template <class Simd>
void write_values(uint8_t* to, DType to_dtype, const uint8_t* row, DType dtype, int64_t count, float factor) {
  on_float_type(to_dtype, [&]<class T>(T) { read_values<Simd>(reinterpret_cast<T*>(to), row, dtype, count, factor); });
}

}  // namespace ferrule::cpu
