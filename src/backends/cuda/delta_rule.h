#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

Kernel delta_rule(const DeltaRuleArgs& args, const Queue& queue);

}  // namespace ferrule::cuda
