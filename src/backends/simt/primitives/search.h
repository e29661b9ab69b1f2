// Searches that the lanes of a sub-group (warp) make together.
#pragma once

#include "backends/simt/simt.h"

namespace ferrule::simt {

/// The last index below `count` with `value_of(index) <= target`, or 0. The values must be sorted. All lanes take part.
template <class Simt, class Value>
FERRULE_INLINE int64_t last_at_most(const Simt& simt, int64_t count, int64_t target, const Value& value_of) {
  int64_t first = 0;
  FERRULE_NO_UNROLL
  for (int64_t span = count; span > 1;) {
    span = ceil_div(span, Simt::kLanes);
    const int64_t index = first + simt.lane() * span;
    first += span * simt.max_over_lanes(index < count && value_of(index) <= target ? simt.lane() : 0);
  }
  return first;
}

struct TokenBlock {
  int64_t sequence;
  int skipped;  // The sequence's tokens before this block.
  int begin;
  int end;  // At most `begin` if the block's number is unused.
};

/// A block of `size` tokens, by its number.
template <class Simt>
FERRULE_INLINE TokenBlock find_block(const Simt& simt, const TokenRuns& runs, int64_t number, int size) {
  const int64_t sequence = last_at_most(
      simt, runs.count + 1, number, [&](int64_t each) FERRULE_INLINE_LAMBDA { return runs.first_block(each, size); });
  const auto skipped =
      static_cast<int>(min_of<int64_t>((number - runs.first_block(sequence, size)) * size, runs.tokens));
  const int begin = runs.start(sequence) + min_of(skipped, runs.tokens - runs.start(sequence));
  return {sequence, skipped, begin, min_of(begin + size, runs.start(sequence + 1))};
}

}  // namespace ferrule::simt
