// Attention on tensor cores. Each function gives an empty kernel for arguments that it does not suit.
#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

Kernel grouped_attention(const AttentionArgs& args, const Queue& queue);

}  // namespace ferrule::cuda
