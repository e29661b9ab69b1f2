// A counting sort of the pairs of a token and an expert. A plain GEMM is the case of one expert.
#pragma once

#include <span>

#include "backends/cpu/gemm/driver.h"

namespace ferrule::cpu {

/// Adjacent pairs of one expert, and at most a batch.
struct Share {
  int64_t expert;
  int64_t first;
  int64_t count;
};

/// Of some tokens' pairs. Those that have no expert are left out.
struct ExpertShares {
  Pairing* pairs;
  std::span<const Share> shares;
  int64_t pair_count;

  static size_t bytes(const MatmulArgs& args, int64_t tokens);
  ExpertShares(const MatmulArgs& args, int64_t first_token, int64_t tokens, uint8_t* scratch,
               int64_t batch_tokens = kMaxBatch);

  /// What one row of a weight costs a usual share.
  int64_t row_cost(const MatmulArgs& args) const {
    return max_of(args.weight.bytes.width, pair_count / std::ssize(shares) * args.x.width / 4);
  }

  /// Calls `work(share, begin, end)` on ranges that cover `units` units of each share.
  template <class Work>
  void for_each_range(const Queue& queue, int64_t units, int64_t cost_each, const Work& work) const {
    parallel_for(queue, std::ssize(shares) * units, cost_each, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin / units; index * units < end; ++index)
        work(shares[index], max_of<int64_t>(begin - index * units, 0), min_of(end - index * units, units));
    });
  }
};

}  // namespace ferrule::cpu
