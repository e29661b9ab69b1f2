#pragma once

#include <vector>

#include "bindings/torch/tensors.h"
#include "ferrule/context.h"

namespace ferrule::pytorch {

/// What a Python `Recording` holds. Python keeps the calls' tensors alive, and this their workspace.
struct Recorder {
  Recording recording;
  std::vector<Tensor> temporaries;
  /// One for all the calls that it suffices for, so that it stays in the cache.
  std::span<std::byte> workspace;
  Device device;
};

}  // namespace ferrule::pytorch
