#include "backends/cuda/gemm/int8_mma_kernel.cuh"

template ferrule::cuda::Int8MmaKernel ferrule::cuda::int8_mma_kernel<8>(QuantType type);
