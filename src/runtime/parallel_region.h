// A persistent parallel region: keeps a pool's threads together for a run of short kernels.
#pragma once

#include <functional>

#include "ferrule/threads.h"

namespace ferrule {

/// Calls `work(region)` on one thread of `pool`, while the others stand by as `region`. A pool waits for all its
/// threads after each kernel, which takes a time slice if one has no core. The region waits only for those that joined.
void in_parallel_region(const Threads& pool, const std::function<void(const Threads& region)>& work);

}  // namespace ferrule
