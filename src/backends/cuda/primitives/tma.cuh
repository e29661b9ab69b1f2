// Hopper's copy engine. It leaves the threads and the queue of their loads free, and signals a barrier in local memory.
#pragma once

#include "backends/cuda/primitives/named_barrier.cuh"
#include "backends/cuda/primitives/tensor_map.h"

namespace ferrule::cuda {

/// Each phase waits for a number of arrivals, of which `expect` is one, and for the bytes that it names. Any thread may
/// `await`. Before Hopper, only threads' own copies can signal it.
struct Mbarrier {
  uint64_t state;

  /// A barrier must come between this and other threads' use.
  FERRULE_INLINE void reset(int arrivals = 1) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(local_address(this)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  }

  FERRULE_INLINE void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(local_address(this)) : "memory");
  }

  /// Once the thread's earlier `copy_async`s are done.
  FERRULE_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(local_address(this)) : "memory");
  }

#if __CUDA_ARCH__ >= 900
  FERRULE_INLINE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(local_address(this)), "r"(bytes) : "memory");
  }

  FERRULE_INLINE void copy(void* local, const void* global, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     local_address(local)),
                 "l"(global), "r"(bytes), "r"(local_address(this))
                 : "memory");
  }

  /// Of bytes that should push no others out of L2.
  FERRULE_INLINE void copy_once(void* local, const void* global, int bytes) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
        " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
        "policy; }" ::"r"(local_address(local)),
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
  FERRULE_INLINE void expect(int /*bytes*/) {}
  FERRULE_INLINE void copy(void* /*local*/, const void* /*global*/, int /*bytes*/) {}
  FERRULE_INLINE void copy_once(void* /*local*/, const void* /*global*/, int /*bytes*/) {}
  FERRULE_INLINE void copy_box(void* /*local*/, const TensorMap& /*map*/, int /*byte*/, int /*row*/, int /*matrix*/) {}
  FERRULE_INLINE void await(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            local_address(this)),
        "r"(parity)
        : "memory");
  }
#endif
};

}  // namespace ferrule::cuda
