// Named barriers among some of a block's warps, and a position in a ring of pipeline stages.
#pragma once

#include "backends/cuda/simt_layer.cuh"

namespace ferrule::cuda {

/// A barrier among `kThreads` threads of the block.
template <int kNumber, int kThreads>
FERRULE_INLINE void barrier_of() {
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "n"(kThreads) : "memory");
}

/// Arrives at the barrier without waiting.
template <int kNumber, int kThreads>
FERRULE_INLINE void pass_barrier() {
  asm volatile("bar.arrive %0, %1;" ::"n"(kNumber), "n"(kThreads) : "memory");
}

struct RingPlace {
  int stage = 0;
  int parity = 0;

  FERRULE_INLINE void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    parity ^= 1;
  }
};

}  // namespace ferrule::cuda
