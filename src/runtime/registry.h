// The back ends, and the choice among them.
#pragma once

#include <string_view>

#include "ferrule/context.h"
#include "ferrule/tensor.h"
#include "kernel/backend.h"

namespace ferrule {

/// A back end and the place where it is to run.
struct Target {
  const char* name = nullptr;
  const Backend* backend = nullptr;
  Queue queue;
};

/// The back end for tensors on `device`: the device's own, unless the context names another that reaches them.
Status find_target(const Context& context, Device device, Target& target);

/// Fails for an op that the device's back end does not have at all.
Status check_has_op(DeviceType type, std::string_view op);

/// The device memory functions of a GPU back end, or null.
const DeviceApi* device_api(DeviceType type);

}  // namespace ferrule
