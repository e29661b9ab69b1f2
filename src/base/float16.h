// The 16-bit float types, and conversions that round to nearest even.
#pragma once

#include <type_traits>

#include "base/scalar.h"
#include "ferrule/dtype.h"

#if defined(__SYCL_DEVICE_ONLY__) || (!defined(__CUDACC__) && (defined(__F16C__) || defined(__aarch64__)))
#define FERRULE_NATIVE_HALF
#endif

namespace ferrule {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
inline constexpr DType kDTypeOf =
    std::is_same_v<T, BFloat16> ? DType::kBFloat16 : (std::is_same_v<T, Half> ? DType::kFloat16 : DType::kFloat32);

#if defined(__aarch64__) && !defined(__SYCL_DEVICE_ONLY__)
using NativeHalf = __fp16;
#elif defined(FERRULE_NATIVE_HALF)
using NativeHalf = _Float16;
#endif

FERRULE_INLINE float to_float(float value) { return value; }

FERRULE_INLINE float to_float(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

FERRULE_INLINE float to_float(Half value) {
#if defined(__CUDA_ARCH__)
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
#elif defined(FERRULE_NATIVE_HALF)
  return static_cast<float>(__builtin_bit_cast(NativeHalf, value.bits));
#else
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t rest = value.bits & 0x7fffU;
  if (rest < 0x0400) return bit_cast<float>(sign | bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F));
  const uint32_t rebias = rest >= 0x7c00 ? 255 - 31 : 127 - 15;
  return bit_cast<float>(sign | ((rest << 13) + (rebias << 23)));
#endif
}

FERRULE_INLINE BFloat16 to_bfloat16(float value) {
#if defined(__CUDA_ARCH__)
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
#else
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = magnitude_bits(value) > 0x7f800000U ? bits | 0x400000U : bits + 0x7fff + ((bits >> 16) & 1);
  return {static_cast<uint16_t>(rounded >> 16)};
#endif
}

FERRULE_INLINE Half to_half(float value) {
#if defined(__CUDA_ARCH__)
  // Through a pair: ptxas 13.0 turns the low byte of a lone converted half into a conversion of its value.
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
  return {static_cast<uint16_t>(pair >> 16)};
#elif defined(FERRULE_NATIVE_HALF)
  return {__builtin_bit_cast(uint16_t, static_cast<NativeHalf>(value))};
#else
  const uint32_t sign = (bit_cast<uint32_t>(value) >> 16) & 0x8000U;
  const uint32_t rest = magnitude_bits(value);
  uint32_t bits = 0;
  if (rest >= 0x47800000U) {
    bits = rest > 0x7f800000U ? 0x7e00 : 0x7c00;
  } else if (rest < 0x38800000U) {
    // Adding 0.5 makes the float adder round at 2^-24, the spacing of subnormal halves.
    bits = bit_cast<uint32_t>(magnitude(value) + 0.5F) - 0x3f000000U;
  } else {
    bits = (rest - ((127U - 15U) << 23) + 0xfff + ((rest >> 13) & 1)) >> 13;
  }
  return {static_cast<uint16_t>(sign | bits)};
#endif
}

template <class T>
FERRULE_INLINE T round_to(float value) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(value);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(value);
  } else {
    return value;
  }
}

/// Two 16-bit values in a word, the first in its low half.
template <class T>
FERRULE_INLINE uint32_t round_pair(float first, float second) {
#if defined(__CUDA_ARCH__)
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
#else
  return round_to<T>(first).bits | (uint32_t{round_to<T>(second).bits} << 16);
#endif
}

/// Calls `visit` with a value of the C++ type of a float dtype. For host code; `on_float_type` serves kernels.
template <class Visit>
auto visit_float_type(DType dtype, const Visit& visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Half{});
  return visit(float{});
}

template <class Visit>
FERRULE_INLINE void on_float_type(DType dtype, const Visit& visit) {
  if (dtype == DType::kBFloat16) {
    visit(BFloat16{});
  } else if (dtype == DType::kFloat16) {
    visit(Half{});
  } else {
    visit(float{});
  }
}

FERRULE_INLINE float rounded_to(DType dtype, float value) {
  if (dtype == DType::kBFloat16) return to_float(to_bfloat16(value));
  return dtype == DType::kFloat16 ? to_float(to_half(value)) : value;
}

/// Element `index` of an array whose float dtype is known only at run time.
FERRULE_INLINE float load_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kBFloat16) return to_float(static_cast<const BFloat16*>(data)[index]);
  if (dtype == DType::kFloat16) return to_float(static_cast<const Half*>(data)[index]);
  return static_cast<const float*>(data)[index];
}

FERRULE_INLINE void store_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::kBFloat16) {
    static_cast<BFloat16*>(data)[index] = to_bfloat16(value);
  } else if (dtype == DType::kFloat16) {
    static_cast<Half*>(data)[index] = to_half(value);
  } else {
    static_cast<float*>(data)[index] = value;
  }
}

}  // namespace ferrule
