// PyTorch's tensors in the library's terms.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>

#include "ferrule/tensor.h"

namespace ferrule::pytorch {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

Device device_of(const Tensor& tensor);

TensorView view(const Tensor& tensor);
std::optional<TensorView> view(const std::optional<Tensor>& tensor);

/// A new contiguous tensor on the device of `beside`, by default of its dtype.
Tensor allocate(const Tensor& beside, const Dims& shape, std::optional<ScalarType> dtype = std::nullopt);

Dims shape_of(const Tensor& tensor);

}  // namespace ferrule::pytorch
