// The `Tile` of flash_tiles.h for devices with no matrix units.
#pragma once

#include "backends/simt/flash_tiles.h"
#include "backends/sycl/products.h"
#include "backends/sycl/simt_layer.h"

namespace ferrule::intel {

/// A lane keeps one column's sums, for all of the rows or for half of them.
template <int kLanes, class T>
class SubGroupTile {
 public:
  using Value = T;

  FERRULE_INLINE explicit SubGroupTile(const Simt<kLanes>& /*simt*/) {}

  template <bool kTransposes>
  FERRULE_INLINE void add(const Simt<kLanes>& simt, const T* left, int left_pitch, const T* right, int right_pitch) {
    using Run = simt::Stored<T, simt::kPack>;
    const int column = simt.lane() % kSide;
    FERRULE_NO_UNROLL
    for (int depth = 0; depth < kSide; depth += simt::kPack) {
      simt::Pack factors;
      if constexpr (kTransposes) {
        factors = Run::load(simt, right + column * right_pitch + depth).values();
      } else {
        FERRULE_UNROLL
        for (int i = 0; i < simt::kPack; ++i) factors[i] = to_float(right[(depth + i) * right_pitch + column]);
      }
      FERRULE_UNROLL
      for (int row = 0; row < kLaneRows; ++row) {
        const Run values = Run::load(simt, left + (first_row(simt) + row) * left_pitch + depth);
        FERRULE_UNROLL
        for (int i = 0; i < simt::kPack; ++i) sums_[row] = simt.fma(values[i], factors[i], sums_[row]);
      }
    }
  }

  template <class Visit>
  FERRULE_INLINE void for_each(const Simt<kLanes>& simt, const Visit& visit) {
    FERRULE_UNROLL
    for (int row = 0; row < kLaneRows; ++row) visit(sums_[row], first_row(simt) + row, simt.lane() % kSide);
  }

 private:
  static constexpr int kSide = simt::FlashLayout::kSide;
  static constexpr int kLaneRows = kSide * kSide / kLanes;

  static FERRULE_INLINE int first_row(const Simt<kLanes>& simt) { return simt.lane() / kSide * kLaneRows; }

  Array<float, kLaneRows> sums_{};
};

template <int kLanes, class T, class Args>
void sub_group_flash(const simt::FlashWork<Args>& work, const Queue& queue) {
  simt::FlashTiles<Simt<kLanes>, SubGroupTile<kLanes, T>, Args>::launch(work, queue);
}

}  // namespace ferrule::intel
