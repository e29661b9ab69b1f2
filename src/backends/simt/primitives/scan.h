// Prefix sums over a work-group (block).
#pragma once

#include "backends/simt/simt.h"

namespace ferrule::simt {

template <class T>
struct PrefixSum {
  T before;  // Over the threads before this one.
  T total;
};

/// All threads take part. `local` has room for a value of each sub-group, and is free again after the call.
template <class Simt, class T>
FERRULE_INLINE PrefixSum<T> prefix_sum(const Simt& simt, T value, T* local) {
  PrefixSum<T> sum{0, 0};
  FERRULE_UNROLL
  for (int distance = 1; distance < Simt::kLanes; distance *= 2) {
    const T other = simt.shuffle_xor(value, distance);
    sum.before += (simt.lane() & distance) != 0 ? other : 0;
    value += other;
  }
  if (simt.lane() == 0) local[simt.sub_group()] = value;
  simt.barrier();
  for (int other = 0; other < simt.threads() / Simt::kLanes; ++other) {
    sum.before += other < simt.sub_group() ? local[other] : 0;
    sum.total += local[other];
  }
  simt.barrier();
  return sum;
}

}  // namespace ferrule::simt
