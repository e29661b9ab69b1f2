// XMX is used on a device only after it has agreed there with the sub-group product.
#pragma once

#include <string>
#include <sycl/sycl.hpp>

#include "backends/sycl/products.h"

namespace ferrule::intel {

struct XmxVerdict {
  int columns;  // 0 if it must not be used.
  std::string summary;
};

XmxVerdict check_xmx(sycl::queue& queue);

/// Why `candidate` cannot stand in for the sub-group product, or nothing if it gives the same results. This waits.
std::string compare_with_sub_groups(Product candidate, sycl::queue& queue);
std::string compare_with_sub_groups(Flash<MlaPrefillArgs> candidate, sycl::queue& queue);

}  // namespace ferrule::intel
