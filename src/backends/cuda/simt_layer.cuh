// The `Simt` class of simt.h, for CUDA. A work-group is a block, a sub-group is a warp, local memory is shared memory,
// and a core is an SM. Programmatic dependent launch (PDL) is set up here.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cmath>

#include "backends/cuda/devices.h"

namespace ferrule::cuda {

FERRULE_INLINE uint32_t shared_address(const void* local) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(local));
}

struct Simt {
  static constexpr int kLanes = 32;
  static constexpr bool kEarlyAccesses = true;

  /// The best of those tried on an H100. More rows in flight only lengthen the queue ahead of the tokens' loads.
  struct MatvecTuning {
    static constexpr int kStages = 2;
    static constexpr int kThreads = 256;
    static constexpr int kCoreThreads = 1024;
    static constexpr int kPrefetchRows = 2;
  };

  /// Leaving half of each SM to the next kernel was slower by a quarter.
  struct FusedMatvecTuning {
    static constexpr int kStages = 2;
    static constexpr int kThreads = 512;
    static constexpr int kCoreThreads = 1024;
    static constexpr int kEarlyBytes = 2 << 20;  // What is prefetched, in all, before the wait.
    static constexpr int64_t kMostBytes = INT64_MAX;
  };

  struct FusedFloatTuning : FusedMatvecTuning {
    static constexpr int kStages = 3;
    static constexpr int kThreads = 256;
    static constexpr int64_t kMostBytes = 96
                                          << 20;  // Beyond it, the float GEMV's faster stream gains more than fusion.
  };

  struct AttentionTuning {
    static constexpr int kHeads = 4;
    static constexpr int kKeys = 4;
  };

  int64_t first_group;

  FERRULE_INLINE int64_t group() const { return first_group + blockIdx.x; }
  static FERRULE_INLINE int thread() { return static_cast<int>(threadIdx.x); }
  static FERRULE_INLINE int threads() { return static_cast<int>(blockDim.x); }
  static FERRULE_INLINE int sub_group() { return static_cast<int>(threadIdx.x / kLanes); }
  static FERRULE_INLINE int lane() { return static_cast<int>(threadIdx.x % kLanes); }

  static FERRULE_INLINE uint8_t* local() {
    extern __shared__ __align__(128) uint8_t shared[];
    return shared;
  }

  static FERRULE_INLINE void barrier() { __syncthreads(); }
  static FERRULE_INLINE void sub_group_barrier() { __syncwarp(); }

  template <class T>
  static FERRULE_INLINE T shuffle_xor(T value, int mask) {
    return __shfl_xor_sync(0xffffffffU, value, mask);
  }

  static FERRULE_INLINE uint32_t max_over_lanes(uint32_t word) { return __reduce_max_sync(0xffffffffU, word); }

  static FERRULE_INLINE simt::Bytes16 load16(const void* address) {
    const uint4 words = *static_cast<const uint4*>(address);
    return {words.x, words.y, words.z, words.w};
  }
  static FERRULE_INLINE simt::Bytes16 load16_once(const void* address) {
    const uint4 words = __ldcs(static_cast<const uint4*>(address));
    return {words.x, words.y, words.z, words.w};
  }
  static FERRULE_INLINE void store16(void* address, const simt::Bytes16& words) {
    *static_cast<uint4*>(address) = make_uint4(words[0], words[1], words[2], words[3]);
  }

  static FERRULE_INLINE void copy_async(uint32_t local, const void* global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(local), "l"(global) : "memory");
  }
  static FERRULE_INLINE void copy_async(void* local, const void* global) { copy_async(shared_address(local), global); }
  /// The `min` changes no address. It keeps ptxas from adding a uniform register to it, which beside a cache hint gives
  /// an illegal instruction (seen with CUDA 13.0).
  static FERRULE_INLINE void copy_async_once(void* local, const void* global) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "{ .reg .u32 at; min.u32 at, %0, 0xfffffff0; cp.async.cg.shared.global.L2::cache_hint [at], [%1], 16, %2; }" ::
            "r"(shared_address(local)),
        "l"(global), "l"(policy)
        : "memory");
  }
  static FERRULE_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
  template <int kPending>
  static FERRULE_INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  }

  /// Prefetches to L2, which stays coherent with an earlier kernel's writes.
  static FERRULE_INLINE void prefetch([[maybe_unused]] const uint8_t* bytes, [[maybe_unused]] int size) {
#if __CUDA_ARCH__ >= 900
    const int skipped = -static_cast<int>(reinterpret_cast<uintptr_t>(bytes) % 16) & 15;
    const int whole = (size - skipped) & ~15;
    if (whole > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(bytes + skipped), "r"(whole));
#endif
  }

  static FERRULE_INLINE void prefetch_line(const uint8_t* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
  }

  static FERRULE_INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  }

  static FERRULE_INLINE int32_t dot4(uint32_t a, uint32_t b, int32_t sum) {
    return __dp4a(static_cast<int>(a), static_cast<int>(b), sum);
  }
  static FERRULE_INLINE uint32_t funnel_shift(uint32_t low, uint32_t high, int bits) {
    return __funnelshift_r(low, high, bits);
  }
  static FERRULE_INLINE float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
  static FERRULE_INLINE float abs(float value) { return fabsf(value); }
  static FERRULE_INLINE float max(float a, float b) { return fmaxf(a, b); }
  static FERRULE_INLINE float rsqrt(float value) { return rsqrtf(value); }
  static FERRULE_INLINE float cos(float angle) { return cosf(angle); }
  static FERRULE_INLINE float sin(float angle) { return sinf(angle); }
  static FERRULE_INLINE float log2(float value) { return log2f(value); }
  static FERRULE_INLINE float exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }
  static FERRULE_INLINE float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }

  static FERRULE_INLINE uint32_t fp8_codes(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
    uint32_t codes;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        " mov.b32 %0, {low, high}; }"
        : "=r"(codes)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return codes;
#else
    return fp8_code(a) | fp8_code(b) << 8 | fp8_code(c) << 16 | fp8_code(d) << 24;
#endif
  }

  static FERRULE_INLINE uint32_t local_atomic_add(uint32_t* word, uint32_t value) { return atomicAdd(word, value); }
  static FERRULE_INLINE void atomic_max(uint32_t* address, uint32_t value) { atomicMax(address, value); }
  static FERRULE_INLINE void atomic_xor(uint32_t* address, uint32_t bits) { atomicXor(address, bits); }

  static simt::Limits limits(const Queue& queue) { return facts(queue.device).limits; }

  /// On Hopper, each run of `cluster` blocks is a thread block cluster.
  template <class Body>
  static void launch(const Queue& queue, const simt::Grid& grid, const Body& body, int cluster = 1);
};

