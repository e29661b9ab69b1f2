#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

Kernel causal_conv(const ConvArgs& args);
Kernel delta_rule(const DeltaRuleArgs& args, const Queue& queue);

}  // namespace ferrule::cuda
