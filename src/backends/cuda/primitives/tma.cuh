// Hopper's Tensor Memory Accelerator (TMA), and the mbarriers in shared memory that it signals. A TMA copy leaves the
// threads and their load queue free.
#pragma once

#include "backends/cuda/primitives/named_barrier.cuh"
#include "backends/cuda/primitives/tensor_map.h"

namespace ferrule::cuda {

/// A phase completes after a set number of arrivals, of which `expect` is one, and after the bytes that `expect` names
/// have landed. Any thread may `await`. Before Hopper, only the threads and their `cp.async` copies can signal it.
struct Mbarrier {
  uint64_t state;

  /// A barrier must come between this call and any use by other threads.
  FERRULE_INLINE void reset(int arrivals = 1) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  }

  FERRULE_INLINE void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(shared_address(this)) : "memory");
  }

  /// Arrives once the thread's earlier `copy_async`s are done.
  FERRULE_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

#if __CUDA_ARCH__ >= 900
  FERRULE_INLINE void expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  FERRULE_INLINE void copy(void* shared, const void* global, int bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(this))
                 : "memory");
  }

  /// Like `copy`, for bytes that are read once and should evict nothing else from L2.
  FERRULE_INLINE void copy_once(void* shared, const void* global, int bytes) {
    asm volatile(
        "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
        " cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
        "policy; }" ::"r"(shared_address(shared)),
        "l"(global), "r"(bytes), "r"(shared_address(this))
        : "memory");
  }

  /// A tensor copy. `shared` is aligned to 128 bytes. Whatever lies outside the matrices arrives as zeros.
  FERRULE_INLINE void copy_box(void* shared, const TensorMap& map, int byte, int row, int matrix) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(shared_address(shared)),
        "l"(&map), "r"(byte), "r"(row), "r"(matrix), "r"(shared_address(this))
        : "memory");
  }

  /// `parity` is the number of earlier phases, modulo 2.
  FERRULE_INLINE void await(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
#else
  FERRULE_INLINE void expect(int /*bytes*/) {}
  FERRULE_INLINE void copy(void* /*shared*/, const void* /*global*/, int /*bytes*/) {}
  FERRULE_INLINE void copy_once(void* /*shared*/, const void* /*global*/, int /*bytes*/) {}
  FERRULE_INLINE void copy_box(void* /*shared*/, const TensorMap& /*map*/, int /*byte*/, int /*row*/, int /*matrix*/) {}
  FERRULE_INLINE void await(int parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
#endif
};

/// Starts a box on its way to L2.
FERRULE_INLINE void prefetch_box([[maybe_unused]] const TensorMap& map, [[maybe_unused]] int byte,
                                 [[maybe_unused]] int row, [[maybe_unused]] int matrix) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(byte), "r"(row),
               "r"(matrix));
#endif
}

FERRULE_INLINE void prefetch_map([[maybe_unused]] const TensorMap& map) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
#endif
}

}  // namespace ferrule::cuda
