#pragma once

#include <cstdint>
#include <vector>

#include "kernel/backend.h"

namespace ferrule {

/// A kernel with its own copy of its arguments.
struct Step {
  Kernel kernel;
  Queue queue;
  std::vector<uint8_t> args;

  void keep_args(const void* from, size_t bytes) {
    args.assign(static_cast<const uint8_t*>(from), static_cast<const uint8_t*>(from) + bytes);
  }
};

}  // namespace ferrule
