// The products of block formats with tiles of tokens, with or without experts.
#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

/// In int8, for up to 16 tokens to a matrix.
Kernel narrow_matmul(const MatmulArgs& args, const Queue& queue);

/// In bf16.
Kernel fused_matmul(const MatmulArgs& args, const Queue& queue);

}  // namespace ferrule::cuda
