// A slice of a token, in one thread's registers.
#pragma once

#include "backends/simt/primitives/floats.h"
#include "backends/simt/quant/staging.h"
#include "kernel/int8_activations.h"

namespace ferrule::simt {

/// Loads a slice of a token. A loop shifts in a misaligned slice: slower than 32 unrolled loads, but far less code.
template <class Simt>
FERRULE_INLINE Array<float, kSliceSize> load_slice(const Simt& simt, const uint8_t* token, DType dtype, int first) {
  Array<float, kSliceSize> values{};
  if (is_aligned(token)) {
    on_float_type(dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
      values = Stored<T, kSliceSize>::load(simt, reinterpret_cast<const T*>(token) + first).values();
    });
    return values;
  }
  FERRULE_NO_UNROLL
  for (int next = first; next < first + kSliceSize; ++next) {
    FERRULE_UNROLL
    for (int i = 0; i + 1 < kSliceSize; ++i) values[i] = values[i + 1];
    values[kSliceSize - 1] = load_float(token, dtype, next);
  }
  return values;
}

/// One slice of one token as int8.
template <class Format>
struct TokenSlice {
  static constexpr int kGroups = kSliceSize / Format::kGroupSize;
  static constexpr int kGroupWords = Format::kGroupSize / 4;
  static constexpr int kLaneStride = kSliceSize;

  uint32_t codes[kSliceWords];
  int32_t seeds[kGroups];    // Takes the format's bias off a dot product.
  float code_sums[kGroups];  // What a weight's offset multiplies.
  float scale;

  /// The lane's slice of the segment that starts at value `first`.
  template <class Simt>
  FERRULE_INLINE void load(const Simt& simt, const uint8_t* token, DType dtype, int first, int /*width*/) {
    round(simt, load_slice(simt, token, dtype, first + simt.lane() * kLaneStride));
  }

  /// The dot product with the lane's share of a segment that was staged to `at` from an address with these low bits.
  template <class Simt>
  FERRULE_INLINE float times_segment(const Simt& simt, int at, uint32_t address) const {
    return times(simt, Segment<Simt, Format>::block(simt, at, address), simt.lane() % Format::kSlices);
  }

  template <class Simt>
  FERRULE_INLINE void round(const Simt& simt, const Array<float, kSliceSize>& values) {
    uint32_t largest = 0;
    FERRULE_UNROLL
    for (int i = 0; i < kSliceSize; ++i) largest = max_of(largest, magnitude_bits(values[i]));
    const Int8Scale int8 = int8_scale(largest);
    scale = int8.scale;
    const auto code = [&](int i) FERRULE_INLINE_LAMBDA {
      return (bit_cast<uint32_t>(simt.fma(values[i], int8.inverse, kRoundingBias)) & 0xffU) << (8 * (i % 4));
    };
    FERRULE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      int32_t sum = 0;
      FERRULE_UNROLL
      for (int word = group * kGroupWords; word < (group + 1) * kGroupWords; ++word) {
        codes[word] = code(4 * word) | code(4 * word + 1) | code(4 * word + 2) | code(4 * word + 3);
        sum = simt.dot4(0x01010101U, codes[word], sum);
      }
      seeds[group] = -Format::kCodeBias * sum;
      code_sums[group] = static_cast<float>(sum);
    }
  }

  /// The dot product with slice number `slice` of a quantised block.
  template <class Simt, class Block>
  FERRULE_INLINE float times(const Simt& simt, const Block& block, int slice) const {
    const auto weights = Format::codes(block, slice);
    float total = 0.0F;
    FERRULE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      const auto scaling = Format::scaling(block, slice * kGroups + group);
      int32_t dot = seeds[group];
      FERRULE_UNROLL
      for (int i = group * kGroupWords; i < (group + 1) * kGroupWords; ++i) dot = simt.dot4(weights[i], codes[i], dot);
      // The token's scale comes last: it may be huge, and then only a huge result overflows.
      float product = static_cast<float>(dot) * scaling.scale;
      if constexpr (Format::kHasOffset) product = simt.fma(scaling.offset, code_sums[group], product);
      total = simt.fma(product, scale, total);
    }
    return total;
  }
};

/// Float weights as a format. Their rows are whole, aligned pieces, and the token has their type.
template <class T>
struct FloatFormat
    : formats::Format<sizeof(T) == 4 ? QuantType::kF32 : (std::is_same_v<T, Half> ? QuantType::kF16 : QuantType::kBF16),
                      kSliceSize, kSliceSize * sizeof(T)> {};

/// The lanes take turns with 16-byte pieces, so that their reads of local memory do not conflict.
template <class T>
struct TokenSlice<FloatFormat<T>> {
  static constexpr int kLaneStride = 16 / sizeof(T);
  static constexpr int kPieces = kSliceSize / kLaneStride;
  using Piece = Stored<T, kLaneStride>;

  Piece pieces[kPieces];
  int count;

  template <class Simt>
  FERRULE_INLINE void load(const Simt& simt, const uint8_t* token, DType /*dtype*/, int first, int width) {
    first += simt.lane() * kLaneStride;
    count = ceil_div(width - first, Simt::kLanes * kLaneStride);
    FERRULE_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      if (i < count)
        pieces[i] = Piece::load(simt, reinterpret_cast<const T*>(token) + first + i * Simt::kLanes * kLaneStride);
    }
  }

  template <class Simt>
  FERRULE_INLINE float times_segment(const Simt& simt, int at, uint32_t /*address*/) const {
    float sum = 0;
    FERRULE_UNROLL
    for (int i = 0; i < kPieces; ++i) {
      if (i >= count) continue;
      const Piece weights{simt.load16(simt.local() + at + 16 * (i * Simt::kLanes + simt.lane()))};
      FERRULE_UNROLL
      for (int k = 0; k < kLaneStride; ++k) sum = simt.fma(weights[k], pieces[i][k], sum);
    }
    return sum;
  }
};

}  // namespace ferrule::simt
