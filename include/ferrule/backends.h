#pragma once

#include <string>
#include <vector>

#include "ferrule/export.h"
#include "ferrule/tensor.h"

namespace ferrule {

struct BackendInfo {
  std::string name;                   // "cpu", "cuda", "sycl", "ascend" or "reference".
  DeviceType device_type;             // Where its tensors live.
  std::vector<std::string> variants;  // Those that can run here, the default first. Empty if none can.
  std::vector<std::string> devices;   // A description of each device.
  std::string problem;                // Why none can run, or empty.
};

/// Every back end that the library knows, usable or not. This loads the GPU modules.
FERRULE_API std::vector<BackendInfo> backends();

/// One back end by name. Only its own module is loaded.
FERRULE_API BackendInfo backend_info(const std::string& name);

}  // namespace ferrule
