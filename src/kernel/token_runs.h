// Sequences that lie end to end, as `cu_seqlens` describes them.
#pragma once

#include "kernel/rows.h"

namespace ferrule {

struct TokenRuns {
  Indices starts;
  int64_t count;  // The tokens after the last sequence are one more run, the padding.
  int tokens;

  /// Within the tokens, whatever the caller gave.
  FERRULE_INLINE int start(int64_t sequence) const {
    if (sequence == 0 || sequence > count) return sequence == 0 ? 0 : tokens;
    return static_cast<int>(min_of<int64_t>(max_of<int64_t>(starts[sequence], 0), tokens));
  }

  FERRULE_INLINE bool is_run(int64_t sequence) const {
    const int64_t begin = starts[sequence];
    const int64_t end = starts[sequence + 1];
    return (sequence == 0 ? begin == 0 : begin >= 0) && begin <= end && end <= tokens;
  }

  /// Blocks of `size` tokens are numbered so that a sequence's first needs no sum over the others. Some numbers stay
  /// unused.
  FERRULE_HOST_INLINE int64_t block_count(int size) const { return tokens / size + count + 1; }
  FERRULE_INLINE int64_t first_block(int64_t sequence, int size) const { return start(sequence) / size + sequence; }
};

}  // namespace ferrule
