// The `Xmx` class of xmx2d.h on plain sub-groups, so that its kernels run on any SYCL device.
//
// Where the hardware's behaviour is undefined, the launch throws instead. The rules and the layouts are those of
// SPV_INTEL_2d_block_io, cl_intel_subgroup_2d_block_io and SPV_INTEL_subgroup_matrix_multiply_accumulate. They are
// restated here, so that a mistake in the product's own `Surface::fits` shows.
#pragma once

// The driver would take minutes to compile each copy of an emulated instruction.
#define FERRULE_UNROLL_FRAGMENTS FERRULE_NO_UNROLL

#include <memory>
#include <stdexcept>

#include "backends/sycl/primitives/xmx2d.h"
#include "base/text.h"

namespace ferrule::intel {

/// DPAS by shuffles. Lane k has column k of `left`, and each lane needs all of them.
struct ShuffleProduct {
  static constexpr int kSubGroupBytes = 0;

  template <class T>
  static FERRULE_INLINE Sums mad(const sycl::sub_group& group, uint8_t* /*local*/, const Left& left, const Right& right,
                                 Sums sums) {
    const auto columns = __builtin_bit_cast(Array<uint32_t, kFragmentRows / 2>, left);
    const auto value = [](uint32_t pair, int half)
                           FERRULE_INLINE_LAMBDA { return to_float(T{static_cast<uint16_t>(pair >> (16 * half))}); };
    const auto factors = __builtin_bit_cast(Array<T, kFragmentSide>, right);
    FERRULE_NO_UNROLL
    for (int k = 0; k < kFragmentSide; ++k) {
      FERRULE_UNROLL
      for (int row = 0; row < kFragmentRows; ++row) {
        sums[row] = sycl::fma(value(sycl::group_broadcast(group, columns[row / 2], k), row % 2), to_float(factors[k]),
                              sums[row]);
      }
    }
    return sums;
  }
};

template <class Product>
struct EmulatedUnit : Simt<kFragmentSide> {
  enum Rule : uint8_t { kKept, kTogether, kBase, kWidth, kHeight, kPitch, kColumn, kRules };
  static constexpr const char* kBroken[kRules] = {"",
                                                  "the lanes did not all make the same call",
                                                  "the base is not aligned to 64 bytes",
                                                  "the width is not a multiple of 4 bytes from 64 to 2^24",
                                                  "the height is not from 1 to 2^24",
                                                  "the pitch is not a multiple of 16 bytes from the width to 2^24",
                                                  "the column is not at a multiple of 4 bytes"};

  struct State {
    uint32_t* broken;
    int product_at;  // In local memory.
  };
  State state;

  template <class T>
  FERRULE_INLINE Sums mad(const Left& left, const Right& right, const Sums& sums) const {
    if (!are_together(0)) report(kTogether);
    uint8_t* room = local() + state.product_at + sub_group() * Product::kSubGroupBytes;
    return Product::template mad<T>(item.get_sub_group(), room, left, right, sums);
  }

  template <int kRows, int kBlocks>
  FERRULE_INLINE auto load(const Surface& from, int row, int column) const {
    static_assert(is_block_height(kRows) && (kBlocks == 1 || kBlocks == 2));
    Array<uint16_t, kRows * kBlocks> values;
    const bool is_valid = check(from, row, 2 * column);
    FERRULE_NO_UNROLL
    for (int i = 0; i < kRows * kBlocks; ++i) {
      const auto* at = find<uint16_t>(from, row + i % kRows, column + i / kRows * kLanes + lane());
      values[i] = is_valid && at != nullptr ? *at : 0;
    }
    return __builtin_bit_cast(Array<Left, kRows / kFragmentRows * kBlocks>, values);
  }

  FERRULE_INLINE Right load_transposed(const Surface& from, int row, int column) const {
    Array<uint32_t, kFragmentSide / 2> words;
    const bool is_valid = check(from, row, 2 * column);
    FERRULE_NO_UNROLL
    for (int i = 0; i < kFragmentSide / 2; ++i) {
      const auto* at = find<uint32_t>(from, row + lane(), column / 2 + i);
      words[i] = is_valid && at != nullptr ? *at : 0;
    }
    return __builtin_bit_cast(Right, words);
  }

