// What the host's back ends share of latent attention. The checks read indices, so they run with the kernel.
#pragma once

#include "kernel/host.h"

namespace ferrule {

inline void check_indices(const WriteCacheArgs& args) {
  for (int64_t token = 0; token < args.tokens; ++token) {
    if (args.slots[token] >= args.cache.slots())
      throw std::out_of_range(
          text("slots must be below ", args.cache.slots(), ", got ", args.slots[token], " at position ", token));
  }
}

inline void check_indices(const PagedKeys& keys) {
  for (int64_t sequence = 0; sequence < keys.sequences; ++sequence) {
    if (!keys.fits(sequence)) {
      throw std::out_of_range(text("seq_lens must be in [0, ", keys.capacity,
                                   "], which block_table and cache hold, got ", keys.lengths[sequence], " at position ",
                                   sequence));
    }
    for (int column = 0; column < ceil_div<int64_t>(keys.length(sequence), keys.cache.page_size.value); ++column) {
      if (keys.exists(keys.page(sequence, column))) continue;
      throw std::out_of_range(text("block_table must be in [0, ", keys.cache.pages, "), got ",
                                   keys.page(sequence, column), " at position [", sequence, ", ", column, "]"));
    }
  }
}

inline void check_indices(const GatherCacheArgs& args) {
  check_indices(args.keys);
  const int64_t total = args.starts[args.keys.sequences];
  if (total > args.out.count)
    throw std::out_of_range(text("total must be at least the sum of seq_lens, ", total, ", got ", args.out.count));
}

inline void check_indices(const MlaPrefillArgs& args) {
  check_runs("cu_seqlens_q", args.queries);
  check_runs("cu_seqlens_k", args.keys);
}

inline void make_plan(const PlanArgs& args, const Queue& /*queue*/) {
  int largest = 0;
  args.out[0] = 0;
  for (int64_t sequence = 0; sequence < args.sequences; ++sequence) {
    args.out[sequence + 1] = args.out[sequence] + args.cost(sequence);
    largest = max_of(largest, args.cost(sequence));
  }
  args.out[args.sequences + 1] = largest;
}

}  // namespace ferrule
