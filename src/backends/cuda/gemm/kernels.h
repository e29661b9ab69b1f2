// The GEMMs of block-quantised weights with tiles of tokens. With experts, they are grouped GEMMs.
#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

/// Rounds the tokens to int8, for up to 16 tokens to a matrix. See int8_mma_layout.h.
Kernel int8_mma_gemm(const MatmulArgs& args, const Queue& queue);

/// Dequantises the weights to bf16 in registers, for more tokens. See dequant_gemm_layout.h.
Kernel dequant_gemm(const MatmulArgs& args, const Queue& queue);

/// The same where the device `has_wgmma_code`, for any number of tokens, and for 16-bit float weights too. See
/// wgmma_gemm_layout.h. Empty if the arguments do not suit it, like the following.
Kernel wgmma_gemm(const MatmulArgs& args, const Queue& queue);

/// Rounds both operands to int8 after a Hadamard rotation, for many tokens on Hopper. See rotated_gemm.cu.
Kernel rotated_gemm(const MatmulArgs& args, const Queue& queue);

Kernel fused_gemv(const FusedMatmulArgs& args, const Queue& queue);

}  // namespace ferrule::cuda
