// What every instruction set's `Simd` class starts from.
//
// The vector types are the compiler's, so arithmetic and bit operators work on them, with scalars too.
// A `Simd` class adds what has no operator:
//
//     load(const T*), store(T*, Floats)    kLanes values of a float type, at any alignment
//     pack(T, first, second)               two results of arithmetic, rounded to a 16-bit float type
//     stream(address, Words)               an aligned store past the caches; `end_streams()` orders such stores
//     store_bytes(uint8_t*, Words)         each lane's value, which is below 256
//     fma(a, b, c)                         a * b + c
//     clamp(values, least, most)           a NaN stays
//     widen_bytes<kSigned>(bytes)          kLanes bytes as floats
//     store_rounded(int8_t*, Floats)       to nearest even; returns the integers too
//     load_bytes(bytes)                    and as words
//     pick_bytes(table, picks)             for each byte below 16, that one of the table, which repeats every 16
//     low_half(Words), lookup(table, Words)
//     transpose(rows, at)                  16 bytes from each of kLanes rows, as 4 vectors of one word per row
//     Dot                                  sums of int8 products: see pair_dot.h
//     kTileTokens                          tokens whose sums for 16 weight rows fit in the registers
#pragma once

#include "base/float16.h"

namespace ferrule::cpu {

template <class T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));  // NOLINT(modernize-use-using): GCC drops it from an alias.
};

template <int kCount>
struct Vectors {
  static constexpr int kLanes = kCount;
  using Floats = typename VectorOf<float, 4 * kLanes>::Type;
  using Words = typename VectorOf<uint32_t, 4 * kLanes>::Type;
  using Ints = typename VectorOf<int32_t, 4 * kLanes>::Type;
  using Shorts = typename VectorOf<uint16_t, 4 * kLanes>::Type;

  static FERRULE_INLINE Floats splat(float value) { return value - Floats{}; }
  static FERRULE_INLINE Words splat(uint32_t value) { return value + Words{}; }
  static FERRULE_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

  static FERRULE_INLINE Ints lane_numbers() {
    Ints lanes{};
    FERRULE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    return lanes;
  }

  /// Combines the lanes pairwise, in a fixed order.
  template <class Vector, class Combine>
  static FERRULE_INLINE auto reduce(Vector values, const Combine& combine) {
    const Ints lanes = lane_numbers();
    FERRULE_UNROLL
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      values = combine(values, permute(values, lanes ^ distance));
    }
    return values[0];
  }

  template <class Vector>
  static FERRULE_INLINE auto sum(Vector values) {
    return reduce(values, [](Vector a, Vector b) FERRULE_INLINE_LAMBDA { return a + b; });
  }

 private:
  template <class Vector>
  static FERRULE_INLINE Vector permute(Vector values, Ints order) {
#ifdef __clang__
    Vector result{};
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = values[order[lane]];
    return result;
#else
    return __builtin_shuffle(values, order);
#endif
  }
};

/// The first `count` values, then zeros. Nothing past them is read.
template <class Simd, class T>
FERRULE_INLINE typename Simd::Floats load_some(const T* values, int64_t count) {
  if (count >= Simd::kLanes) return Simd::load(values);
  T padded[Simd::kLanes] = {};
  memcpy(padded, values, count * sizeof(T));
  return Simd::load(padded);
}

template <class Simd, class T>
FERRULE_INLINE void store_some(T* values, int64_t count, typename Simd::Floats vector) {
  if (count >= Simd::kLanes) return Simd::store(values, vector);
  T padded[Simd::kLanes];
  Simd::store(padded, vector);
  memcpy(values, padded, count * sizeof(T));
}

/// Calls `visit(index, count)` for each vector of a row. `count` is the constant kLanes for all but a last, short one.
template <class Simd, class Visit>
FERRULE_INLINE void for_each_vector(int64_t begin, int64_t end, const Visit& visit) {
  for (; begin + Simd::kLanes <= end; begin += Simd::kLanes) visit(begin, Simd::kLanes);
  if (begin < end) visit(begin, (end - begin) % Simd::kLanes);
}

/// Converts between float types.
template <class Simd, class To, class From>
FERRULE_INLINE void convert(To* to, const From* from, int64_t count) {
  for_each_vector<Simd>(0, count, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
    store_some<Simd>(to + i, lanes, load_some<Simd>(from + i, lanes));
  });
}

/// The nearest bf16 of each lane, in its low 16 bits.
template <class Simd>
FERRULE_INLINE typename Simd::Words bfloat16_bits(typename Simd::Floats values) {
  const auto bits = bit_cast<typename Simd::Words>(values);
  // NOLINTNEXTLINE(misc-redundant-expression): false for NaN.
  return (values == values ? bits + 0x7fffU + ((bits >> 16) & 1U) : bits | 0x400000U) >> 16;
}

/// Rounds floats to bf16, given their upper and lower 16 bits. A NaN must be quiet, as arithmetic leaves it.
template <class Shorts>
FERRULE_INLINE Shorts round_upper_halves(Shorts upper, Shorts lower) {
  return upper - bit_cast<Shorts>(((lower | (upper & 1)) > 0x8000) & ((upper | 0x8000) != 0xffff));
}

inline constexpr int kCacheLine = 64;

/// The address need not be valid.
FERRULE_INLINE void prefetch(const void* address, int64_t offset = 0) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + offset));
}

/// For weights that stream from memory. On Zen 4, prefetches into L1 reach as little as half of the bandwidth.
FERRULE_INLINE void prefetch_to_l2(const void* address, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + offset), 0, 2);
}

}  // namespace ferrule::cpu
