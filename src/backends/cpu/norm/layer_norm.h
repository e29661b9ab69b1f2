// LayerNorm: one pass for the mean, and two from the cache, for the variance and for the result.
#pragma once

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/pairs.h"

namespace ferrule::cpu {

struct Moments {
  double mean;
  double mean_square;
};

/// Of x - shift.
template <class Simd, class T>
FERRULE_INLINE Moments moments_about(const T* x, int64_t width, float shift) {
  using Values = Pair<Simd>;
  // A sum's rounding error grows with its length, so long rows are summed in parts.
  constexpr int kPart = 64 * Values::kValues;
  double sum = 0;
  double squares = 0;
  for (int64_t begin = 0; begin < width; begin += kPart) {
    Values part_sums{};
    Values part_squares{};
    for_each_pair<Simd>(begin, min_of(begin + kPart, width), [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
      Values values = Values::load(x + i, count) + -shift;
      if (count < Values::kValues) {
        const auto past_end = Simd::lane_numbers() - static_cast<int32_t>(count);
        const typename Simd::Floats zeros{};
        values = {past_end < 0 ? values.first : zeros, past_end + Simd::kLanes < 0 ? values.second : zeros};
      }
      part_sums = part_sums + values;
      part_squares = Values::fma(values, values, part_squares);
    });
    sum += part_sums.sum();
    squares += part_squares.sum();
  }
  return {sum / static_cast<double>(width), squares / static_cast<double>(width)};
}

template <class Simd, class T>
void layer_norm(const LayerNormArgs& shared_args, const Queue& queue) {
  using Values = Pair<Simd>;
  parallel_for(queue, shared_args.x.count, 3 * shared_args.x.row_bytes(), [&](int64_t begin, int64_t end) {
    const LayerNormArgs args = shared_args;  // The compiler knows that no store changes a copy.
    for (int64_t row = begin; row < end; ++row) {
      const T* x = args.x.row<T>(row);
      T* out = args.out.row<T>(row);
      const auto mean = static_cast<float>(moments_about<Simd>(x, args.x.width, 0).mean);
      const Moments centred = moments_about<Simd>(x, args.x.width, mean);
      const auto correction = static_cast<float>(centred.mean);
      const auto variance = static_cast<float>(max_of(centred.mean_square - centred.mean * centred.mean, 0.0));
      const float scale = 1.0F / __builtin_sqrtf(variance + args.eps);
      for_each_pair<Simd>(0, args.x.width, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
        const auto load = [&](const Rows& vector) FERRULE_INLINE_LAMBDA {
          return Values::template load<T>(vector.data, vector.dtype, i, count);
        };
        prefetch(x + i, args.x.pitches[0]);
        Values result = (Values::load(x + i, count) + -mean + -correction) * scale;
        if (args.weight.exists()) result = result * (load(args.weight) + args.weight_offset);
        if (args.bias.exists()) result = result + load(args.bias);
        result.store(out + i, count);
      });
    }
  });
}

}  // namespace ferrule::cpu
