// Rows of floats, two vectors at a time, so that a 16-bit result fills a whole vector.
#pragma once

#include "backends/cpu/simd/vectors.h"

namespace ferrule::cpu {

template <class Simd>
struct Pair {
  using Floats = typename Simd::Floats;
  static constexpr int kValues = 2 * Simd::kLanes;

  Floats first;
  Floats second;

  /// The first `count` values, then zeros.
  template <class T>
  static FERRULE_INLINE Pair load(const T* values, int64_t count) {
    if (count >= kValues) return {Simd::load(values), Simd::load(values + Simd::kLanes)};
    T padded[kValues] = {};
    memcpy(padded, values, count * sizeof(T));
    return {Simd::load(padded), Simd::load(padded + Simd::kLanes)};
  }

  /// From element `at` of a row whose dtype is known only at run time, and is most often `Usual`.
  template <class Usual>
  static FERRULE_INLINE Pair load(const void* row, DType dtype, int64_t at, int64_t count) {
    if (dtype == kDTypeOf<Usual>) [[likely]]
      return load(static_cast<const Usual*>(row) + at, count);
    Pair pair;
    on_float_type(dtype,
                  [&]<class T>(T) FERRULE_INLINE_LAMBDA { pair = load(static_cast<const T*>(row) + at, count); });
    return pair;
  }

  /// For results of arithmetic. To go `past_caches`, the pair must be whole and aligned.
  template <class T>
  FERRULE_INLINE void store(T* to, int64_t count, bool past_caches = false) const {
    using Words = typename Simd::Words;
    Words words[sizeof(T) / 2];
    if constexpr (sizeof(T) == 2) {
      words[0] = Simd::pack(T{}, first, second);
    } else {
      words[0] = bit_cast<Words>(first);
      words[1] = bit_cast<Words>(second);
    }
    if (count < kValues) return void(memcpy(to, words, count * sizeof(T)));
    FERRULE_UNROLL
    for (size_t i = 0; i < sizeof(T) / 2; ++i) {
      T* place = to + i * Simd::kLanes;
      past_caches ? Simd::stream(place, words[i]) : store_unaligned(place, words[i]);
    }
  }

  static FERRULE_INLINE Pair fma(const Pair& a, const Pair& b, const Pair& c) {
    return {Simd::fma(a.first, b.first, c.first), Simd::fma(a.second, b.second, c.second)};
  }
  FERRULE_INLINE float sum() const { return Simd::sum(first + second); }

  friend FERRULE_INLINE Pair operator+(const Pair& a, const Pair& b) {
    return {a.first + b.first, a.second + b.second};
  }
  friend FERRULE_INLINE Pair operator*(const Pair& a, const Pair& b) {
    return {a.first * b.first, a.second * b.second};
  }
  friend FERRULE_INLINE Pair operator+(const Pair& a, float b) { return {a.first + b, a.second + b}; }
  friend FERRULE_INLINE Pair operator*(const Pair& a, float b) { return {a.first * b, a.second * b}; }
};

/// As `for_each_vector`.
template <class Simd, class Visit>
FERRULE_INLINE void for_each_pair(int64_t begin, int64_t end, const Visit& visit) {
  constexpr int kValues = Pair<Simd>::kValues;
  for (; begin + kValues <= end; begin += kValues) visit(begin, kValues);
  if (begin < end) visit(begin, static_cast<uint64_t>(end - begin) % kValues);
}

}  // namespace ferrule::cpu
