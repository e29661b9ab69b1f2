// The `Tile` of tile.h on tensor cores: 16 x 16 accumulators, as two `mma` instructions for each step.
#pragma once

#include "backends/cuda/primitives/mma.cuh"
#include "backends/simt/primitives/tile.h"

namespace ferrule::cuda {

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

}  // namespace ferrule::cuda