  template <int kRows>
  FERRULE_INLINE void prefetch_block(const Surface& from, int row, int column) const {
    static_assert(is_block_height(kRows));
    check(from, row, 2 * column);
  }

  template <class Fragment>
  FERRULE_INLINE void store(const Surface& to, int row, int column, Fragment values) const {
    using T = std::remove_cvref_t<decltype(values[0])>;
    if (!check(to, row, int{sizeof(T)} * column)) return;
    FERRULE_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      if (auto* at = find<T>(to, row + i, column + lane())) *at = values[i];
    }
  }

  template <class T>
  static FERRULE_INLINE Left round(const Sums& sums) {
    return __builtin_bit_cast(Left, simt::Stored<T, kFragmentRows>::round(as_pack(sums)));
  }

  /// Waits for the kernel.
  template <class Body>
  static void launch(const Queue& queue, simt::Grid grid, const Body& body) {
    // With 256 registers each, an Xe2 core has 32 sub-groups.
    if (grid.threads % kLanes != 0 || grid.threads > 32 * kLanes || grid.local_bytes > (64 << 10))
      throw std::runtime_error(text("no GPU takes ", grid.threads, " threads with ", grid.local_bytes, " local bytes"));
    sycl::queue& target = queue_of(queue);
    const std::shared_ptr<uint32_t> broken(sycl::malloc_shared<uint32_t>(1, target),
                                           [&](uint32_t* word) { sycl::free(word, target); });
    *broken = kKept;
    const OnUnit<EmulatedUnit, Body> kernel{body, {broken.get(), round_up(grid.local_bytes, 64)}};
    grid.local_bytes = kernel.state.product_at + grid.threads / kLanes * Product::kSubGroupBytes;
    submit<Entry<OnUnit<EmulatedUnit, Body>>>(queue, grid, kernel);
    target.wait_and_throw();
    if (*broken != kKept) throw std::runtime_error(text("undefined on XMX: ", kBroken[*broken]));
  }

 private:
  static constexpr bool is_block_height(int rows) { return rows == 8 || rows == 16 || rows == 32; }

  FERRULE_INLINE void report(Rule rule) const { atomic_max(state.broken, rule); }

  /// A lane that is absent adds nothing to the sum.
  FERRULE_INLINE bool are_together(uint32_t digest) const {
    const uint32_t own = digest % (1U << 27) + 1;
    return sycl::reduce_over_group(item.get_sub_group(), own, sycl::plus<uint32_t>()) == own * kLanes;
  }

  FERRULE_INLINE bool check(const Surface& surface, int row, int byte) const {
    constexpr int kMost = 1 << 24;
    const auto base = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(surface.base));
    uint32_t digest = base;
    for (const int part : {surface.width, surface.height, surface.pitch, row, byte}) digest = digest * 31 + part;
    Rule rule = are_together(digest) ? kKept : kTogether;
    if (base % 64 != 0) rule = kBase;
    if (surface.width < 64 || surface.width > kMost || surface.width % 4 != 0) rule = kWidth;
    if (surface.height < 1 || surface.height > kMost) rule = kHeight;
    if (surface.pitch < surface.width || surface.pitch > kMost || surface.pitch % 16 != 0) rule = kPitch;
    if (byte % 4 != 0) rule = kColumn;
    if (rule != kKept) report(rule);
    return rule == kKept;
  }

  /// Null outside the surface.
  template <class T>
  static FERRULE_INLINE T* find(const Surface& surface, int row, int column) {
    if (row < 0 || row >= surface.height || column < 0 || column >= surface.width / int{sizeof(T)}) return nullptr;
    auto* base = static_cast<uint8_t*>(const_cast<void*>(surface.base));
    return reinterpret_cast<T*>(base + int64_t{row} * surface.pitch) + column;
  }
};

Kernel choose_emulated(int args_kind, const void* args, const Queue& queue);

}  // namespace ferrule::intel
