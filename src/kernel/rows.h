#pragma once

#include <cstddef>

#include "base/scalar.h"
#include "ferrule/dtype.h"

namespace ferrule {

/// A tensor as kernels see it: `count` rows of `width` adjacent elements.
struct Rows {
  /// Outer axes that remain after merging. Tensors with more are copied through the workspace.
  static constexpr int kMaxLevels = 4;

  uint8_t* data = nullptr;
  int64_t count = 0;
  int64_t width = 0;
  int64_t pitches[kMaxLevels] = {};    // In bytes, innermost level first.
  int64_t sizes[kMaxLevels - 1] = {};  // The outermost level needs none.
  int levels = 1;
  DType dtype = DType::kUInt8;

  static Rows dense(void* data, DType dtype, int64_t count, int64_t width) {
    return {static_cast<uint8_t*>(data), count, width, {width * size_of(dtype)}, {}, 1, dtype};
  }

  template <class T = uint8_t>
  FERRULE_HOST_INLINE T* row(int64_t index) const {
    if (levels == 1) return reinterpret_cast<T*>(data + index * pitches[0]);
    int64_t offset = 0;
    FERRULE_UNROLL
    for (int level = 0; level < kMaxLevels - 1; ++level) {
      const int64_t outer = level + 1 < levels ? divide(index, sizes[level]) : 0;
      offset += (index - outer * sizes[level]) * pitches[level];
      index = outer;
    }
    return reinterpret_cast<T*>(data + offset + index * pitches[kMaxLevels - 1]);
  }

  int64_t row_bytes() const { return width * size_of(dtype); }

  /// Whether every row starts at a multiple of `bytes`, a power of two.
  bool aligned_to(int bytes) const {
    auto bits = reinterpret_cast<uint64_t>(data);
    for (const int64_t pitch : pitches) bits |= static_cast<uint64_t>(pitch);
    return bits % bytes == 0;
  }
};

}  // namespace ferrule
