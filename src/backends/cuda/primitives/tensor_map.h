#pragma once

#include <optional>

#include "kernel/backend.h"

namespace ferrule::cuda {

/// A TMA descriptor (`CUtensorMap`) for a stack of matrices of bytes, from which TMA copies boxes.
struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

/// Empty if the device has no TMA, or if the weight's strides do not suit TMA.
std::optional<TensorMap> map_weight(const MatmulArgs& args, int box_bytes, int box_rows, const Queue& queue);

/// Describes rows with one stride as a matrix. A box is 128 bytes wide, and swizzled.
std::optional<TensorMap> map_rows(const Rows& rows, int box_rows, const Queue& queue);

/// Describes rows indexed by token and head as one matrix for each head. A box is 128 bytes wide, and swizzled.
std::optional<TensorMap> map_heads(const Rows& rows, int heads, int box_tokens, const Queue& queue);

}  // namespace ferrule::cuda
