#pragma once

#include <vector>

#include "ferrule/context.h"
#include "kernel/backend.h"

namespace ferrule {

/// A kernel with its own copy of its arguments.
struct Step {
  Kernel kernel;
  Queue queue;
  std::vector<uint8_t> args;
};

struct Recording::Calls {
  struct Entry {
    const char* op;
    Step step;
  };
  std::vector<Entry> entries;
};

}  // namespace ferrule
