// The products of block formats with tiles of tokens, with or without experts.
#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

/// In int8, for up to 16 tokens to a matrix.
Kernel int8_mma_gemm(const MatmulArgs& args, const Queue& queue);

/// In bf16.
Kernel dequant_gemm(const MatmulArgs& args, const Queue& queue);

}  // namespace ferrule::cuda
