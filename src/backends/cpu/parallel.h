#pragma once

#include "kernel/backend.h"

namespace ferrule::cpu {

using RangeWork = void (*)(const void* state, int64_t begin, int64_t end);

void run_ranges(const Queue& queue, int64_t count, int64_t cost_each, RangeWork work, const void* state);

/// Calls `work(begin, end)` on ranges that cover [0, count), on as many threads as the work is worth.
/// `cost_each` is roughly the bytes that one item reads, or could read in its time. `work` must not throw.
template <class Work>
void parallel_for(const Queue& queue, int64_t count, int64_t cost_each, const Work& work) {
  const auto call = [](const void* state, int64_t begin, int64_t end) {
    (*static_cast<const Work*>(state))(begin, end);
  };
  run_ranges(queue, count, cost_each, call, &work);
}

}  // namespace ferrule::cpu
