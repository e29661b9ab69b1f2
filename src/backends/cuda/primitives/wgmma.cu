#include "backends/cuda/primitives/wgmma.cuh"
#include "kernel/define.h"

namespace ferrule::cuda {
namespace {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kProbeThreads = kWarpGroup;
#else
constexpr int kProbeThreads = Simt::kLanes;
#endif

// The probe's launch bound tells the host whether the driver loaded the sm_90a build, the only one with wgmma.
__global__ void __launch_bounds__(kProbeThreads) probe() {}

}  // namespace

bool has_wgmma_code(const Queue& queue) {
  if (!facts(queue.device).has_wgmma) return false;
  static const bool is_built = [&] {
    cudaFuncAttributes attributes{};
    catch_error([&] {
      const DeviceScope scope(queue.device);
      check(cudaFuncGetAttributes(&attributes, probe));
    });
    return attributes.maxThreadsPerBlock == kWarpGroup;
  }();
  return is_built;
}

}  // namespace ferrule::cuda
