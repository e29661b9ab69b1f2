// Describes a strided tensor in the terms that kernels take.
#pragma once

#include <optional>

#include "ferrule/tensor.h"
#include "kernel/args.h"

namespace ferrule {

/// The tensor's rows along its last axis, or nothing if they are not adjacent elements or have too many levels.
std::optional<Rows> rows_in_place(const TensorView& tensor);

bool is_contiguous(const TensorView& tensor);

/// [..., K] as [..., groups, K / groups].
TensorView in_groups(const TensorView& tensor, int64_t groups);

/// As rows of one element, which need no copy for any strides.
TensorView as_column(const TensorView& tensor);

/// For a tensor that broadcasts to `shape`.
TensorView broadcast(const TensorView& tensor, const Dims& shape);

CopyArgs copy_args(const TensorView& tensor, uint8_t* dense, bool to_dense);

}  // namespace ferrule
