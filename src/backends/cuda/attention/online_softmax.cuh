// FlashAttention's online softmax, over scores in the accumulator layout of the tensor cores. A lane's score i is in
// row i / 2 % 2 of the lane's two rows, and in column 2 (lane % 4) + i % 2 of octet i / 4.
#pragma once

#include "backends/cuda/attention/operands.cuh"

namespace ferrule::cuda {

template <int kCount>
FERRULE_INLINE void scale_rows(Array<float, kCount>& sums, const RowPair& factors) {
  FERRULE_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] *= factors[i / 2 % 2];
}

FERRULE_INLINE bool changes_any(const RowPair& factors) {
  return __any_sync(0xffffffffU, factors[0] != 1 || factors[1] != 1);
}

template <int kCount>
FERRULE_INLINE void rescale(Array<float, kCount>& sums, const RowPair& factors) {
  if (changes_any(factors)) scale_rows(sums, factors);
}

/// `kOctetStep` and `kColumnStep` are the distances, in keys, between adjacent octets and columns of scores.
template <int kOctetStep = 8, int kColumnStep = 1>
class OnlineSoftmax {
 public:
  FERRULE_INLINE OnlineSoftmax(const QueryBlock& block, int top)
      : ends_{block.end_of(lane_row(top, 0)) - Simt::lane() % 4 * 2 * kColumnStep,
              block.end_of(lane_row(top, 1)) - Simt::lane() % 4 * 2 * kColumnStep} {}

  /// Replaces the dot products with the keys from `first` on by unnormalised probabilities. Returns the factors that
  /// rescale the earlier accumulators. `scale` must be above 0.
  template <int kCount>
  FERRULE_INLINE RowPair to_probabilities(Array<float, kCount>& scores, int first, float scale) {
    if (__any_sync(0xffffffffU, ends_[0] - first <= (kCount / 4 - 1) * kOctetStep + kColumnStep)) {
      FERRULE_UNROLL
      for (int i = 0; i < kCount; ++i)
        scores[i] = i / 4 * kOctetStep + i % 2 * kColumnStep < ends_[i / 2 % 2] - first ? scores[i] : no_score();
    }
    RowPair factors;
    FERRULE_UNROLL
    for (int which = 0; which < 2; ++which) {
      float tops[] = {scores[2 * which], scores[2 * which + 1]};
      FERRULE_UNROLL
      for (int i = 2; i < kCount / 2; ++i) tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2 * 4 + 2 * which + i % 2]);
      const float top = row_max(fmaxf(tops[0], tops[1])) * scale;
      const float largest = top > largest_[which] + kSlack ? top : largest_[which];
      factors[which] = Simt::exp2(largest_[which] - score_base(largest));
      largest_[which] = largest;
      totals_[which] *= factors[which];
    }
    const float bases[] = {-score_base(largest_[0]), -score_base(largest_[1])};
    FERRULE_UNROLL
    for (int i = 0; i < kCount; ++i)
      totals_[i / 2 % 2] += scores[i] = Simt::exp2(Simt::fma(scores[i], scale, bases[i / 2 % 2]));
    return factors;
  }

  /// Writes the log-sum-exp if asked, and returns the factors that turn the accumulators into results.
  template <class Work>
  FERRULE_INLINE RowPair finish(const Work& work, const QueryBlock& block, int top, bool is_bad,
                                bool writes_lse) const {
    RowPair factors;
    FERRULE_UNROLL
    for (int which = 0; which < 2; ++which) {
      const float total = row_sum(totals_[which]);
      const auto end = SoftmaxEnd::of(largest_[which], total, Simt::log2(total), is_bad);
      factors[which] = work.result_factor(Simt{}, block, lane_row(top, which), end);
      if (writes_lse && Simt::lane() % 4 == 0 && lane_row(top, which) < block.rows)
        work.lse(block, lane_row(top, which)) = end.lse;
    }
    return factors;
  }

 private:
  // The running maximum may lag by this power of 2, so that the accumulators are seldom rescaled.
  static constexpr float kSlack = 6;

  int ends_[2];
  RowPair largest_{no_score(), no_score()};
  RowPair totals_{};
};

}  // namespace ferrule::cuda
