// The host's check of a pool's indices. It runs with the kernel, before anything is written.
#pragma once

#include "kernel/host.h"

namespace ferrule {

inline void check_indices(const StatePool& pool) {
  check_runs("cu_seqlens", pool.runs);
  for (int64_t index = 0; index < pool.runs.count; ++index) {
    const Sequence sequence = pool.sequence(index);
    const auto refuse = [&](const auto&... parts) { throw std::out_of_range(text(parts..., " for sequence ", index)); };
    if (sequence.skip == Skip::kBadSlot) refuse("slots must be below ", pool.size, ", got ", sequence.slot);
    if (sequence.skip == Skip::kBadAccepted)
      refuse("num_accepted must be from 1 to ", pool.draft + 1, ", got ", pool.accepted[index]);
    if (sequence.skip == Skip::kTooLong)
      refuse("cu_seqlens must give a speculative step at most ", pool.draft + 1, " tokens, got ", sequence.length());
  }
}

}  // namespace ferrule
