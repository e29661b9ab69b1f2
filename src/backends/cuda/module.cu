#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/deltanet/deltanet.h"
#include "backends/cuda/dispatch.cuh"
#include "backends/cuda/graphs.h"
#include "backends/simt/kernels.h"

namespace ferrule::cuda {
namespace {

using SharedKernels = simt::Kernels<Simt, MatrixKernels>;

struct Kernels : SharedKernels {
  using SharedKernels::choose;

  static Kernel choose(const AttentionArgs& args, const Queue& queue) {
    const Kernel kernel = grouped_attention(args, queue);
    return kernel.run != nullptr ? kernel : SharedKernels::choose(args, queue);
  }

  static Kernel choose(const ConvArgs& args, const Queue& /*queue*/) { return causal_conv(args); }
};

}  // namespace
}  // namespace ferrule::cuda

extern "C" FERRULE_API const ferrule::Module* ferrule_module() {
  using namespace ferrule;
  static const Backend backend{"sm_80+", WeightLayout::kGguf, cuda::problem, choose_kernel<cuda::Kernels>,
                               &cuda::graph_api()};
  static const Module module{kModuleVersion, 1, &backend, &cuda::device_api()};
  return &module;
}
