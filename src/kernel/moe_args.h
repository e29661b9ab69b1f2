// The arguments of the kernels around the experts' products. Each has a row for each token, unless it says otherwise.
#pragma once

#include "base/float16.h"
#include "kernel/rows.h"

namespace ferrule {

struct TopExpertsArgs {
  Rows weights;
  Rows ids;
  Rows logits;
  bool normalize;

  FERRULE_INLINE void set_id(int64_t token, int64_t place, int32_t expert) const {
    if (ids.dtype == DType::kInt32) {
      ids.row<int32_t>(token)[place] = expert;
    } else {
      ids.row<int64_t>(token)[place] = expert;
    }
  }
  FERRULE_INLINE int64_t id(int64_t token, int64_t place) const { return Indices{ids.row(token), ids.dtype}[place]; }
};

/// Orders as the logits do, with every NaN on top and both zeros equal. It is never 0.
FERRULE_INLINE uint32_t rank_of(float logit) {
  if (magnitude_bits(logit) > 0x7f800000U) return 0xffffffffU;
  return logit < 0 ? 0x80000000U - magnitude_bits(logit) : 0x80000000U + magnitude_bits(logit);
}

struct CombineArgs {
  Rows out;
  Rows results;  // A row for each token and chosen expert.
  Rows weights;
};

}  // namespace ferrule
