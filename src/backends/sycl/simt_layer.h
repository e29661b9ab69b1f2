// The `Simt` class of simt.h, for SYCL.
#pragma once

#include <sycl/ext/intel/experimental/grf_size_properties.hpp>

#include "backends/sycl/devices.h"

namespace ferrule::intel {

namespace experimental = sycl::ext::oneapi::experimental;

template <int kWidth>
struct Simt {
  static constexpr int kLanes = kWidth;
  static constexpr bool kEarlyAccesses = false;  // Early accesses spill registers on Alchemist.

  /// Copies are not asynchronous here, so one stage is enough, and other threads hide their latency.
  struct MatvecTuning {
    static constexpr int kStages = 1;
    static constexpr int kThreads = 256;
    static constexpr int kCoreThreads = 1024;
    static constexpr int kPrefetchRows = 0;
    static constexpr int kEarlyBytes = 0;
    static constexpr int64_t kMostBytes = INT64_MAX;
  };
  using FusedMatvecTuning = MatvecTuning;
  using FusedFloatTuning = MatvecTuning;

  /// As much as fits Alchemist's registers.
  struct AttentionTuning {
    static constexpr int kHeads = 2;
    static constexpr int kKeys = 1;
  };

  sycl::nd_item<1> item;
  int64_t first_group;
  uint8_t* local_memory;

  FERRULE_INLINE int64_t group() const { return first_group + static_cast<int64_t>(item.get_group_linear_id()); }
  FERRULE_INLINE int threads() const { return static_cast<int>(item.get_local_range(0)); }
  FERRULE_INLINE int sub_group() const { return static_cast<int>(item.get_sub_group().get_group_linear_id()); }
  FERRULE_INLINE int lane() const { return static_cast<int>(item.get_sub_group().get_local_linear_id()); }
  /// Computed from `sub_group()` and `lane()`, since SYCL leaves open which work-items share a sub-group.
  FERRULE_INLINE int thread() const { return sub_group() * kLanes + lane(); }
  FERRULE_INLINE uint8_t* local() const { return local_memory; }

  FERRULE_INLINE void barrier() const { sycl::group_barrier(item.get_group()); }
  FERRULE_INLINE void sub_group_barrier() const { sycl::group_barrier(item.get_sub_group()); }

  template <class T>
  FERRULE_INLINE T shuffle_xor(T value, int mask) const {
    return sycl::permute_group_by_xor(item.get_sub_group(), value, mask);
  }

  FERRULE_INLINE uint32_t max_over_lanes(uint32_t word) const {
    return sycl::reduce_over_group(item.get_sub_group(), word, sycl::maximum<uint32_t>());
  }

  static FERRULE_INLINE simt::Bytes16 load16(const void* address) {
    const Vector words = *static_cast<const Vector*>(address);
    return {words[0], words[1], words[2], words[3]};
  }
  static FERRULE_INLINE simt::Bytes16 load16_once(const void* address) { return load16(address); }
  static FERRULE_INLINE void store16(void* address, const simt::Bytes16& words) {
    *static_cast<Vector*>(address) = Vector{words[0], words[1], words[2], words[3]};
  }

  static FERRULE_INLINE void copy_async(void* local, const void* global) { store16(local, load16(global)); }
  static FERRULE_INLINE void copy_async_once(void* local, const void* global) { copy_async(local, global); }
  static FERRULE_INLINE void commit_copies() {}
  template <int kPending>
  static FERRULE_INLINE void await_copies() {}
  static FERRULE_INLINE void prefetch(const uint8_t* /*bytes*/, int /*size*/) {}
  static FERRULE_INLINE void prefetch_line(const uint8_t* /*address*/) {}
  static FERRULE_INLINE void await_earlier_kernels() {}

