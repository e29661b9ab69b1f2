// Lists the slots of sparse attention for a decode kernel: a stream compaction, with a work-group (block) for each
// token.
#pragma once

#include "backends/simt/primitives/floats.h"
#include "backends/simt/primitives/scan.h"

namespace ferrule::simt {

template <class Simt>
struct SlotTable {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  SlotTableArgs args;

  static void run(const SlotTableArgs& args, const Queue& queue) {
    Simt::launch(queue, {args.table.count, kMaxThreads, kMaxThreads / Simt::kLanes * sizeof(int)}, SlotTable{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    constexpr int kBad = 1 << 16;  // Above the count of a pass.
    const auto width = static_cast<int>(args.slots.width);
    int length = 0;
    bool is_bad = false;
    simt.await_earlier_kernels();
    FERRULE_NO_UNROLL
    for (int first = 0; first < width; first += kMaxThreads * kPack) {
      const int own = first + simt.thread() * kPack;
      int64_t slots[kPack];
      const auto load = [&]<class T>(T) FERRULE_INLINE_LAMBDA {
        FERRULE_UNROLL
        for (int i = 0; i < kPack; ++i) slots[i] = args.slots.row<T>(simt.group())[min_of(own + i, width - 1)];
      };
      args.slots.dtype == DType::kInt32 ? load(int32_t{}) : load(int64_t{});
      int count = 0;
      FERRULE_UNROLL
      for (int i = 0; i < kPack; ++i) {
        slots[i] = own + i < width ? slots[i] : -1;
        count += (slots[i] >= 0 ? 1 : 0) + (slots[i] >= args.slot_count ? kBad : 0);
      }
      const PrefixSum<int> sum = prefix_sum(simt, count, reinterpret_cast<int*>(simt.local()));
      int place = length + sum.before % kBad;
      FERRULE_UNROLL
      for (const int64_t slot : slots) {
        if (slot >= 0) args.set(simt.group(), place++, min_of(slot, args.slot_count));
      }
      length += sum.total % kBad;
      is_bad |= sum.total >= kBad;
    }
    if (simt.thread() == 0) args.lengths[simt.group()] = is_bad ? -1 : length;
  }
};

}  // namespace ferrule::simt
