#pragma once

#include <optional>

#include "kernel/backend.h"

namespace ferrule::cuda {

/// The driver's description of matrices of bytes, from which the copy engine cuts boxes.
struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

/// Nothing if the device has no such engine, or the weight's strides do not suit it.
std::optional<TensorMap> map_weight(const MatmulArgs& args, int box_bytes, int box_rows, const Queue& queue);

/// A matrix for each head, of rows that are for each token and head. Boxes are 128 swizzled bytes wide.
std::optional<TensorMap> map_heads(const Rows& rows, int heads, int box_tokens, const Queue& queue);

}  // namespace ferrule::cuda
