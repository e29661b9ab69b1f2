// A running softmax over scores in the layout of tensor cores' sums: a lane's score i is of row i / 2 % 2 of its two,
// and of column 2 (lane % 4) + i % 2 in octet i / 4.
#pragma once

#include "backends/cuda/mma.cuh"
#include "backends/simt/flash_work.h"

namespace ferrule::cuda {

using RowPair = Array<float, 2>;

template <int kCount>
FERRULE_INLINE void scale_rows(Array<float, kCount>& sums, const RowPair& factors) {
  FERRULE_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] *= factors[i / 2 % 2];
}

/// The largest scores soon stop rising.
template <int kCount>
FERRULE_INLINE void rescale(Array<float, kCount>& sums, const RowPair& factors) {
  if (__any_sync(0xffffffffU, factors[0] != 1 || factors[1] != 1)) scale_rows(sums, factors);
}

/// Weights as left operands, one for each 16 keys.
template <class T, int kCount>
FERRULE_INLINE Array<Words4, kCount / 8> as_operands(const Array<float, kCount>& weights) {
  Array<Words4, kCount / 8> operands;
  FERRULE_UNROLL
  for (int i = 0; i < kCount / 2; ++i) operands[i / 4][i % 4] = round_pair<T>(weights[2 * i], weights[2 * i + 1]);
  return operands;
}

FERRULE_INLINE const uint8_t* row_of_lane(const uint8_t* row, int lane) {
  return reinterpret_cast<const uint8_t*>(__shfl_sync(0xffffffffU, reinterpret_cast<uintptr_t>(row), lane));
}

/// One of the lane's two rows, when its warp's start at `top`.
FERRULE_INLINE int lane_row(int top, int which) { return top + Simt::lane() / 4 + 8 * which; }

/// Rows past the block's end repeat its last.
FERRULE_INLINE const uint8_t* lane_query(const Rows& q, const QueryBlock& block, int top, int which) {
  return q.row(block.row(min_of(lane_row(top, which), block.rows - 1)));
}

/// The left operands of a warp's 16-bit queries, for steps of 16 channels that start at `channel_of(step)`.
template <int kSteps, class Channel>
FERRULE_INLINE void load_queries(Array<Words4, kSteps>& operands, const Rows& q, const QueryBlock& block, int top,
                                 const Channel& channel_of) {
  FERRULE_UNROLL
  for (int which = 0; which < 2; ++which) {
    const auto* words = reinterpret_cast<const uint32_t*>(lane_query(q, block, top, which)) + Simt::lane() % 4;
    FERRULE_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i) operands[i / 2][i % 2 * 2 + which] = words[channel_of(i / 2) / 2 + i % 2 * 4];
  }
}

/// The steps are in keys.
template <int kOctetStep = 8, int kColumnStep = 1>
class RunningSoftmax {
 public:
  FERRULE_INLINE RunningSoftmax(const QueryBlock& block, int top)
      : ends_{block.end_of(lane_row(top, 0)) - Simt::lane() % 4 * 2 * kColumnStep,
              block.end_of(lane_row(top, 1)) - Simt::lane() % 4 * 2 * kColumnStep} {}

  /// Turns the products with the keys from `first` on into weights, and returns the factors for the earlier sums.
  /// `scale` is above 0.
  template <int kCount>
  FERRULE_INLINE RowPair weigh(Array<float, kCount>& scores, int first, float scale) {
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
      const float largest = fmaxf(largest_[which], row_max(fmaxf(tops[0], tops[1])) * scale);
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

  /// Returns the factors from sums to results.
  template <class Work>
  FERRULE_INLINE RowPair finish(const Work& work, const QueryBlock& block, int top, bool is_bad,
                                bool writes_lse) const {
    RowPair factors;
    FERRULE_UNROLL
    for (int which = 0; which < 2; ++which) {
      const float total = row_sum(totals_[which]);
      const auto end = SoftmaxEnd::of(largest_[which], total, Simt::log2(total), is_bad);
      factors[which] = end.factor * work.args.value_scale();
      if (writes_lse && Simt::lane() % 4 == 0 && lane_row(top, which) < block.rows)
        work.lse(block, lane_row(top, which)) = end.lse;
    }
    return factors;
  }

 private:
  int ends_[2];
  RowPair largest_{no_score(), no_score()};
  RowPair totals_{};
};

/// Writes a warp's sums, times their factors. Of a lane's pairs of adjacent channels, pair i starts at `channel_of(i)`.
template <class T, class Work, int kCount, class Channel>
FERRULE_INLINE void store_results(const Work& work, const QueryBlock& block, int top, const Array<float, kCount>& sums,
                                  const RowPair& factors, const Channel& channel_of) {
  FERRULE_UNROLL
  for (int which = 0; which < 2; ++which) {
    if (lane_row(top, which) >= block.rows) continue;
    uint8_t* out = work.out(block, lane_row(top, which));
    const auto pair = [&](int i) {
      return make_float2(sums[4 * i + 2 * which] * factors[which], sums[4 * i + 2 * which + 1] * factors[which]);
    };
    if (block.slot < 0) {
      FERRULE_UNROLL
      for (int i = 0; i < kCount / 4; ++i)
        *reinterpret_cast<uint32_t*>(out + 2 * channel_of(i)) = round_pair<T>(pair(i).x, pair(i).y);
    } else {
      FERRULE_UNROLL
      for (int i = 0; i < kCount / 4; ++i) *reinterpret_cast<float2*>(out + 4 * channel_of(i)) = pair(i);
    }
  }
}

}  // namespace ferrule::cuda
