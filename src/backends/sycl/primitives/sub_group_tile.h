// The `Tile` of tile.h for devices with no matrix units.
#pragma once

#include "backends/simt/mla/flash_tiles.h"
#include "backends/sycl/matrix_kernels.h"
#include "backends/sycl/simt_layer.h"

namespace ferrule::intel {

/// A lane keeps one column's accumulators, for all of the rows or for half of them.
template <int kLanes, class T>
class SubGroupTile {
 public:
  using Value = T;

  FERRULE_INLINE explicit SubGroupTile(const Simt<kLanes>& /*simt*/) {}

  template <bool kTransposes>
  FERRULE_INLINE void add(const Simt<kLanes>& simt, simt::LocalTiles<T> left, simt::LocalTiles<T> right, int steps,
                          simt::LocalTiles<float> /*room*/) {
    const int column = simt.lane() % kSide;
    FERRULE_NO_UNROLL
    for (int at = 0; at < steps * kSide; at += 2) {
      const int depth = at % kSide;
      const T* factors = kTransposes ? right.at(at / kSide, column, depth) : right.at(at / kSide, depth, column);
      const float first = to_float(factors[0]);
      const float second = to_float(factors[kTransposes ? 1 : right.pitch]);
      FERRULE_UNROLL
      for (int row = 0; row < kLaneRows; ++row) {
        const auto pair = bit_cast<Array<T, 2>>(
            *reinterpret_cast<const uint32_t*>(left.at(at / kSide, first_row(simt) + row, depth)));
        sums_[row] = simt.fma(to_float(pair[1]), second, simt.fma(to_float(pair[0]), first, sums_[row]));
      }
    }
  }

  template <class Visit>
  FERRULE_INLINE void for_each(const Simt<kLanes>& simt, const Visit& visit) {
    FERRULE_UNROLL
    for (int row = 0; row < kLaneRows; ++row) visit(sums_[row], first_row(simt) + row, simt.lane() % kSide);
  }

 private:
  static constexpr int kSide = simt::kTileSide;
  static constexpr int kLaneRows = kSide * kSide / kLanes;

  static FERRULE_INLINE int first_row(const Simt<kLanes>& simt) {
    return kLanes == kSide ? 0 : simt.lane() / kSide * kLaneRows;
  }

  Array<float, kLaneRows> sums_{};
};

template <int kLanes, class T, class Args>
void sub_group_flash(const simt::FlashWork<Args>& work, const Queue& queue) {
  simt::FlashTiles<Simt<kLanes>, SubGroupTile<kLanes, T>, Args>::launch(work, queue);
}

}  // namespace ferrule::intel
