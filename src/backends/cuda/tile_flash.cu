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
  FERRULE_INLINE void add(const Simt& /*simt*/, const T* left, int left_pitch, const T* right, int right_pitch) {
    const Words4 rows = load_matrices<false>(left + Simt::lane() % 16 * left_pitch + Simt::lane() / 16 * 8);
    multiply_tile<T>(sums_, rows, load_tile<kTransposes>(reinterpret_cast<const uint8_t*>(right), 2 * right_pitch));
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
