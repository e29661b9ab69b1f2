// Latent attention of the other sizes, in the kernel that all GPUs share.
#include "backends/cuda/attention.h"
#include "backends/cuda/mma.cuh"
#include "backends/simt/flash_tiles.h"

namespace ferrule::cuda {
namespace {

template <class T>
class MmaTile {
 public:
  using Value = T;

  FERRULE_INLINE explicit MmaTile(const Simt& /*simt*/) {}

  template <bool kTransposes>
  FERRULE_INLINE void add(const Simt& /*simt*/, simt::LocalTiles<T> left, simt::LocalTiles<T> right, int steps,
                          simt::LocalTiles<float> /*room*/) {
    for (int i = 0; i < steps; ++i) {
      multiply_tile<T>(sums_, load_matrices<false>(left.at(i, Simt::lane() % 16, Simt::lane() / 16 * 8)),
                       load_tile<kTransposes>(reinterpret_cast<const uint8_t*>(right.at(i, 0, 0)), 2 * right.pitch));
    }
  }

  template <class Visit>
  FERRULE_INLINE void for_each(const Simt& /*simt*/, const Visit& visit) {
    FERRULE_UNROLL
    for (int i = 0; i < 8; ++i)
      visit(sums_[i], Simt::lane() / 4 + i / 2 % 2 * 8, i / 4 * 8 + Simt::lane() % 4 * 2 + i % 2);
  }

 private:
  float sums_[8] = {};
};

template <class Args>
Kernel choose(const Args& args, const Queue& queue) {
  if (simt::FlashLayout::of(args, Simt::limits(queue)).rows == 0) return {};
  if (args.out.dtype == DType::kFloat16)
    return simt::flash_kernel<Simt, simt::FlashTiles<Simt, MmaTile<Half>, Args>>("tile_flash", args, queue);
  return simt::flash_kernel<Simt, simt::FlashTiles<Simt, MmaTile<BFloat16>, Args>>("tile_flash", args, queue);
}

}  // namespace

Kernel tile_flash(const MlaDecodeArgs& args, const Queue& queue) { return choose(args, queue); }
Kernel tile_flash(const MlaPrefillArgs& args, const Queue& queue) { return choose(args, queue); }

}  // namespace ferrule::cuda
