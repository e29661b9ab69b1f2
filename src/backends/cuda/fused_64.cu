#include "backends/cuda/fused_kernel.cuh"

template ferrule::cuda::FusedKernel ferrule::cuda::fused_kernel<64>(QuantType type);
