// The SYCL devices, and the queue that a call runs on.
#pragma once

#include <string>
#include <sycl/sycl.hpp>
#include <vector>

#include "backends/simt/simt.h"

namespace ferrule::intel {

struct DeviceFacts {
  std::string description;
  simt::Limits limits;
  std::vector<size_t> sub_group_widths;
  /// A thread can have 256 registers in place of 128, as on every GPU with matrix units.
  bool has_large_registers;
};

/// Why kernels of this sub-group width cannot run on the queue's device, or null.
ErrorText problem(const Queue& queue, int sub_group_width);

/// The caller's queue. A caller with none, or with CPU tensors, gets one of the module's. `problem` must have accepted
/// the queue.
sycl::queue& queue_of(const Queue& queue);

const DeviceFacts& facts(const Queue& queue);

const DeviceApi& device_api();

}  // namespace ferrule::intel
