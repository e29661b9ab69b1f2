// A kernel's rows as the tensors that aclnn takes.
#pragma once

#include "ferrule/tensor.h"
#include "kernel/rows.h"

namespace ferrule::ascend {

/// Adds to an address, which is null in workspace that is only being measured.
inline void* moved(const void* address, int64_t bytes) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) + bytes);
}

inline bool is_dense(const Rows& rows) {
  return rows.levels == 1 && (rows.count == 1 || rows.pitches[0] == rows.row_bytes());
}

/// Has an axis for each level, so dense rows are a matrix.
inline TensorView view_of(const Rows& rows) {
  if (is_dense(rows)) return TensorView::contiguous(rows.data, rows.dtype, {rows.count, rows.width});
  Dims shape;
  Dims strides;
  for (int level = rows.levels - 1; level >= 0; --level) {
    const bool is_outermost = level == rows.levels - 1;
    shape.push_back(is_outermost ? rows.count : rows.sizes[level].value);
    strides.push_back(rows.pitches[level] / size_of(rows.dtype));
    if (!is_outermost) shape[0] /= shape[-1];
  }
  shape.push_back(rows.width);
  strides.push_back(1);
  return {rows.data, rows.dtype, shape, strides};
}

inline TensorView reshaped(const TensorView& dense, const Dims& shape) {
  return TensorView::contiguous(dense.data(), dense.dtype(), shape);
}

}  // namespace ferrule::ascend
