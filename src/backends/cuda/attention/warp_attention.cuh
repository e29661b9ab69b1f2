// QK^T and PV with `mma`, for a warp's 16 queries and 32 keys in shared memory, in steps of 16 channels.
#pragma once

#include "backends/cuda/attention/operands.cuh"
#include "backends/cuda/primitives/fp8.cuh"

namespace ferrule::cuda {

/// `T` is the result's type. With `kCodes` the cache is FP8. That converts most cheaply to fp16, so all operands are
/// fp16.
template <class T, bool kCodes>
struct WarpAttention {
  using Operand = std::conditional_t<kCodes, Half, T>;
  static constexpr int kRows = 16;
  static constexpr int kKeys = 32;
  static constexpr int kElement = kCodes ? 1 : 2;
  using Scores = Array<float, kKeys / 2>;
  using Step = Array<Words4, kElement>;

  /// Returns the factors from dot products to scores.
  template <int kSteps, class Args, class Channel>
  static FERRULE_INLINE RowPair load(Array<Words4, kSteps>& queries, const Args& args, const QueryBlock& block,
                                     const Channel& channel_of) {
    RowPair scales{1, 1};
    if constexpr (kCodes) {
      scales = load_for_codes(queries, args.q, block, channel_of);
    } else {
      load_queries(queries, args.q, block, 0, channel_of);
    }
    return {scales[0] * args.score_scale(), scales[1] * args.score_scale()};
  }

  /// Row r of octet m is at `rows + r * pitch + m * octet_pitch`.
  template <bool kAreKeys>
  static FERRULE_INLINE Step load_step(const uint8_t* rows, int channel, int pitch, int octet_pitch) {
    if constexpr (kCodes) {
      return {load_matrices<!kAreKeys>(rows + Simt::lane() % 8 * pitch + Simt::lane() / 8 * octet_pitch + channel)};
    } else {
      return {load_tile<kAreKeys>(rows + 2 * channel, pitch, octet_pitch),
              load_tile<kAreKeys>(rows + 2 * octet_pitch + 2 * channel, pitch, octet_pitch)};
    }
  }

  static FERRULE_INLINE void add_scores(Scores& scores, const Words4& queries, const Step& keys) {
    if constexpr (kCodes) {
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto halves = halves_of_codes(keys[0][i]);
        mma<Half>(&scores[4 * i], queries, halves[0], halves[1]);
      }
    } else {
      FERRULE_UNROLL
      for (int i = 0; i < 2; ++i) multiply_tile<T>(&scores[8 * i], queries, keys[i]);
    }
  }

  static FERRULE_INLINE void add_values(float* sums, const Array<Words4, 2>& probabilities, const Step& values) {
    FERRULE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (kCodes) {
        // A word has two channels of two keys.
        const auto first = halves_of_codes(__byte_perm(values[0][2 * i], 0, 0x3120));
        const auto second = halves_of_codes(__byte_perm(values[0][2 * i + 1], 0, 0x3120));
        mma<Half>(sums, probabilities[i], first[0], second[0]);
        mma<Half>(sums + 4, probabilities[i], first[1], second[1]);
      } else {
        multiply_tile<T>(sums, probabilities[i], values[i]);
      }
    }
  }

  /// With an FP8 cache, one octet of each pair holds the even channels and the other the odd. This interleaves them.
  template <int kCount>
  static FERRULE_INLINE Array<float, kCount> in_channel_order(const Array<float, kCount>& sums) {
    if constexpr (!kCodes) return sums;
    const int pair = Simt::lane() % 4;
    Array<float, kCount> ordered;
    FERRULE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int from = i / 8 * 8 + i % 2 * 4 + (i & 2);
      const int lane = i / 4 % 2 * 2 + pair / 2;
      const float first = __shfl_sync(0xffffffffU, sums[from], lane, 4);
      const float second = __shfl_sync(0xffffffffU, sums[from + 1], lane, 4);
      ordered[i] = pair % 2 == 0 ? first : second;
    }
    return ordered;
  }

 private:
  /// Loads the queries for an FP8 cache: in the order in which a lane gets the codes, and scaled into fp16's range.
  /// Returns the factors that undo the scaling.
  template <int kSteps, class Channel>
  static FERRULE_INLINE RowPair load_for_codes(Array<Words4, kSteps>& queries, const Rows& q, const QueryBlock& block,
                                               const Channel& channel_of) {
    const auto load = [&]<class Word>(Word /*four_values*/, const auto& pairs_of) {
      FERRULE_UNROLL
      for (int i = 0; i < 2 * kSteps; ++i) {
        const auto* fours = reinterpret_cast<const Word*>(lane_query(q, block, 0, i / kSteps)) + Simt::lane() % 4;
        const Array<uint32_t, 2> pairs = pairs_of(fours[channel_of(i % kSteps) / 4]);
        queries[i % kSteps][i / kSteps] = pairs[0];
        queries[i % kSteps][i / kSteps + 2] = pairs[1];
      }
    };
    if (q.dtype == DType::kFloat8E4M3) {
      load(uint32_t{}, [](uint32_t codes) { return halves_of_codes(codes); });
      return {1, 1};
    }
    load(uint64_t{}, [](uint64_t bits) { return bit_cast<Array<uint32_t, 2>>(bits); });
    return scale_to_halves<T>(queries);
  }
};

}  // namespace ferrule::cuda
