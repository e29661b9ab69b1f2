// The CUDA devices, and the runtime's errors.
#pragma once

#include <cuda_runtime_api.h>

#include <string>
#include <vector>

#include "backends/simt/simt.h"

namespace ferrule::cuda {

/// The shared memory that the driver reserves for each block.
inline constexpr int kReservedBytes = 1024;

/// The shared memory that each of so many blocks on an SM can have. One byte more lets only fewer run there.
inline int shared_bytes_each(const simt::Limits& limits, int blocks) {
  return (limits.local_bytes + kReservedBytes) / blocks - kReservedBytes;
}

struct DeviceFacts {
  std::string description;
  std::string problem;  // Why the kernels cannot run on this device, or empty.
  simt::Limits limits;
  bool is_hopper_or_later = false;  // Has TMA and programmatic dependent launch.
  bool has_wgmma = false;           // Hopper alone.
};

/// Why the kernels cannot run on the queue's device, or null.
ErrorText problem(const Queue& queue);

/// `problem` must have accepted the device.
const DeviceFacts& facts(int device);

inline constexpr int kMaxCluster = 8;

/// The blocks that run at once in thread block clusters of this size, with at most `blocks_per_sm` on an SM. A cluster
/// must fit one group of SMs, and the groups differ in size.
int cluster_places(const Queue& queue, int cluster, int blocks_per_sm);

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
  int previous_ = -1;  // The device to restore, or -1 if it was current already.
};

}  // namespace ferrule::cuda
