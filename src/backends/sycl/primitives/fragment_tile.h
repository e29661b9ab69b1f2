// The `Tile` of tile.h on the fragments of xmx2d.h, for operands that a kernel has prepared in local (shared) memory.
#pragma once

#include "backends/simt/primitives/tile.h"
#include "backends/sycl/primitives/xmx2d.h"

namespace ferrule::intel {

template <class Xmx>
class FragmentTile {
 public:
  using Value = BFloat16;

  FERRULE_INLINE explicit FragmentTile(const Xmx& /*xmx*/) {}

  template <bool kTransposes>
    requires kTransposes
  FERRULE_INLINE void add(const Xmx& xmx, simt::LocalTiles<Value> left, simt::LocalTiles<Value> right, int steps,
                          simt::LocalTiles<float> /*room*/) {
    FERRULE_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const Right columns = gather_right(xmx, right.at(step, xmx.lane(), 0));
      FERRULE_UNROLL_FRAGMENTS
      for (int half = 0; half < 2; ++half) {
        Left rows{};
        FERRULE_UNROLL_FRAGMENTS
        for (int i = 0; i < kFragmentRows; ++i) rows[i] = left.at(step, half * kFragmentRows + i, xmx.lane())->bits;
        sums_[half] = as_pack(xmx.template mad<Value>(rows, columns, as_sums(sums_[half])));
      }
    }
  }

  template <class Visit>
  FERRULE_INLINE void for_each(const Xmx& xmx, const Visit& visit) {
    FERRULE_UNROLL_FRAGMENTS
    for (int row = 0; row < simt::kTileSide; ++row)
      visit(sums_[row / kFragmentRows][row % kFragmentRows], row, xmx.lane());
  }

 private:
  Array<simt::Pack, 2> sums_{};
};

}  // namespace ferrule::intel
