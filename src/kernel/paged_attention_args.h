// The arguments of grouped-query attention over paged caches.
#pragma once

#include "kernel/attention_args.h"
#include "kernel/paged_cache.h"

namespace ferrule {

/// The two caches are those of key head 0, and have the same pages.
struct PagedHeads {
  PagedKeys keys;
  PagedCache values;
  int64_t key_head_pitch;
  int64_t value_head_pitch;

  FERRULE_INLINE const uint8_t* key(int64_t page, int64_t head, int index) const {
    return keys.row_in(page, index) + head * key_head_pitch;
  }
  FERRULE_INLINE const uint8_t* value(int64_t page, int64_t head, int index) const {
    return keys.row_in(values, page, index) + head * value_head_pitch;
  }
};

/// Of `keys` and `values`, only the dtype and the width are set. There is no mask, and the attention is causal.
struct PagedAttentionArgs : AttentionArgs {
  PagedHeads cache;
  const int64_t* plan;
  Rows lse;  // In the workspace, for the kernels that have it as a result.
};

}  // namespace ferrule
