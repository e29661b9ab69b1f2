// RMSNorm: one pass for the sum of squares, and one, from the cache, for the result.
#pragma once

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/vectors.h"

namespace ferrule::cpu {

/// The sum of the squares of `value(index, count)` over a row.
template <class Simd, class Value>
FERRULE_INLINE float sum_of_squares(int64_t width, const Value& value) {
  using Floats = typename Simd::Floats;
  constexpr int kChains = 4;  // Hides the latency of a multiply-add.
  constexpr int kStep = kChains * Simd::kLanes;
  // A chain's rounding error grows with its length, so long rows are summed in parts.
  constexpr int kPart = 128 * kStep;
  double total = 0;
  for (int64_t begin = 0; begin < width; begin += kPart) {
    const int64_t end = min_of(begin + kPart, width);
    Floats sums[kChains] = {};
    int64_t i = begin;
    for (; i + kStep <= end; i += kStep) {
      FERRULE_UNROLL
      for (int chain = 0; chain < kChains; ++chain) {
        const Floats values = value(i + chain * Simd::kLanes, Simd::kLanes);
        sums[chain] = Simd::fma(values, values, sums[chain]);
      }
    }
    for_each_vector<Simd>(i, end, [&](int64_t at, int64_t count) FERRULE_INLINE_LAMBDA {
      const Floats values = value(at, count);
      sums[0] = Simd::fma(values, values, sums[0]);
    });
    total += Simd::sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return static_cast<float>(total);
}

template <class Simd, class T, class W>
void norm_rows(const NormArgs& args, int64_t begin, int64_t end) {
  using Floats = typename Simd::Floats;
  const int64_t width = args.x.width;
  const auto* weight = static_cast<const W*>(args.weight);
  const float offset = args.weight_offset;
  const bool adds = args.residual.data != nullptr;

  for (int64_t row = begin; row < end; ++row) {
    const T* x = args.x.row<T>(row);
    if (adds) {
      const T* residual = args.residual.row<T>(row);
      T* total = args.total.row<T>(row);
      for_each_vector<Simd>(0, width, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
        store_some<Simd>(total + i, count, load_some<Simd>(x + i, count) + load_some<Simd>(residual + i, count));
      });
      x = total;
    }
    const auto value = [x](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA { return load_some<Simd>(x + i, count); };
    const float mean = sum_of_squares<Simd>(width, value) / static_cast<float>(width);
    const float inverse_rms = 1.0F / __builtin_sqrtf(mean + args.eps);

    // Memory would idle during this pass, so it fetches the next row.
    const int64_t next = min_of(row + 1, end - 1);
    const T* next_x = args.x.row<T>(next);
    const T* next_residual = adds ? args.residual.row<T>(next) : next_x;
    T* out = args.out.row<T>(row);
    for_each_vector<Simd>(0, width, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
      prefetch(next_x + i);
      prefetch(next_residual + i);
      Floats result = value(i, count) * inverse_rms;
      if (weight != nullptr) result *= load_some<Simd>(weight + i, count) + offset;
      store_some<Simd>(out + i, count, result);
    });
  }
}

template <class Simd>
void norm(const NormArgs& args, const Queue& queue) {
  const auto rows = visit_float_type(args.x.dtype, [&]<class T>(T) {
    return visit_float_type(args.weight_dtype, []<class W>(W) { return &norm_rows<Simd, T, W>; });
  });
  parallel_for(queue, args.x.count, 2 * args.x.row_bytes(),
               [&](int64_t begin, int64_t end) { rows(args, begin, end); });
}

}  // namespace ferrule::cpu
