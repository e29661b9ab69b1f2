// Hopper's thread block clusters: blocks that run at the same time, and can reach each other's shared memory.
#pragma once

#include "backends/cuda/primitives/tma.cuh"

namespace ferrule::cuda {

#if __CUDA_ARCH__ >= 900
/// It orders no memory access.
FERRULE_INLINE void relaxed_cluster_barrier() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// It publishes the block's shared memory. The usual form waits for global memory too, which takes far longer.
FERRULE_INLINE void cluster_barrier() {
#if CUDART_VERSION >= 12080
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  relaxed_cluster_barrier();
}

/// Must come before a barrier's memory is used for anything else: the SM may write its cached state back later.
FERRULE_INLINE void invalidate(Mbarrier& barrier) {
  asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

/// The address of the same shared memory in the cluster's block `rank`.
FERRULE_INLINE uint32_t address_in(int rank, const void* shared) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(shared)), "r"(rank));
  return address;
}

FERRULE_INLINE Array<float, 4> load_from(int rank, const float* shared) {
  Array<float, 4> values;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "r"(address_in(rank, shared))
               : "memory");
  return values;
}

FERRULE_INLINE void arrive_in(int rank, Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, &barrier)) : "memory");
}

/// `Mbarrier::copy_box` to both blocks of a cluster of two. It signals the barrier in each.
FERRULE_INLINE void multicast_box(Mbarrier& barrier, void* shared, const TensorMap& map, int byte, int row) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(byte), "r"(row), "r"(0), "r"(shared_address(&barrier)), "h"(uint16_t{3})
      : "memory");
}
#endif

}  // namespace ferrule::cuda
