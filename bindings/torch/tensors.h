// PyTorch's tensors in the library's terms.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "ferrule/tensor.h"

namespace ferrule::pytorch {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

Device device_of(const Tensor& tensor);

TensorView view(const Tensor& tensor);
std::optional<TensorView> view(const std::optional<Tensor>& tensor);

/// A new contiguous tensor on the device of `beside`, by default of its dtype.
Tensor allocate(const Tensor& beside, const Dims& shape, std::optional<ScalarType> dtype = std::nullopt);

Dims shape_of(const Tensor& tensor);

// Outputs are allocated before an op checks its arguments, so these two take a scalar as well.
int64_t last_size(const Tensor& tensor);
Dims with_last_size(const Tensor& tensor, int64_t size);

/// For enums of one byte. A number out of range becomes a value that the op refuses.
template <class Enum>
Enum enum_of(int64_t number) {
  return static_cast<Enum>(number >= 0 && number < UINT8_MAX ? number : UINT8_MAX);
}

}  // namespace ferrule::pytorch
