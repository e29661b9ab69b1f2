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
  int args_kind = -1;

  /// Null if the kernel takes another struct.
  template <class Args>
  const Args* args_as() const {
    return args_kind == kArgsKind<Args> ? reinterpret_cast<const Args*>(args.data()) : nullptr;
  }

  void keep_args(const void* from, size_t bytes) {
    args.assign(static_cast<const uint8_t*>(from), static_cast<const uint8_t*>(from) + bytes);
  }
};

}  // namespace ferrule
