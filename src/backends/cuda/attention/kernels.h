// Attention on tensor cores. Each function gives an empty kernel for arguments that it does not suit.
#pragma once

#include "kernel/backend.h"

namespace ferrule::cuda {

Kernel grouped_attention(const AttentionArgs& args, const Queue& queue);

/// Multi-head latent attention (MLA). `wgmma_flash` takes the sizes of mla/shapes.h on Hopper, `mma_flash` takes them
/// on any GPU, and `tile_flash` takes any multiples of 16.
Kernel wgmma_flash(const MlaDecodeArgs& args, const Queue& queue);
Kernel wgmma_flash(const MlaPrefillArgs& args, const Queue& queue);
Kernel mma_flash(const MlaDecodeArgs& args, const Queue& queue);
Kernel mma_flash(const MlaPrefillArgs& args, const Queue& queue);
Kernel tile_flash(const MlaDecodeArgs& args, const Queue& queue);
Kernel tile_flash(const MlaPrefillArgs& args, const Queue& queue);

/// Paged attention. `mma_flash` takes heads of 64, 128 or 256.
Kernel mma_flash(const PagedAttentionArgs& args, const Queue& queue);
Kernel tile_flash(const PagedAttentionArgs& args, const Queue& queue);

Kernel mma_index(const IndexerArgs& args);

/// `mma_flash` as it runs on Ampere, where `cp.async` fetches the cache.
Kernel mma_flash_without_tma(const MlaDecodeArgs& args, const Queue& queue);

}  // namespace ferrule::cuda
