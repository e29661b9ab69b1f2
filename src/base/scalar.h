// Scalar helpers that compile for the host and for every GPU.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/inline.h"

namespace ferrule {

using std::int32_t;
using std::int64_t;
using std::int8_t;
using std::size_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

template <class To, class From>
FERRULE_HOST_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, from);
}

template <class T>
FERRULE_HOST_INLINE T load_unaligned(const void* address) {
  T value;
  memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
FERRULE_HOST_INLINE void store_unaligned(void* address, const T& value) {
  memcpy(address, &value, sizeof(T));
}

template <class T>
FERRULE_HOST_INLINE constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FERRULE_HOST_INLINE constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

template <class T, class Divisor>
FERRULE_HOST_INLINE constexpr T ceil_div(T value, Divisor divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <class T, class Multiple>
FERRULE_HOST_INLINE constexpr T round_up(T value, Multiple multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

/// a / b for counts. GPUs take several times longer over a 64-bit division.
FERRULE_HOST_INLINE int64_t divide(int64_t a, int64_t b) {
  return ((a | b) >> 32) == 0 ? static_cast<uint32_t>(a) / static_cast<uint32_t>(b) : a / b;
}

/// The bits of |value|. As integers they order like the magnitudes, with NaN above infinity.
FERRULE_INLINE uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & 0x7fffffffU; }

FERRULE_INLINE float magnitude(float value) { return bit_cast<float>(magnitude_bits(value)); }

FERRULE_INLINE float quiet_nan() { return bit_cast<float>(0x7fc00000U); }
FERRULE_INLINE float minus_infinity() { return bit_cast<float>(0xff800000U); }

/// Added to a float of small magnitude, it leaves the nearest integer, in two's complement, in the low bits.
inline constexpr float kRoundingBias = 0x1.8p23F;

/// std::array, which device code cannot use.
template <class T, int kSize>
struct Array {
  T items[kSize];

  FERRULE_HOST_INLINE T& operator[](int index) { return items[index]; }
  FERRULE_HOST_INLINE const T& operator[](int index) const { return items[index]; }
};

template <class... Types>
struct TypeList {};

}  // namespace ferrule
