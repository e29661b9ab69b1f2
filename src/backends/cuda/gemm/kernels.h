// The GEMMs of block-quantised weights with tiles of tokens. With experts, they are grouped GEMMs.
#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

/// Rounds the tokens to int8, for up to 16 tokens to a matrix. See int8_mma_layout.h.
Kernel int8_mma_gemm(const MatmulArgs& args, const Queue& queue);

/// Dequantises the weights to bf16 in registers, for more tokens. See dequant_gemm_layout.h.
Kernel dequant_gemm(const MatmulArgs& args, const Queue& queue);

/// Empty if the arguments do not suit it.
Kernel fused_gemv(const FusedMatmulArgs& args, const Queue& queue);

}  // namespace ferrule::cuda
