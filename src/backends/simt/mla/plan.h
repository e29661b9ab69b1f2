// The prefix sum of the sequences' costs, by which tile_scheduler.h shares out the work of a decode.
#pragma once

#include "backends/simt/mla/tile_scheduler.h"

namespace ferrule::simt {

/// One work-group (block), in which each thread has a run of the sequences.
template <class Simt>
struct Plan {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kSubGroups = kMaxThreads / Simt::kLanes;
  PlanArgs args;

  struct Local {
    int64_t sums[kSubGroups];
    uint32_t largest[kSubGroups];
  };

  static void run(const PlanArgs& args, const Queue& queue) {
    Simt::launch(queue, {1, kMaxThreads, sizeof(Local)}, Plan{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    Local& local = *reinterpret_cast<Local*>(simt.local());
    const int64_t each = ceil_div(args.sequences, kMaxThreads);
    const int64_t first = simt.thread() * each;
    const int64_t end = min_of(first + each, args.sequences);
    simt.await_earlier_kernels();
    int64_t sum = 0;
    uint32_t largest = 0;
    for (int64_t i = first; i < end; ++i) {
      sum += args.cost(i);
      largest = max_of<uint32_t>(largest, args.cost(i));
    }
    int64_t before = 0;
    FERRULE_UNROLL
    for (int distance = 1; distance < Simt::kLanes; distance *= 2) {
      const int64_t other = simt.shuffle_xor(sum, distance);
      before += (simt.lane() & distance) != 0 ? other : 0;
      sum += other;
    }
    largest = simt.max_over_lanes(largest);
    if (simt.lane() == 0) {
      local.sums[simt.sub_group()] = sum;
      local.largest[simt.sub_group()] = largest;
    }
    simt.barrier();
    for (int other = 0; other < simt.sub_group(); ++other) {
      before += local.sums[other];
      largest = max_of(largest, local.largest[other]);
    }
    for (int64_t i = first; i < end; ++i) {
      args.out[i] = before;
      before += args.cost(i);
    }
    if (simt.thread() < kMaxThreads - 1) return;
    args.out[args.sequences] = before;
    args.out[args.sequences + 1] = largest;
  }
};

}  // namespace ferrule::simt
