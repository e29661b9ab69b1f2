#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

/// For block formats, with or without experts.
Kernel fused_matmul(const MatmulArgs& args, const Queue& queue);

}  // namespace ferrule::cuda
