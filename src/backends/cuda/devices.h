// The CUDA devices, and the runtime's errors.
#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <vector>

#include "backends/simt/simt.h"

namespace ferrule::cuda {

/// The driver takes this much local memory for each work-group.
inline constexpr int kReservedBytes = 1024;

struct DeviceFacts {
  std::string description;
  std::string problem;  // Why the kernels cannot run on it, or empty.
  simt::Limits limits;
  bool is_hopper_or_later = false;  // It has the copy engine, and kernels can start early.
  bool has_wgmma = false;           // Hopper alone.
};

/// Why the kernels cannot run on the queue's device, or null.
ErrorText problem(const Queue& queue);

/// For a device that has no problem.
const DeviceFacts& facts(int device);

const DeviceApi& device_api();

/// Throws unless the call succeeded.
void check(cudaError_t result);

/// Makes a device current for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_ = -1;  // If it was another.
};

}  // namespace ferrule::cuda
