// The prefix sum of the sequences' costs, by which tile_scheduler.h shares out the work of a decode.
#pragma once

#include "backends/simt/mla/tile_scheduler.h"
#include "backends/simt/primitives/scan.h"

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
    largest = simt.max_over_lanes(largest);
    if (simt.lane() == 0) local.largest[simt.sub_group()] = largest;
    int64_t before = prefix_sum(simt, sum, local.sums).before;
    for (const uint32_t other : local.largest) largest = max_of(largest, other);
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
