// Merges the results of two attentions over different keys, by their log-sum-exps.
#pragma once

#include "backends/simt/mla/merge_shares.h"

namespace ferrule::simt {

/// A team of lanes for each row, so that all have read the row's log-sum-exp before one of them may overwrite it.
template <class Simt>
struct Merge {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  MergeArgs args;
  int team_lanes;

  static void run(const MergeArgs& args, const Queue& queue) {
    const auto lanes = static_cast<int>(
        std::bit_ceil<uint64_t>(min_of<int64_t>(ceil_div(args.result.out.width, kPack), Simt::kLanes)));
    Simt::launch(queue, thread_per_item(args.result.lse.count * lanes), Merge{args, lanes});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const Rows& out = args.result.out;
    const int64_t row = divide(global_thread(simt), team_lanes);
    const int member = simt.lane() & (team_lanes - 1);
    const bool exists = row < args.result.lse.count;
    simt.await_earlier_kernels();
    const float lses[] = {exists ? args.parts[0].lse_of(row) : 0, exists ? args.parts[1].lse_of(row) : 0};
    simt.sub_group_barrier();
    if (!exists) return;
    const float base = score_base(simt.max(lses[0], lses[1]));
    const float weights[] = {simt.exp2((lses[0] - base) * kLog2E), simt.exp2((lses[1] - base) * kLog2E)};
    const float total = weights[0] + weights[1];
    if (member == 0) *args.result.lse.row<float>(row) = base + simt.log2(total) / kLog2E;
    FERRULE_NO_UNROLL
    for (int64_t at = member * kPack; at < out.width; at += team_lanes * kPack) {
      Pack sums{};
      FERRULE_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (lses[i] == no_score()) continue;
        sums = sums + load_floats<kPack>(simt, args.parts[i].out.row(row), out.dtype, at, out.width - at) *
                          filled<kPack>(weights[i] / total);
      }
      store_floats(simt, out.row(row), out.dtype, at, sums, out.width - at);
    }
  }
};

}  // namespace ferrule::simt
