// The fallback of MLA and paged attention: flash attention in fp32, for any dtype, size and alignment.
//
// A work-group (block) has 8 queries, one for each sub-group (warp). Each lane scores one key, and then accumulates
// some channels of those keys' values. Probabilities and accumulators are in local (shared) memory.
#pragma once

#include "backends/simt/mla/merge_shares.h"

namespace ferrule::simt {

template <class Simt, class Args>
struct FlashRows {
  static constexpr int kRows = 8;
  static constexpr int kMaxThreads = kRows * Simt::kLanes;
  static constexpr bool kWantsRegisters = true;
  FlashWork<Args> work;

  static FlashWork<Args> work_for(const Args& args, const Queue& queue) {
    return FlashWork<Args>::of(args, kRows, 2 * Simt::limits(queue).cores, queue);
  }

  static void launch(const FlashWork<Args>& work, const Queue& queue) {
    Simt::launch(queue, {work.groups(), kMaxThreads, kRows * local_floats(work.args) * 4}, FlashRows{work});
  }

  static FERRULE_HOST_INLINE int local_floats(const Args& args) {
    return Simt::kLanes + round_up(static_cast<int>(args.out.width), kPack);
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    work.for_each_block(simt, [&](const QueryBlock& block) FERRULE_INLINE_LAMBDA { attend(simt, block); });
  }

  FERRULE_INLINE float score_of(const Simt& simt, const QueryBlock& block, int index, int key) const {
    const Args& args = work.args;
    return flash_score(simt, args, block, index, key,
                       dot_of_rows(simt, args.q.row(block.row(index)), args.q.dtype, args.key(block, key),
                                   args.key_dtype(), args.q.width));
  }

  FERRULE_INLINE void attend(const Simt& simt, const QueryBlock& block) const {
    using Sums = Stored<float, kPack>;
    const Args& args = work.args;
    const int index = simt.sub_group();
    const int end = index < block.rows ? block.end_of(index) : 0;
    const auto width = static_cast<int>(args.out.width);
    float* probabilities = reinterpret_cast<float*>(simt.local()) + index * local_floats(args);
    float* sums = probabilities + Simt::kLanes;
    for (int at = simt.lane() * kPack; at < width; at += Simt::kLanes * kPack) Sums{}.store(simt, sums + at);

    float largest = no_score();
    float total = 0;
    FERRULE_NO_UNROLL
    for (int first = block.keys.begin; first < block.keys.end; first += Simt::kLanes) {
      const int key = first + simt.lane();
      const float score = key < end ? score_of(simt, block, index, key) : no_score();
      const float before = largest;
      largest = simt.max(largest, score);
      FERRULE_UNROLL
      for (int distance = Simt::kLanes / 2; distance > 0; distance /= 2)
        largest = simt.max(largest, simt.shuffle_xor(largest, distance));
      const float factor = simt.exp2(before - score_base(largest));
      probabilities[simt.lane()] = simt.exp2(score - score_base(largest));
      total = simt.fma(total, factor, probabilities[simt.lane()]);
      simt.sub_group_barrier();
      FERRULE_NO_UNROLL
      for (int at = simt.lane() * kPack; at < width; at += Simt::kLanes * kPack) {
        Pack added{};
        FERRULE_NO_UNROLL
        for (int i = 0; i < min_of(end - first, int{Simt::kLanes}); ++i)
          added = added + load_values(simt, args.value(block, first + i), args.key_dtype(), at, width - at) *
                              filled<kPack>(probabilities[i]);
        Sums::round(Sums::load(simt, sums + at).values() * filled<kPack>(factor) + added).store(simt, sums + at);
      }
      simt.sub_group_barrier();
    }
    total = sum_over_lanes(simt, total);
    const auto last = SoftmaxEnd::of(largest, total, simt.log2(total), work.is_bad(simt, block));
    if (index >= block.rows) return;
    if (simt.lane() == 0) work.lse(block, index) = last.lse;
    const float factor = work.result_factor(simt, block, index, last);
    FERRULE_NO_UNROLL
    for (int at = simt.lane() * kPack; at < width; at += Simt::kLanes * kPack) {
      const Pack results = Sums::load(simt, sums + at).values() * filled<kPack>(factor);
      store_floats(simt, work.out(block, index), work.out_dtype(block), at, results, width - at);
    }
  }
};

}  // namespace ferrule::simt
