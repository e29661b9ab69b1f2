// Small matrix multiplications of 16-bit operands in local (shared) memory. A `Tile` is the 16 x 16 accumulators of a
// sub-group (warp):
//
//     Value                                the type of its operands
//     Tile(simt)                           zeros
//     add<kTransposes>(simt, left, right, steps, room)    adds `steps` products of 16 x 16 operands. `room` is scratch
//                                          space for 8 x 16 floats.
//     for_each(simt, visit)                calls `visit(sum, row, column)` for the lane's accumulators, by reference
#pragma once

#include "backends/simt/norm/teams.h"

namespace ferrule::simt {

inline constexpr int kTileSide = 16;
inline constexpr int kTileRoom = kTileSide * kTileSide / 2;

template <class T>
struct LocalTiles {
  T* first;
  int pitch;
  int step = 0;

  FERRULE_INLINE T* at(int index, int row, int column) const { return first + index * step + row * pitch + column; }
};

/// Waits until the work-group's copies to local memory have arrived.
template <class Simt>
FERRULE_INLINE void settle(const Simt& simt) {
  simt.commit_copies();
  simt.template await_copies<0>();
  simt.barrier();
}

}  // namespace ferrule::simt
