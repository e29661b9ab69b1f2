// Hopper's copy engine. It leaves the threads and the queue of their loads free, and signals a barrier in local memory.
#pragma once

#include "backends/cuda/simt_layer.cuh"
#include "backends/cuda/tensor_map.h"

namespace ferrule::cuda {

FERRULE_INLINE uint32_t local_address(const void* local) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(local));
}

/// Each phase waits for one `expect`, and for the bytes that it names. One thread starts the copies, and any may
/// `await`.
struct Arrival {
  uint64_t state;

#if __CUDA_ARCH__ >= 900
  /// A barrier must come between this and other threads' use.
  FERRULE_INLINE void reset() {
    asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(local_address(this))
                 : "memory");
  }

  FERRULE_INLINE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(local_address(this)), "r"(bytes) : "memory");
  }

  FERRULE_INLINE void copy(void* local, const void* global, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     local_address(local)),
                 "l"(global), "r"(bytes), "r"(local_address(this))
                 : "memory");
  }

  /// `local` is aligned to 128 bytes. What lies outside the matrices arrives as zeros.
  FERRULE_INLINE void copy_box(void* local, const TensorMap& map, int byte, int row, int matrix) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(local_address(local)),
        "l"(&map), "r"(byte), "r"(row), "r"(matrix), "r"(local_address(this))
        : "memory");
  }

  /// `parity` is that of the number of earlier phases.
  FERRULE_INLINE void await(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            local_address(this)),
        "r"(parity)
        : "memory");
  }
#else
  FERRULE_INLINE void reset() {}
  FERRULE_INLINE void expect(int /*bytes*/) {}
  FERRULE_INLINE void copy(void* /*local*/, const void* /*global*/, int /*bytes*/) {}
  FERRULE_INLINE void copy_box(void* /*local*/, const TensorMap& /*map*/, int /*byte*/, int /*row*/, int /*matrix*/) {}
  FERRULE_INLINE void await(int /*parity*/) {}

#endif
};

}  // namespace ferrule::cuda