  /// Written out, because the compiler makes dp4a of this form and not of `dot_acc` on masked operands.
  static FERRULE_INLINE int32_t dot4(uint32_t a, uint32_t b, int32_t sum) {
    const auto left = __builtin_bit_cast(Bytes, a);
    const auto right = __builtin_bit_cast(Bytes, b);
    return sum + left[0] * right[0] + left[1] * right[1] + left[2] * right[2] + left[3] * right[3];
  }
  static FERRULE_INLINE uint32_t funnel_shift(uint32_t low, uint32_t high, int bits) {
    return (low >> bits) | (high << 1 << (31 - bits));
  }
  static FERRULE_INLINE float fma(float a, float b, float c) { return sycl::fma(a, b, c); }
  static FERRULE_INLINE float abs(float value) { return sycl::fabs(value); }
  static FERRULE_INLINE float max(float a, float b) { return sycl::fmax(a, b); }
  static FERRULE_INLINE float rsqrt(float value) { return sycl::rsqrt(value); }
  static FERRULE_INLINE float cos(float angle) { return sycl::cos(angle); }
  static FERRULE_INLINE float sin(float angle) { return sycl::sin(angle); }
  static FERRULE_INLINE float log2(float value) { return sycl::log2(value); }
  static FERRULE_INLINE float exp2(float value) { return sycl::exp2(value); }
  static FERRULE_INLINE float reciprocal(float value) { return 1.0F / value; }
  static FERRULE_INLINE uint32_t fp8_codes(float a, float b, float c, float d) {
    return fp8_code(a) | fp8_code(b) << 8 | fp8_code(c) << 16 | fp8_code(d) << 24;
  }
  static FERRULE_INLINE uint32_t local_atomic_add(uint32_t* word, uint32_t value) {
    return sycl::atomic_ref<uint32_t, sycl::memory_order::relaxed, sycl::memory_scope::work_group,
                            sycl::access::address_space::local_space>(*word)
        .fetch_add(value);
  }
  static FERRULE_INLINE void atomic_max(uint32_t* address, uint32_t value) { Atomic(*address).fetch_max(value); }
  static FERRULE_INLINE void atomic_xor(uint32_t* address, uint32_t bits) { Atomic(*address).fetch_xor(bits); }

  static simt::Limits limits(const Queue& queue) { return facts(queue).limits; }

  template <class Body>
  static void launch(const Queue& queue, const simt::Grid& grid, const Body& body) {
    // The GPUs that have the large register file all run the narrower sub-groups.
    if constexpr (kWidth <= 16 && requires { requires Body::kWantsRegisters; }) {
      if (facts(queue).has_large_registers) return submit<RoomyEntry<Body>>(queue, grid, body);
    }
    submit<Entry<Body>>(queue, grid, body);
  }

  using LocalMemory = sycl::local_accessor<sycl::vec<uint32_t, 4>>;

  template <class Body>
  struct Entry {
    Body body;
    int64_t first_group;
    LocalMemory local;

    auto get(experimental::properties_tag /*tag*/) const {
      return experimental::properties{experimental::sub_group_size<kWidth>};
    }
    void operator()(sycl::nd_item<1> item) const {
      body(Simt{item, first_group, reinterpret_cast<uint8_t*>(&local[0])});
    }
  };

  /// The compiler may take 256 registers where 128 would spill. A device with no such mode refuses this kernel.
  template <class Body>
  struct RoomyEntry : Entry<Body> {
    auto get(experimental::properties_tag /*tag*/) const {
      namespace registers = sycl::ext::intel::experimental;
      if constexpr (requires { requires Body::kNeedsRegisters; }) {
        return experimental::properties{experimental::sub_group_size<kWidth>, registers::grf_size<256>};
      } else {
        return experimental::properties{experimental::sub_group_size<kWidth>, registers::grf_size_automatic};
      }
    }
  };

 protected:
  using Atomic = sycl::atomic_ref<uint32_t, sycl::memory_order::relaxed, sycl::memory_scope::device>;
  using Vector = uint32_t __attribute__((vector_size(16)));
  using Bytes = int8_t __attribute__((vector_size(4)));

  template <class Function, class Body>
  static void submit(const Queue& queue, const simt::Grid& grid, const Body& body) {
    const int64_t max_groups = INT32_MAX / grid.threads;  // The compiler takes work-item numbers to fit an int.
    sycl::queue& target = queue_of(queue);
    for (int64_t first = 0; first < grid.groups; first += max_groups) {
      const auto items = static_cast<size_t>(min_of(grid.groups - first, max_groups) * grid.threads);
      target.submit([&](sycl::handler& handler) {
        const LocalMemory local(max_of(ceil_div(grid.local_bytes, 16), 1), handler);
        handler.parallel_for(sycl::nd_range<1>(items, grid.threads), Function{Entry<Body>{body, first, local}});
      });
    }
    // The owner of CPU tensors has no queue to wait on, so wait here.
    if (queue.host_tensors) target.wait_and_throw();
  }
};

}  // namespace ferrule::intel
