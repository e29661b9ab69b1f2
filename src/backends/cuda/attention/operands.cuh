// The prologue and epilogue of attention: loads a warp's queries as A operands, and stores its accumulators as results.
#pragma once

#include "backends/cuda/primitives/mma.cuh"
#include "backends/simt/mla/merge_shares.h"

namespace ferrule::cuda {

using RowPair = Array<float, 2>;

FERRULE_INLINE const uint8_t* row_of_lane(const uint8_t* row, int lane) {
  return reinterpret_cast<const uint8_t*>(__shfl_sync(0xffffffffU, reinterpret_cast<uintptr_t>(row), lane));
}

/// One of the lane's two rows, when the warp's rows start at `top`.
FERRULE_INLINE int lane_row(int top, int which) { return top + Simt::lane() / 4 + 8 * which; }

/// Rows past the end of the query block repeat its last row.
FERRULE_INLINE const uint8_t* lane_query(const Rows& q, const QueryBlock& block, int top, int which) {
  return q.row(block.row(min_of(lane_row(top, which), block.rows - 1)));
}

/// The A operands of a warp's 16-bit queries, for steps of 16 channels that start at `channel_of(step)`.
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

/// Converts queries from `T` to fp16, with each row scaled into its range. Returns the factors that undo the scaling.
template <class T, int kSteps>
FERRULE_INLINE RowPair scale_to_halves(Array<Words4, kSteps>& operands) {
  RowPair undo{1, 1};
  if constexpr (std::is_same_v<T, BFloat16>) {
    FERRULE_UNROLL
    for (int which = 0; which < 2; ++which) {
      uint32_t exponents = 0;
      FERRULE_UNROLL
      for (int i = which; i < 4 * kSteps; i += 2) exponents = __vmaxu2(exponents, operands[i / 4][i % 4] & 0x7f807f80U);
      const float largest = bit_cast<float>(max_of(exponents << 16, exponents & 0xffff0000U));
      undo[which] = fmaxf(row_max(largest), 0x1p-100F) * 0x1p-14F;
      const float factor = 1 / undo[which];
      FERRULE_UNROLL
      for (int i = which; i < 4 * kSteps; i += 2) {
        uint32_t& pair = operands[i / 4][i % 4];
        pair = round_pair<Half>(bit_cast<float>(pair << 16) * factor, bit_cast<float>(pair & 0xffff0000U) * factor);
      }
    }
  }
  return undo;
}

/// Transposes 4 x 4 words among the four lanes of a row: lane t gets word t of each lane.
FERRULE_INLINE Words4 transposed(Words4 words) {
  FERRULE_UNROLL
  for (int step = 0; step < 4; ++step) {
    const int distance = step / 2 + 1;
    const int low = distance == 1 ? step % 2 * 2 : step % 2;
    const bool is_high = (Simt::lane() & distance) != 0;
    const uint32_t other = Simt::shuffle_xor(is_high ? words[low] : words[low + distance], distance);
    words[low] = is_high ? other : words[low];
    words[low + distance] = is_high ? words[low + distance] : other;
  }
  return words;
}

/// Writes a warp's accumulators, times their factors. They hold the channels from `first` on.
template <class T, class Work, int kCount>
FERRULE_INLINE void store_results(const Work& work, const QueryBlock& block, int top, int first,
                                  const Array<float, kCount>& sums, const RowPair& factors) {
  FERRULE_UNROLL
  for (int which = 0; which < 2; ++which) {
    const bool exists = lane_row(top, which) < block.rows;
    uint8_t* out = work.out(block, min_of(lane_row(top, which), block.rows - 1));
    const auto result = [&](int octet, int i) { return sums[4 * octet + 2 * which + i] * factors[which]; };
    if (block.slot < 0) {
      FERRULE_UNROLL
      for (int octet = 0; octet < kCount / 4; octet += 4) {
        Words4 pairs;
        FERRULE_UNROLL
        for (int i = 0; i < 4; ++i) pairs[i] = round_pair<T>(result(octet + i, 0), result(octet + i, 1));
        pairs = transposed(pairs);
        if (exists) Simt::store16(out + 2 * first + 16 * (octet + Simt::lane() % 4), pairs);
      }
    } else if (exists) {
      auto* pairs = reinterpret_cast<float2*>(out + 4 * first) + Simt::lane() % 4;
      FERRULE_UNROLL
      for (int octet = 0; octet < kCount / 4; ++octet)
        pairs[4 * octet] = make_float2(result(octet, 0), result(octet, 1));
    }
  }
}

}  // namespace ferrule::cuda
