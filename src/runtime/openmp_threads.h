#pragma once

#include "ferrule/threads.h"

namespace ferrule {

/// The default for callers that bring no threads.
const Threads& openmp_threads();

}  // namespace ferrule
