// Attention on tensor cores. Each function gives an empty kernel for arguments that it does not suit.
#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

Kernel grouped_attention(const AttentionArgs& args, const Queue& queue);

/// Latent attention: of the tuned sizes on Hopper, of those anywhere, and of any whole tiles.
Kernel wgmma_flash(const MlaDecodeArgs& args, const Queue& queue);
Kernel wgmma_flash(const MlaPrefillArgs& args, const Queue& queue);
Kernel mma_flash(const MlaDecodeArgs& args, const Queue& queue);
Kernel mma_flash(const MlaPrefillArgs& args, const Queue& queue);
Kernel tile_flash(const MlaDecodeArgs& args, const Queue& queue);
Kernel tile_flash(const MlaPrefillArgs& args, const Queue& queue);

/// `mma_flash` as it runs on Ampere, where `cp.async` fetches the cache.
Kernel mma_flash_without_tma(const MlaDecodeArgs& args, const Queue& queue);

}  // namespace ferrule::cuda
