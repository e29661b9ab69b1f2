#pragma once

#include <bit>
#include <cstddef>

#include "base/scalar.h"
#include "ferrule/dtype.h"

namespace ferrule {

/// Divides numbers below 2^31 with a multiplication. A GPU's own division takes tens to hundreds of instructions.
struct Divisor {
  static constexpr int64_t kLimit = int64_t{1} << 31;

  uint32_t value = 1;
  uint32_t multiplier = 0;
  uint32_t shift = 0;

  static Divisor of(int64_t value) {
    const auto shift = static_cast<uint32_t>(std::bit_width(static_cast<uint64_t>(value - 1)));
    const int64_t multiplier = (((int64_t{1} << shift) - value) << 32) / value + 1;
    return {static_cast<uint32_t>(value), static_cast<uint32_t>(multiplier), shift};
  }

  FERRULE_HOST_INLINE uint32_t divide(uint32_t number) const {
    return (static_cast<uint32_t>(uint64_t{number} * multiplier >> 32) + number) >> shift;
  }
};

/// A tensor as kernels see it: `count` rows of `width` adjacent elements.
struct Rows {
  /// Outer axes that remain after merging. Tensors with more are copied through the workspace.
  static constexpr int kMaxLevels = 4;

  uint8_t* data = nullptr;
  int64_t count = 0;
  int64_t width = 0;
  int64_t pitches[kMaxLevels] = {};    // In bytes, innermost level first.
  Divisor sizes[kMaxLevels - 1] = {};  // The outermost level needs none.
  int levels = 1;                      // More than 1 only for fewer rows than `Divisor::kLimit`.
  DType dtype = DType::kUInt8;

  static Rows dense(void* data, DType dtype, int64_t count, int64_t width) {
    return {static_cast<uint8_t*>(data), count, width, {width * size_of(dtype)}, {}, 1, dtype};
  }

  /// The same row, `count` times.
  static Rows repeated(const void* data, DType dtype, int64_t count, int64_t width) {
    return {static_cast<uint8_t*>(const_cast<void*>(data)), count, width, {}, {}, 1, dtype};
  }

  /// False for an argument that was left out. The address cannot tell: workspace has none while it is only measured.
  FERRULE_HOST_INLINE bool exists() const { return count > 0; }

  template <class T = uint8_t>
  FERRULE_HOST_INLINE T* row(int64_t index) const {
    if (levels == 1) return reinterpret_cast<T*>(data + index * pitches[0]);
    int64_t offset = 0;
    auto rest = static_cast<uint32_t>(index);
    FERRULE_UNROLL
    for (int level = 0; level < kMaxLevels - 1; ++level) {
      const uint32_t outer = level + 1 < levels ? sizes[level].divide(rest) : 0;
      offset += (rest - outer * sizes[level].value) * pitches[level];
      rest = outer;
    }
    return reinterpret_cast<T*>(data + offset + rest * pitches[kMaxLevels - 1]);
  }

  int64_t row_bytes() const { return width * size_of(dtype); }

  Rows as_bytes() const {
    Rows bytes = *this;
    bytes.width = row_bytes();
    bytes.dtype = DType::kUInt8;
    return bytes;
  }

  /// Whether rows start and end on 16-byte boundaries.
  bool in_whole_pieces() const { return aligned_to(16) && row_bytes() % 16 == 0; }

  /// Whether every row starts at a multiple of `bytes`, a power of two.
  bool aligned_to(int bytes) const {
    auto bits = reinterpret_cast<uint64_t>(data);
    for (const int64_t pitch : pitches) bits |= static_cast<uint64_t>(pitch);
    return bits % bytes == 0;
  }
};

/// Row numbers, or none.
struct Indices {
  const void* data = nullptr;
  DType dtype = DType::kInt64;

  /// Without indices, position i stands for row i.
  FERRULE_INLINE int64_t operator[](int64_t position) const {
    if (data == nullptr) return position;
    return dtype == DType::kInt32 ? static_cast<const int32_t*>(data)[position]
                                  : static_cast<const int64_t*>(data)[position];
  }
};

}  // namespace ferrule
