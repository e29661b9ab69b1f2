// What each kernel receives: plain structs, already checked, and never empty.
#pragma once

#include <cstddef>

#include "ferrule/quant_type.h"
#include "kernel/rows.h"

namespace ferrule {

/// Copies between a dense buffer and a tensor of any strides.
struct CopyArgs {
  /// Axes of size 1 are dropped, so more would mean more elements than any device holds.
  static constexpr int kMaxRank = 44;

  uint8_t* dense;
  uint8_t* strided;
  bool to_dense;
  int element_bytes;
  int rank;
  int64_t count;
  int64_t sizes[kMaxRank];    // Innermost axis first.
  int64_t pitches[kMaxRank];  // In bytes.

  FERRULE_INLINE uint8_t* strided_element(int64_t index) const {
    uint8_t* address = strided;
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t outer = divide(index, sizes[axis]);
      address += (index - outer * sizes[axis]) * pitches[axis];
      index = outer;
    }
    return address;
  }
};

struct NormArgs {
  Rows out;
  Rows x;
  Rows total;  // With `residual`, has no data for the plain norm.
  Rows residual;
  const void* weight;  // Null for no scaling.
  DType weight_dtype;
  float weight_offset;
  float eps;
};

/// Weight rows, aligned as their format asks.
struct WeightRows {
  Rows bytes;
  int64_t width;  // In values.
  int64_t rows_per_matrix;
  QuantType type;
  WeightLayout layout;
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

/// out[i] = the values of weight row ids[i].
struct DequantizeArgs {
  Rows out;
  WeightRows weight;
  Indices ids;
};

struct QuantizeArgs {
  Rows out;
  Rows values;
  QuantType type;
};

struct MatmulArgs {
  Rows out;
  Rows x;
  WeightRows weight;  // One level.
};

/// Copies a weight into another layout, or the same.
struct RepackArgs {
  Rows out;
  WeightLayout layout;
  WeightRows weight;
};

/// Sets every row to zero: the result of a sum with no terms.
struct ZeroArgs {
  Rows out;
};

struct ReadProbeArgs {
  uint32_t* checksum;
  const uint8_t* data;
  int64_t bytes;
};

/// A struct's position in this list is its number in `Backend::choose`.
using AllArgs =
    TypeList<CopyArgs, NormArgs, DequantizeArgs, QuantizeArgs, MatmulArgs, RepackArgs, ZeroArgs, ReadProbeArgs>;

}  // namespace ferrule
