#include "ops/views.h"

namespace ferrule {

TensorView in_groups(const TensorView& tensor, int64_t groups) {
  if (groups == 1) return tensor;
  Dims shape = tensor.shape();
  Dims strides = tensor.strides();
  shape.push_back(tensor.size(-1) / groups);
  strides.push_back(tensor.stride(-1));
  shape[-2] = groups;
  strides[-2] = shape[-1] * strides[-1];
  return {tensor.data(), tensor.dtype(), shape, strides, tensor.device()};
}

TensorView as_column(const TensorView& tensor) {
  Dims shape = tensor.shape();
  Dims strides = tensor.strides();
  shape.push_back(1);
  strides.push_back(1);
  return {tensor.data(), tensor.dtype(), shape, strides, tensor.device()};
}

TensorView broadcast(const TensorView& tensor, const Dims& shape) {
  Dims strides = shape;
  for (int axis = -shape.size(); axis < 0; ++axis)
    strides[axis] = -axis <= tensor.rank() && tensor.size(axis) == shape[axis] ? tensor.stride(axis) : 0;
  return {tensor.data(), tensor.dtype(), shape, strides, tensor.device()};
}

bool may_overlap(const TensorView& one, const TensorView& other) {
  const auto starts_within = [](const TensorView& tensor, const TensorView& range) {
    int64_t elements = 1;
    for (int axis = 0; axis < range.rank(); ++axis) elements += (range.size(axis) - 1) * range.stride(axis);
    const uintptr_t distance = reinterpret_cast<uintptr_t>(tensor.data()) - reinterpret_cast<uintptr_t>(range.data());
    return range.element_count() > 0 && distance < static_cast<uintptr_t>(elements * size_of(range.dtype()));
  };
  return starts_within(one, other) || starts_within(other, one);
}

}  // namespace ferrule
