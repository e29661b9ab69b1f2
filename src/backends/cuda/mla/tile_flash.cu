// MLA of the sizes that have no tuned kernel: simt/mla/flash_tiles.h, on tensor cores.
#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/primitives/mma_tile.cuh"
#include "backends/simt/mla/flash_tiles.h"

namespace ferrule::cuda {
namespace {

template <class Args>
Kernel choose(const Args& args, const Queue& queue) {
  if (simt::FlashLayout::of(args, Simt::limits(queue)).rows == 0) return {};
  return for_half_type(args.out.dtype, [&]<class T>(T) {
    return simt::flash_kernel<Simt, simt::FlashTiles<Simt, MmaTile<T>, Args>>("tile_flash", args, queue);
  });
}

}  // namespace

Kernel tile_flash(const MlaDecodeArgs& args, const Queue& queue) { return choose(args, queue); }
Kernel tile_flash(const MlaPrefillArgs& args, const Queue& queue) { return choose(args, queue); }

}  // namespace ferrule::cuda
