#include "backends/cuda/gemm/kernels.h"
#include "backends/cuda/simt_layer.cuh"
#include "backends/simt/gemm/fused_gemv.h"

namespace ferrule::cuda {

Kernel fused_gemv(const FusedMatmulArgs& args, const Queue& queue) { return simt::fused_matvec<Simt>(args, queue); }

}  // namespace ferrule::cuda
