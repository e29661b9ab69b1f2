#include "backends/cuda/narrow_kernel.cuh"

template ferrule::cuda::NarrowKernel ferrule::cuda::narrow_kernel<16>(QuantType type);
