#include "backends/cuda/graphs.h"
#include "backends/cuda/products.cuh"
#include "backends/simt/kernels.h"

extern "C" FERRULE_API const ferrule::Module* ferrule_module() {
  using namespace ferrule;
  static const Backend backend{"sm_80+", WeightLayout::kGguf, cuda::problem,
                               choose_kernel<simt::Kernels<cuda::Simt, cuda::Products>>, &cuda::graph_api()};
  static const Module module{kModuleVersion, 1, &backend, &cuda::device_api()};
  return &module;
}
