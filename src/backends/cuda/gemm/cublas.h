// NVIDIA's own bf16 GEMM, from the cuBLASLt that the process has or can load. The module does not link it.
#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

bool has_cublas();

/// out = x times the transpose of weight. All are bf16 rows of one level, aligned to 16 bytes.
void cublas_gemm(const Rows& out, const Rows& x, const Rows& weight, const Queue& queue);

}  // namespace ferrule::cuda
