#pragma once

#include "kernel/sigmoid.h"

namespace ferrule::simt {

template <class Simt>
FERRULE_INLINE float tanh_of(const Simt& simt, float x) {
  return x * x < kSmallTanhSquare ? small_tanh(x) : 1 - 2 * simt.reciprocal(1 + simt.exp2(2 * kLog2E * x));
}

}  // namespace ferrule::simt
