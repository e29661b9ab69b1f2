#include "backends/cuda/gemm/wgmma_gemm_kernel.cuh"

template ferrule::cuda::WgmmaGemmKernel ferrule::cuda::wgmma_gemm_kernel<128>(QuantType type);
