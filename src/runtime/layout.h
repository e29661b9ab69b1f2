// Describes a strided tensor in the terms that kernels take.
#pragma once

#include <optional>

#include "ferrule/recording.h"
#include "ferrule/tensor.h"
#include "kernel/args.h"

namespace ferrule {

/// The tensor's rows along its last axis, or nothing if they are not adjacent elements or have too many levels.
std::optional<Rows> rows_in_place(const TensorView& tensor);

bool is_contiguous(const TensorView& tensor);

MemoryRange memory_of(const TensorView& tensor);
MemoryRange memory_of(const Rows& rows);

CopyArgs copy_args(const TensorView& tensor, uint8_t* dense, bool to_dense);

}  // namespace ferrule
