#include "backends/cuda/gemm/wgmma_gemm_kernel.cuh"

template ferrule::cuda::WgmmaGemmKernel ferrule::cuda::wgmma_gemm_kernel<256>(QuantType type);
