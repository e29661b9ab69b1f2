// XMX is used on a device only after its results have agreed there with those of the plain sub-group kernels.
#pragma once

#include <string>
#include <sycl/sycl.hpp>

#include "backends/sycl/matrix_kernels.h"

namespace ferrule::intel {

struct XmxVerdict {
  int columns;           // Of the matrix units' tile: 8 or 16, or 0 if they must not be used.
  bool has_block_loads;  // The xmx2d kernels may be used too.
  std::string summary;
};

/// The verdict for the queue's device. The first call runs the check.
const XmxVerdict& xmx_verdict(const Queue& queue);

/// Why `candidate` cannot replace the sub-group GEMM, or nothing if it gives the same results. Waits for the device.
std::string compare_with_sub_groups(Gemm candidate, sycl::queue& queue);
std::string compare_with_sub_groups(Flash<MlaPrefillArgs> candidate, sycl::queue& queue);
/// Both comparisons, for the kernels that `candidate` chooses.
std::string compare_with_sub_groups(Choose candidate, sycl::queue& queue);

}  // namespace ferrule::intel
