// The delta rule, with its chunks on tensor cores.
#include "backends/cuda/delta_rule.h"
#include "backends/cuda/mma_tile.cuh"
#include "backends/simt/delta_rule.h"

namespace ferrule::cuda {

Kernel delta_rule(const DeltaRuleArgs& args, const Queue& queue) {
  return simt::DeltaRule<Simt>::kernel<simt::run_delta_chunks<Simt, MmaTile<BFloat16>>>("mma_chunks", args, queue);
}

}  // namespace ferrule::cuda
