#include <map>
#include <tuple>

#include "backends/cuda/simt_layer.cuh"
#include "kernel/define.h"

namespace ferrule::cuda {
namespace {

struct Idle {
  static constexpr int kMaxThreads = Simt::kLanes;
  FERRULE_INLINE void operator()(const Simt& /*simt*/) const {}
};

int ask_driver(int device, int cluster, int blocks_per_sm) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeClusterDimension;
  attribute.val.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(cluster);
  config.blockDim = dim3(Idle::kMaxThreads);
  config.dynamicSmemBytes = shared_bytes_each(facts(device).limits, blocks_per_sm + 1) + kReservedBytes;
  config.attrs = &attribute;
  config.numAttrs = 1;
  int clusters = 0;
  catch_error([&] {
    const DeviceScope scope(device);
    allow_all_shared_memory<Idle>(device);
    check(cudaOccupancyMaxActiveClusters(&clusters, entry_of<Idle>(), &config));
  });
  return clusters * cluster;
}

}  // namespace

int cluster_places(const Queue& queue, int cluster, int blocks_per_sm) {
  if (cluster == 1) return blocks_per_sm * Simt::limits(queue).cores;
  static thread_local std::map<std::tuple<int, int, int>, int> known;
  const auto [place, is_new] = known.try_emplace({queue.device, cluster, blocks_per_sm});
  if (is_new) place->second = ask_driver(queue.device, cluster, blocks_per_sm);
  return place->second;
}

}  // namespace ferrule::cuda
