// Barriers among some of a work-group's warps, and a place in a ring of stages.
#pragma once

#include "backends/cuda/simt_layer.cuh"

namespace ferrule::cuda {

/// A barrier among `kThreads` of the work-group.
template <int kNumber, int kThreads>
FERRULE_INLINE void barrier_of() {
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "n"(kThreads) : "memory");
}

/// Counts for that barrier, and does not wait.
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
