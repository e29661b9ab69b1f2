#include <iterator>

#include "backends/cuda/attention/kernels.h"
#include "backends/cuda/deltanet/deltanet.h"
#include "backends/cuda/dispatch.cuh"
#include "backends/cuda/graphs.h"
#include "backends/simt/kernels.h"

namespace ferrule::cuda {
namespace {

using SharedKernels = simt::Kernels<Simt, MatrixKernels<true>>;

struct Kernels : SharedKernels {
  using SharedKernels::choose;

  static Kernel choose(const AttentionArgs& args, const Queue& queue) {
    const Kernel kernel = grouped_attention(args, queue);
    return kernel.run != nullptr ? kernel : SharedKernels::choose(args, queue);
  }

  static Kernel choose(const ConvArgs& args, const Queue& /*queue*/) { return causal_conv(args); }
};

/// Ampere's kernels on any GPU, so that tests on Hopper reach them too.
struct Sm80Kernels : Kernels {
  using Kernels::choose;

  static Kernel choose(const MatmulArgs& args, const Queue& queue) {
    return simt::Kernels<Simt, MatrixKernels<false>>::choose(args, queue);
  }

  static Kernel choose(const MlaDecodeArgs& args, const Queue& queue) {
    const Kernel kernel = mma_flash_without_tma(args, queue);
    return kernel.run != nullptr ? kernel : Kernels::choose(args, queue);
  }

  static Kernel choose(const MlaPrefillArgs& args, const Queue& queue) {
    const Kernel kernel = mma_flash(args, queue);
    return kernel.run != nullptr ? kernel : Kernels::choose(args, queue);
  }

  static Kernel choose(const DeltaRuleArgs& args, const Queue& queue) { return mma_delta_rule(args, queue); }
};

}  // namespace
}  // namespace ferrule::cuda

extern "C" FERRULE_API const ferrule::Module* ferrule_module() {
  using namespace ferrule;
  static const Backend variants[] = {
      {"sm_80+", WeightLayout::kGguf, cuda::problem, choose_kernel<cuda::Kernels>, &cuda::graph_api()},
      {"sm80", WeightLayout::kGguf, cuda::problem, choose_kernel<cuda::Sm80Kernels>, &cuda::graph_api()}};
  static const Module module{kModuleVersion, std::size(variants), variants, &cuda::device_api()};
  return &module;
}
