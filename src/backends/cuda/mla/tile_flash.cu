// The attention kernels that all GPUs share, on tensor cores: the indexer, and the sizes that have no tuned kernel.
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/primitives/mma_tile.cuh"
#include "backends/simt/mla/flash_tiles.h"
#include "backends/simt/mla/indexer.h"

namespace ferrule::cuda {
namespace {

template <class Args>
Kernel choose(const Args& args, const Queue& queue) {
  if (simt::FlashLayout::of(simt::flash_view(args), Simt::limits(queue)).rows == 0) return {};
  return for_half_type(args.out.dtype, [&]<class T>(T) {
    return simt::flash_kernel<Simt, simt::FlashTiles<Simt, MmaTile<T>, simt::FlashView<Args>>>("tile_flash", args,
                                                                                               queue);
  });
}

}  // namespace

Kernel tile_flash(const MlaDecodeArgs& args, const Queue& queue) { return choose(args, queue); }
Kernel tile_flash(const MlaPrefillArgs& args, const Queue& queue) { return choose(args, queue); }
Kernel tile_flash(const PagedAttentionArgs& args, const Queue& queue) { return choose(args, queue); }

Kernel mma_index(const IndexerArgs& args) {
  return for_half_type(args.q.dtype, [&]<class T>(T) {
    return simt::indexer_kernel<Simt, simt::IndexTiles<Simt, MmaTile<T>>::launch>("mma_index", args);
  });
}

}  // namespace ferrule::cuda
