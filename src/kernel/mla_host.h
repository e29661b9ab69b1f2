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

/// Only the pages of each sequence's last `most_keys` keys must exist.
inline void check_indices(const PagedKeys& keys, int64_t most_keys = PagedKeys::kMaxLength) {
  for (int64_t sequence = 0; sequence < keys.sequences; ++sequence) {
    if (!keys.fits(sequence)) {
      throw std::out_of_range(text("seq_lens must be in [0, ", keys.capacity,
                                   "], which block_table and cache hold, got ", keys.lengths[sequence], " at position ",
                                   sequence));
    }
    const int first = keys.column(static_cast<int>(max_of<int64_t>(keys.length(sequence) - most_keys, 0)));
    for (int column = first; column < ceil_div<int64_t>(keys.length(sequence), keys.cache.page_size.value); ++column) {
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

inline void check_indices(const SlotTableArgs& args) {
  for (int64_t token = 0; token < args.table.count; ++token) {
    for (int64_t place = 0; place < args.slots.width; ++place) {
      if (args.slot(token, place) < args.slot_count) continue;
      throw std::out_of_range(text("slots must be below ", args.slot_count, ", got ", args.slot(token, place),
                                   " at position [", token, ", ", place, "]"));
    }
  }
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

inline void make_slot_table(const SlotTableArgs& args, int64_t token) {
  int length = 0;
  for (int64_t place = 0; place < args.slots.width; ++place) {
    if (const int64_t slot = args.slot(token, place); slot >= 0) args.set(token, length++, slot);
  }
  args.lengths[token] = length;
}

}  // namespace ferrule
