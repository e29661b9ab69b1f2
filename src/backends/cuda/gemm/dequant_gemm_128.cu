#include "backends/cuda/gemm/dequant_gemm_kernel.cuh"

template ferrule::cuda::DequantGemmKernel ferrule::cuda::dequant_gemm_kernel<128>(QuantType type);