/// Tells the compiler that the value is the same in all lanes, so that it can use a uniform register.
FERRULE_INLINE int uniform(int value) { return __shfl_sync(0xffffffffU, value, 0); }

/// The kernel waits for earlier kernels before it lets the next one launch, so it uses programmatic dependent launch
/// only to be resident in time. The next kernel may then read at once what was written before them both.
template <class Body>
inline constexpr bool kAwaitsFirst = [] {
  if constexpr (requires { Body::kAwaitsFirst; }) return Body::kAwaitsFirst;
  return false;
}();

/// Programmatic dependent launch: the kernel may start while the previous one on the stream still runs.
template <class Body>
inline constexpr bool kDependentLaunch = [] {
  if constexpr (requires { Body::kDependentLaunch; }) return Body::kDependentLaunch;
  return kAwaitsFirst<Body>;
}();

/// The blocks that an SM must have registers for. Zero leaves it to the compiler.
template <class Body>
inline constexpr int kMinBlocksPerSm = [] {
  if constexpr (requires { Body::kCoreThreads; }) return Body::kCoreThreads / Body::kMaxThreads;
  return 0;
}();

template <class Body>
FERRULE_INLINE void enter(const Body& body, int64_t first_group) {
  if constexpr (kAwaitsFirst<Body>) Simt::await_earlier_kernels();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  body(Simt{first_group});
}

template <class Body>
__global__ void __launch_bounds__(Body::kMaxThreads, kMinBlocksPerSm<Body>)
    kernel(const __grid_constant__ Body body, int64_t first_group) {
  enter(body, first_group);
}

#if CUDART_VERSION >= 12040
template <class Body>
__global__ void __maxnreg__(Body::kRegisters) frugal_kernel(const __grid_constant__ Body body, int64_t first_group) {
  enter(body, first_group);
}
#endif

template <class Body>
auto* entry_of() {
#if CUDART_VERSION >= 12040
  if constexpr (requires { requires Body::kRegisters > 0; }) {
    return frugal_kernel<Body>;
  } else
#endif
  {
    return kernel<Body>;
  }
}

template <class Body>
void allow_all_shared_memory(int device) {
  static std::atomic<uint64_t> done_devices{0};
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if ((done_devices.load(std::memory_order_acquire) & bit) != 0) return;
  check(cudaFuncSetAttribute(entry_of<Body>(), cudaFuncAttributeMaxDynamicSharedMemorySize,
                             facts(device).limits.local_bytes));
  done_devices.fetch_or(bit, std::memory_order_release);
}

template <class Body>
void Simt::launch(const Queue& queue, const simt::Grid& grid, const Body& body, int cluster) {
  constexpr int kDefaultSharedBytes = 48 << 10;
  constexpr int64_t kMaxGroups = INT32_MAX;
  const DeviceScope scope(queue.device);
  if (grid.local_bytes > kDefaultSharedBytes) allow_all_shared_memory<Body>(queue.device);

  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{};
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.local_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  config.attrs = attributes;
  if (kDependentLaunch<Body> && facts(queue.device).is_hopper_or_later) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
  }
  for (int64_t first = 0; first < grid.groups; first += kMaxGroups) {
    config.gridDim = dim3(static_cast<unsigned>(min_of(grid.groups - first, kMaxGroups)));
    check(cudaLaunchKernelEx(&config, entry_of<Body>(), body, first));
  }
}

}  // namespace ferrule::cuda
