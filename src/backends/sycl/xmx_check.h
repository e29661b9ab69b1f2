// XMX is used on a device only after it has agreed there with the sub-group product.
#pragma once

#include <string>
#include <sycl/sycl.hpp>

#include "backends/sycl/matrix_kernels.h"

namespace ferrule::intel {

struct XmxVerdict {
  int columns;  // Of the matrix units' product: 8 or 16, or 0 if they must not be used.
  std::string summary;
};

/// For the queue's device, which is checked on the first call.
const XmxVerdict& xmx_verdict(const Queue& queue);

/// Why `candidate` cannot stand in for the sub-group product, or nothing if it gives the same results. This waits.
std::string compare_with_sub_groups(Product candidate, sycl::queue& queue);
std::string compare_with_sub_groups(Flash<MlaPrefillArgs> candidate, sycl::queue& queue);

}  // namespace ferrule::intel
