// Runs of float values, moved 16 bytes at a time where their alignment allows.
#pragma once

#include "backends/simt/simt.h"

namespace ferrule::simt {

/// The adjacent values that a thread takes at once.
inline constexpr int kPack = 8;
using Pack = Array<float, kPack>;

/// `kCount` values as they are stored, in whole 16-byte pieces.
template <class T, int kCount>
struct Stored {
  static constexpr int kPieces = kCount * sizeof(T) / 16;
  static constexpr int kPerPiece = 16 / sizeof(T);

  Bytes16 pieces[kPieces];

  template <class Simt>
  static FERRULE_INLINE Stored load(const Simt& simt, const T* values) {
    Stored stored;
    FERRULE_UNROLL
    for (int i = 0; i < kPieces; ++i) stored.pieces[i] = simt.load16(values + i * kPerPiece);
    return stored;
  }

  template <class Simt>
  FERRULE_INLINE void store(const Simt& simt, T* values) const {
    FERRULE_UNROLL
    for (int i = 0; i < kPieces; ++i) simt.store16(values + i * kPerPiece, pieces[i]);
  }

  static FERRULE_INLINE Stored round(const Array<float, kCount>& values) {
    Stored stored;
    FERRULE_UNROLL
    for (int word = 0; word < 4 * kPieces; ++word) {
      if constexpr (sizeof(T) == 4) {
        stored.pieces[word / 4][word % 4] = bit_cast<uint32_t>(values[word]);
      } else {
        stored.pieces[word / 4][word % 4] = round_pair<T>(values[2 * word], values[2 * word + 1]);
      }
    }
    return stored;
  }

  FERRULE_INLINE float operator[](int index) const {
    const uint32_t word = pieces[index / kPerPiece][index % kPerPiece * 4 / kPerPiece];
    if constexpr (sizeof(T) == 4) {
      return bit_cast<float>(word);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      return bit_cast<float>(index % 2 == 0 ? word << 16 : word & 0xffff0000U);
    } else {
      return to_float(T{static_cast<uint16_t>(word >> (16 * (index % 2)))});
    }
  }

  FERRULE_INLINE Array<float, kCount> values() const {
    Array<float, kCount> result;
    FERRULE_UNROLL
    for (int i = 0; i < kCount; ++i) result[i] = (*this)[i];
    return result;
  }
};

template <class T>
FERRULE_INLINE bool is_aligned(const T* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

/// The first `count` of kCount values, then zeros, at any alignment.
template <int kCount, class Simt, class T>
FERRULE_INLINE Array<float, kCount> load_run(const Simt& simt, const T* from, int64_t count = kCount) {
  if (count >= kCount && is_aligned(from)) return Stored<T, kCount>::load(simt, from).values();
  Array<float, kCount> values;
  FERRULE_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] = i < count ? to_float(from[i]) : 0.0F;
  return values;
}

template <int kCount, class Simt, class T>
FERRULE_INLINE void store_run(const Simt& simt, T* to, const Array<float, kCount>& values, int64_t count = kCount) {
  if (count >= kCount && is_aligned(to)) {
    Stored<T, kCount>::round(values).store(simt, to);
  } else {
    FERRULE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (i < count) to[i] = round_to<T>(values[i]);
    }
  }
}

/// `load_run` from element `first` of a row whose dtype is known only at run time.
template <int kCount, class Simt>
FERRULE_INLINE Array<float, kCount> load_floats(const Simt& simt, const void* row, DType dtype, int64_t first,
                                                int64_t count = kCount) {
  Array<float, kCount> values;
  on_float_type(dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
    values = load_run<kCount>(simt, static_cast<const T*>(row) + first, count);
  });
  return values;
}

template <int kCount, class Simt>
FERRULE_INLINE void store_floats(const Simt& simt, void* row, DType dtype, int64_t first,
                                 const Array<float, kCount>& values, int64_t count = kCount) {
  on_float_type(
      dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA { store_run(simt, static_cast<T*>(row) + first, values, count); });
}

/// Rounds to bf16, for matrix units. The top of fp32's range would round to infinity, so it is truncated instead.
FERRULE_INLINE Stored<BFloat16, 8> as_operand(Array<float, 8> values) {
  constexpr uint32_t kLargestBFloat16 = 0x7f7f0000;
  FERRULE_UNROLL
  for (float& value : values.items) {
    const uint32_t bits = magnitude_bits(value);
    if (bits > kLargestBFloat16 && bits < 0x7f800000U) value = bit_cast<float>(bit_cast<uint32_t>(value) & 0xffff0000U);
  }
  return Stored<BFloat16, 8>::round(values);
}

template <int kCount>
FERRULE_INLINE Array<float, kCount> filled(float value) {
  Array<float, kCount> values;
  FERRULE_UNROLL
  for (int i = 0; i < kCount; ++i) values[i] = value;
  return values;
}

template <int kCount>
FERRULE_INLINE Array<float, kCount> operator+(Array<float, kCount> a, const Array<float, kCount>& b) {
  FERRULE_UNROLL
  for (int i = 0; i < kCount; ++i) a[i] += b[i];
  return a;
}

template <int kCount>
FERRULE_INLINE Array<float, kCount> operator*(Array<float, kCount> a, const Array<float, kCount>& b) {
  FERRULE_UNROLL
  for (int i = 0; i < kCount; ++i) a[i] *= b[i];
  return a;
}

}  // namespace ferrule::simt
