#include "backends/sycl/primitives/xe_unit.h"
#include "backends/sycl/xmx2d_kernels.h"

namespace ferrule::intel {

Kernel choose_xmx2d(int args_kind, const void* args, const Queue& queue) {
  return Xmx2dKernels<XeUnit>::choose(args_kind, args, queue);
}

}  // namespace ferrule::intel
