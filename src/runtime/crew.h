// Keeps a pool's threads together for a run of short kernels.
#pragma once

#include <functional>

#include "ferrule/threads.h"

namespace ferrule {

/// Calls `work(crew)` on one thread of `pool`, while the others stand by as `crew`. A pool waits for all its threads
/// after each kernel, which takes a time slice if one has no core. The crew waits only for those that joined in.
void with_crew(const Threads& pool, const std::function<void(const Threads& crew)>& work);

}  // namespace ferrule
