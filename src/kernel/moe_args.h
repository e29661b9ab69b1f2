// The arguments of the kernels around the experts' GEMMs. Each has a row for each token, unless it says otherwise.
#pragma once

#include "base/float16.h"
#include "kernel/rows.h"

namespace ferrule {

struct TopExpertsArgs {
  Rows weights;
  Rows ids;
  Rows logits;
  Rows ranked;  // What the choice goes by: the logits, or scores in the workspace.
  bool normalize;
  bool sigmoid;
  float scale;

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

/// out = the logits, or with a bias their sigmoids plus that, and -inf outside the best groups.
struct ExpertScoresArgs {
  static constexpr int kMaxGroups = 256;

  Rows out;
  Rows logits;
  Rows bias;  // One row, or none.
  int groups;
  int top_groups;

  FERRULE_INLINE int group_size() const { return static_cast<int>(out.width) / groups; }

  FERRULE_INLINE uint32_t group_rank(const float* scores, int group) const {
    float best = minus_infinity();
    float second = best;
    for (int i = group * group_size(); i < (group + 1) * group_size(); ++i) {
      second = max_of(second, min_of(best, scores[i]));
      best = rank_of(scores[i]) > rank_of(best) ? scores[i] : best;
    }
    return rank_of(bias.exists() && group_size() > 1 ? best + second : best);
  }

  /// Of a tie, the lower group wins.
  FERRULE_INLINE void drop_unless_best(float* scores, const uint32_t* ranks, int group) const {
    int better = 0;
    for (int other = 0; other < groups; ++other)
      better += ranks[other] > ranks[group] || (ranks[other] == ranks[group] && other < group) ? 1 : 0;
    for (int i = 0; better >= top_groups && i < group_size(); ++i) scores[group * group_size() + i] = minus_infinity();
  }
};

/// Keeps a sum of sigmoids above 0.
inline constexpr float kLeastScoreSum = 1e-20F;

struct CombineArgs {
  Rows out;
  Rows results;  // A row for each token and chosen expert.
  Rows weights;
};

}  // namespace ferrule
