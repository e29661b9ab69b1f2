// DeepSeek's lightning indexer. For a batch of tokens at a time, index_scores.h fills the workspace, and then a
// work-group (block) for each token finds its best keys by radix select.
#pragma once

#include "backends/simt/mla/index_scores.h"
#include "backends/simt/primitives/scan.h"
#include "kernel/define.h"

namespace ferrule::simt {

template <class Simt>
struct SelectKeys : IndexBatch {
  static constexpr int kMaxThreads = RadixSelect::kDigits;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kTie = 1 << 16;  // Counts the ties of a pass above its other keys.

  struct Local {
    uint32_t counts[RadixSelect::kDigits];
    int sums[kMaxThreads / Simt::kLanes];
    int digit;
    int above;
  };

  FERRULE_INLINE void operator()(const Simt& simt) const {
    Local& local = *reinterpret_cast<Local*>(simt.local());
    const int64_t token = first_token + simt.group();
    const auto width = static_cast<int>(args.out.width);
    simt.await_earlier_kernels();
    const int visible = args.visible(token);
    auto* out = args.out.row<int32_t>(token);
    if (visible <= width) {
      const int32_t rest = args.keys.fits(args.sequence(token)) ? -1 : IndexerArgs::kBadSlot;
      for (int key = simt.thread(); key < width; key += kMaxThreads)
        out[key] = key < visible ? args.slot(token, key) : rest;
      return;
    }
    RadixSelect last{width};
    FERRULE_NO_UNROLL
    while (!last.is_done()) find_digit(simt, local, token, visible, last);

    int place = 0;
    FERRULE_NO_UNROLL
    for (int first = 0; first < visible; first += kMaxThreads * kPack) {
      const int own = first + simt.thread() * kPack;
      const Array<uint32_t, kPack> ranks = ranks_at(simt, token, own, visible);
      int count = 0;
      FERRULE_UNROLL
      for (const uint32_t rank : ranks.items) count += rank == last.prefix ? kTie : (rank > last.prefix ? 1 : 0);
      const PrefixSum<int> sum = prefix_sum(simt, count, local.sums);
      int ties = sum.before / kTie;
      int at = place + sum.before % kTie + min_of(ties, last.left);
      FERRULE_UNROLL
      for (int i = 0; i < kPack; ++i) {
        if (ranks[i] > last.prefix || (ranks[i] == last.prefix && ties++ < last.left))
          out[at++] = args.slot(token, own + i);
      }
      const int kept_ties = min_of(sum.total / kTie, last.left);
      place += sum.total % kTie + kept_ties;
      last.left -= kept_ties;
    }
  }

 private:
  /// 0, which no score has, past the last key.
  FERRULE_INLINE Array<uint32_t, kPack> ranks_at(const Simt& simt, int64_t token, int first, int visible) const {
    const Pack values = load_run<kPack>(simt, scores_of(token) + first, visible - first);
    Array<uint32_t, kPack> ranks;
    FERRULE_UNROLL
    for (int i = 0; i < kPack; ++i) ranks[i] = first + i < visible ? rank_of(values[i]) : 0;
    return ranks;
  }

  FERRULE_INLINE void find_digit(const Simt& simt, Local& local, int64_t token, int visible, RadixSelect& last) const {
    local.counts[simt.thread()] = 0;
    simt.barrier();
    // All threads take every turn. If some leave early, CUDA 13.0's optimised code gives wrong counts.
    FERRULE_NO_UNROLL
    for (int first = 0; first < visible; first += kMaxThreads * kPack) {
      const Array<uint32_t, kPack> ranks = ranks_at(simt, token, first + simt.thread() * kPack, visible);
      FERRULE_UNROLL
      for (const uint32_t rank : ranks.items) {
        if (rank != 0 && last.digit(rank) >= 0) simt.local_atomic_add(&local.counts[last.digit(rank)], 1);
      }
      simt.sub_group_barrier();
    }
    simt.barrier();
    const int digit = RadixSelect::kDigits - 1 - simt.thread();
    const auto count = static_cast<int>(local.counts[digit]);
    const int above = prefix_sum(simt, count, local.sums).before;
    if (above < last.left && above + count >= last.left) {
      local.digit = digit;
      local.above = above;
    }
    simt.barrier();
    last.take(local.digit, local.above);
  }
};

template <class Simt, void (*kScore)(const IndexBatch& batch, const Queue& queue)>
void run_indexer(const IndexerArgs& args, const Queue& queue) {
  constexpr int kCoreGroups = 6;
  for (int64_t first = 0; first < args.out.count; first += args.batch()) {
    const int64_t tokens = min_of(args.batch(), args.out.count - first);
    const int64_t useful = ceil_div(args.keys.capacity, IndexBatch::kSubGroups * kTileSide);
    const IndexBatch batch{
        args, reinterpret_cast<float*>(queue.scratch), first, tokens,
        static_cast<int>(min_of(ceil_div<int64_t>(kCoreGroups * Simt::limits(queue).cores, tokens), useful))};
    if (args.keys.capacity > args.out.width) kScore(batch, queue);
    using Select = SelectKeys<Simt>;
    Simt::launch(queue, {tokens, Select::kMaxThreads, sizeof(typename Select::Local)}, Select{batch});
  }
}

template <class Simt, void (*kScore)(const IndexBatch& batch, const Queue& queue)>
Kernel indexer_kernel(const char* name, const IndexerArgs& args) {
  return make_kernel<run_indexer<Simt, kScore>>(name, args.scratch_bytes());
}

}  // namespace ferrule::simt
