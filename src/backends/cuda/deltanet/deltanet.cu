// The convolution, and the delta rule with its chunks on tensor cores.
#include "backends/cuda/deltanet/deltanet.h"
#include "backends/cuda/deltanet/mma_solve.cuh"
#include "backends/cuda/deltanet/wgmma_scan.cuh"
#include "backends/cuda/primitives/mma_tile.cuh"
#include "backends/simt/deltanet/conv.h"
#include "backends/simt/deltanet/delta_rule.h"

namespace ferrule::cuda {
namespace {

void run_wgmma_chunks(const simt::DeltaChunks& chunks, const Queue& queue) {
  MmaSolve::launch(chunks, queue);
  WgmmaScan::launch(chunks, queue);
}

}  // namespace

Kernel causal_conv(const ConvArgs& args) { return simt::conv_kernel<Simt, 4>(args); }

Kernel delta_rule(const DeltaRuleArgs& args, const Queue& queue) {
  if (!WgmmaScan::suits(args, queue)) return mma_delta_rule(args, queue);
  return simt::DeltaRule<Simt>::kernel<run_wgmma_chunks>("wgmma_chunks", args, queue);
}

Kernel mma_delta_rule(const DeltaRuleArgs& args, const Queue& queue) {
  return simt::DeltaRule<Simt>::kernel<simt::run_delta_chunks<Simt, MmaTile<BFloat16>>>("mma_chunks", args, queue);
}

}  // namespace ferrule::cuda
