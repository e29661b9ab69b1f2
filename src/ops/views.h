// Other shapes and views of an op's tensors.
#pragma once

#include <algorithm>

#include "ferrule/tensor.h"

namespace ferrule {

/// `shape` with another size on its last axis. These two leave a scalar as it is, for a check to refuse.
inline Dims with_width(Dims shape, std::int64_t width) {
  if (shape.size() > 0) shape[-1] = width;
  return shape;
}

inline Dims without_width(const Dims& shape) { return Dims(std::span(shape.begin(), std::max(shape.size() - 1, 0))); }

/// [..., K] as [..., groups, K / groups].
TensorView in_groups(const TensorView& tensor, int64_t groups);

/// As rows of one element, which need no copy for any strides.
TensorView as_column(const TensorView& tensor);

/// For a tensor that broadcasts to `shape`.
TensorView broadcast(const TensorView& tensor, const Dims& shape);

/// Whether the ranges of addresses from their first to their last bytes meet.
bool may_overlap(const TensorView& one, const TensorView& other);

}  // namespace ferrule
