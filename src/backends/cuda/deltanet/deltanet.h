#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

Kernel causal_conv(const ConvArgs& args);
Kernel delta_rule(const DeltaRuleArgs& args, const Queue& queue);

/// `delta_rule` without Hopper's wgmma kernels.
Kernel mma_delta_rule(const DeltaRuleArgs& args, const Queue& queue);

}  // namespace ferrule::cuda
