// RMSNorm: one pass for the sum of squares, and one, from the cache, for the result.
#pragma once

#include "backends/cpu/gate.h"

namespace ferrule::cpu {

/// The sum of the squares of the pairs `value(index, count)` of a row.
template <class Simd, class Value>
FERRULE_INLINE float sum_of_squares(int64_t width, const Value& value) {
  constexpr int kValues = Pair<Simd>::kValues;
  // A sum's rounding error grows with its length, so long rows are summed in parts.
  constexpr int kPart = 256 * kValues;
  const auto add = [&](Pair<Simd>& sums, int64_t at, int64_t count) FERRULE_INLINE_LAMBDA {
    const Pair<Simd> values = value(at, count);
    sums = {Simd::fma(values.first, values.first, sums.first), Simd::fma(values.second, values.second, sums.second)};
  };
  double total = 0;
  for (int64_t begin = 0; begin < width; begin += kPart) {
    const int64_t end = min_of(begin + kPart, width);
    Pair<Simd> sums[2] = {};  // Four chains hide the latency of a multiply-add.
    int64_t i = begin;
    for (; i + 2 * kValues <= end; i += 2 * kValues) {
      add(sums[0], i, kValues);
      add(sums[1], i + kValues, kValues);
    }
    for_each_pair<Simd>(i, end, [&](int64_t at, int64_t count) FERRULE_INLINE_LAMBDA { add(sums[0], at, count); });
    const Pair<Simd> both = sums[0] + sums[1];
    total += Simd::sum(both.first + both.second);
  }
  return static_cast<float>(total);
}

template <class Simd, class T>
class Norm {
 public:
  /// A row after the first pass.
  struct Measured {
    const T* values;
    float inverse_rms;
  };

  static void run(const NormArgs& args, const Queue& queue) {
    const bool streams = outruns_caches(args.out, args);
    const bool streams_total = outruns_caches(args.total, args) && args.x.width <= kKeptValues;
    const int64_t batch = max_of<int64_t>(min_of(kBatchValues / args.x.width, kBatchRows), 1);
    parallel_for(queue, args.x.count, cost_of_row(args), [&](int64_t begin, int64_t end) {
      alignas(kCacheLine) T kept[kKeptValues];
      Measured rows[kBatchRows];
      for (int64_t first = begin; first < end; first += batch) {
        const int64_t count = min_of(batch, end - first);
        for (int64_t i = 0; i < count; ++i) {
          rows[i] = measure(args, first + i, streams_total ? kept + i * args.x.width : nullptr);
        }
        for (int64_t i = 0; i < count; ++i) {
          const Target target{args.out.row<T>(first + i), 0, args.x.width, streams};
          finish(args, first + i, rows[i], target, min_of(first + i + batch, end - 1));
        }
      }
      if (streams || streams_total) Simd::end_streams();
    });
  }

  static int64_t cost_of_row(const NormArgs& args) { return (args.gate.exists() ? 4 : 2) * args.x.row_bytes(); }

  /// Adds the residual too. With `kept`, the sum stays there, and goes to `total` past the caches.
  static FERRULE_INLINE Measured measure(const NormArgs& args, int64_t row, T* kept = nullptr) {
    const T* x = args.residual.exists() ? add(args, row, kept) : args.x.row<T>(row);
    const auto plain = [x](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA { return Values::load(x + i, count); };
    const float squares = args.norm_before_gate ? sum_of_squares<Simd>(args.x.width, plain) : gated_squares(args, row);
    return {x, 1.0F / __builtin_sqrtf(squares / static_cast<float>(args.x.width) + args.eps)};
  }

  /// Where a part of a row's result goes.
  struct Target {
    T* values;
    int64_t first;
    int64_t count;
    bool past_caches = false;
  };

  /// Memory would idle during this pass, so it fetches `next_row`.
  static FERRULE_INLINE void finish(const NormArgs& args, int64_t row, const Measured& measured, const Target& target,
                                    int64_t next_row) {
    (args.gate.exists() ? scale<true> : scale<false>)(args, row, measured, target, next_row);
  }

 private:
  using Values = Pair<Simd>;
  // Short rows go in batches, so that one's square root overlaps the next one's sum.
  static constexpr int64_t kBatchValues = 1024;
  static constexpr int64_t kBatchRows = 16;
  static constexpr int64_t kKeptValues = 8192;

  /// A store past the caches saves reading its line first. It pays where the next op would not find the line anyway.
  static bool outruns_caches(const Rows& out, const NormArgs& args) {
    constexpr int64_t kCacheBytes = 16 << 20;
    const bool in_place = out.data == args.x.data || out.data == args.residual.data || out.data == args.gate.data;
    return out.count * out.row_bytes() >= kCacheBytes && !in_place && out.aligned_to(kCacheLine) &&
           out.width % Values::kValues == 0;
  }

  static FERRULE_INLINE const T* add(const NormArgs& args, int64_t row, T* kept) {
    const T* x = args.x.row<T>(row);
    const T* residual = args.residual.row<T>(row);
    T* total = args.total.row<T>(row);
    for_each_pair<Simd>(0, args.x.width, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
      const Values sum = Values::load(x + i, count) + Values::load(residual + i, count);
      if (kept != nullptr) sum.store(kept + i, count);
      sum.store(total + i, count, kept != nullptr);
    });
    return kept != nullptr ? kept : total;
  }

  static float gated_squares(const NormArgs& args, int64_t row) {
    const T* x = args.x.row<T>(row);
    const void* gates = args.gate.row(row);
    return sum_of_squares<Simd>(args.x.width, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
      return Values::load(x + i, count) *
             activated(args.activation, Values::template load<T>(gates, args.gate.dtype, i, count));
    });
  }

  template <bool kGated>
  static void scale(const NormArgs& args, int64_t row, const Measured& measured, const Target& target,
                    int64_t next_row) {
    // Copies, which the stores cannot alias.
    const auto [x, inverse_rms] = measured;
    const auto [out, first, length, past_caches] = target;
    const void* weights = args.weight.row(row);
    const void* gates = kGated ? args.gate.row(row) : nullptr;
    const DType weight_dtype = args.weight.dtype;
    const DType gate_dtype = args.gate.dtype;
    const Activation activation = args.activation;
    const bool norm_before_gate = args.norm_before_gate;
    const float offset = args.weight_offset;
    const T* next_x = args.x.row<T>(next_row);
    const T* next_other = (kGated                   ? args.gate
                           : args.residual.exists() ? args.residual
                                                    : args.x)
                              .template row<T>(next_row);

    for_each_pair<Simd>(first, first + length, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
      prefetch(next_x, i * sizeof(T));
      prefetch(next_other, i * sizeof(T));
      Values result = Values::load(x + i, count);
      if constexpr (kGated) {
        const Values gate = activated(activation, Values::template load<T>(gates, gate_dtype, i, count));
        result = norm_before_gate ? result * inverse_rms * gate : result * gate * inverse_rms;
      } else {
        result = result * inverse_rms;
      }
      if (weights != nullptr) result = result * (Values::template load<T>(weights, weight_dtype, i, count) + offset);
      result.store(out + (i - first), count, past_caches);
    });
  }
};

}  // namespace ferrule::cpu
