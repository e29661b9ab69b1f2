// RMSNorm: one pass for the sum of squares, and one, from the cache, for the result.
#pragma once

#include "backends/cpu/norm/activation.h"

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
  const auto part = [&](int64_t i, int64_t end) FERRULE_INLINE_LAMBDA {
    Pair<Simd> sums[2] = {};  // Four chains hide the latency of a multiply-add.
    for (; i + 2 * kValues <= end; i += 2 * kValues) {
      add(sums[0], i, kValues);
      add(sums[1], i + kValues, kValues);
    }
    for_each_pair<Simd>(i, end, [&](int64_t at, int64_t count) FERRULE_INLINE_LAMBDA { add(sums[0], at, count); });
    const Pair<Simd> both = sums[0] + sums[1];
    return Simd::sum(both.first + both.second);
  };
  if (width <= kPart) [[likely]]
    return part(0, width);
  double total = 0;
  for (int64_t begin = 0; begin < width; begin += kPart) total += part(begin, min_of(begin + kPart, width));
  return static_cast<float>(total);
}

/// Short rows go in batches, so that their square roots overlap.
inline constexpr int64_t kBatchBytes = 2048;
inline constexpr int64_t kBatchRows = 16;
/// The widest row whose weight, or whose sum with the residual, is kept on the stack.
inline constexpr int64_t kKeptValues = 8192;

/// The two passes over a row. It copies its arguments, so that the compiler knows that no store changes them.
template <class Simd, class T, NormForm kForm>
class RowNorm {
 public:
  /// A row after the first pass.
  struct Measured {
    const T* values;
    const T* x;
    const uint8_t* other;  // The row of the gate or of the residual.
    const void* weights;
    float squares;
  };

  explicit RowNorm(const NormArgs& args)
      : args_(args),
        inverse_width_(1.0F / static_cast<float>(args.x.width)),
        rows_ahead_(1 + kBatchBytes / args.x.row_bytes()),
        x_ahead_(rows_ahead_ * args.x.pitches[0]),
        other_ahead_(rows_ahead_ * other().pitches[0]) {}

  /// Adds the residual too. With `kept`, the sum stays there, and goes to `total` past the caches.
  FERRULE_INLINE Measured measure(int64_t index, T* kept = nullptr) const {
    const int64_t width = args_.x.width;
    const T* x = args_.x.row<T>(index);
    Measured row{x, x, kForm == NormForm::kPlain ? nullptr : other().row(index), args_.weight.row(index), 0};
    if constexpr (kForm == NormForm::kAdd) {
      T* total = args_.total.row<T>(index);
      for_each_pair<Simd>(0, width, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
        const Values sum = Values::load(x + i, count) + Values::load(reinterpret_cast<const T*>(row.other) + i, count);
        if (kept != nullptr) sum.store(kept + i, count);
        sum.store(total + i, count, kept != nullptr);
      });
      row.values = kept != nullptr ? kept : total;
    }
    row.squares = sum_of_squares<Simd>(
        width, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA { return value(row, i, count); });

    return row;
  }

  FERRULE_INLINE float inverse_rms(const Measured& row) const {
    return 1.0F / __builtin_sqrtf(row.squares * inverse_width_ + args_.eps);
  }

  /// Many rows are bound by arithmetic. If they share one weight, this converts it once, into room for kKeptValues.
  FERRULE_INLINE void share_weight(float* gains) {
    const Rows& weight = args_.weight;
    const bool has_usual_gate =
        !args_.gate.exists() || (args_.gate.dtype == kDTypeOf<T> && args_.activation == Activation::kSilu);
    if (!weight.exists() || weight.levels != 1 || weight.pitches[0] != 0 || args_.x.width > kKeptValues ||
        !has_usual_gate)
      return;
    for_each_pair<Simd>(0, args_.x.width, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
      (Values::template load<T>(weight.data, weight.dtype, i, count) + args_.weight_offset)
          .store(gains + i, Values::kValues);
    });
    gains_ = gains;
  }

  /// Writes the results from `begin` to `end` of the row, starting at `out`.
  FERRULE_INLINE void finish(const Measured row, float inverse_rms, int64_t begin, int64_t end, T* out,
                             bool past_caches = false) const {
    if (gains_ != nullptr) return finish_usual(row, inverse_rms, begin, end, out, past_caches);
    const float offset = args_.weight_offset;
    for_each_pair<Simd>(begin, end, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
      fetch_ahead(row, i);
      Values result = value(row, i, count) * inverse_rms;
      if constexpr (kForm == NormForm::kGateLast) result = result * gate(row, i, count);
      if (row.weights != nullptr)
        result = result * (Values::template load<T>(row.weights, args_.weight.dtype, i, count) + offset);
      result.store(out + (i - begin), count, past_caches);
    });
  }

 private:
  using Values = Pair<Simd>;

  FERRULE_INLINE const Rows& other() const { return kForm == NormForm::kAdd ? args_.residual : args_.gate; }

  /// Memory would idle during the second pass, so that fetches a later row.
  FERRULE_INLINE void fetch_ahead(const Measured& row, int64_t i) const {
    prefetch(row.x + i, x_ahead_);
    if constexpr (kForm != NormForm::kPlain) prefetch(row.other, other_ahead_ + i * sizeof(T));
  }

  FERRULE_INLINE void finish_usual(const Measured row, float inverse_rms, int64_t begin, int64_t end, T* out,
                                   bool past_caches) const {
    const float* const gains = gains_;
    for_each_pair<Simd>(begin, end, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
      fetch_ahead(row, i);
      Values result = value(row, i, count) * inverse_rms;
      if constexpr (kForm == NormForm::kGateLast)
        result = result * activated(Activation::kSilu, Values::load(reinterpret_cast<const T*>(row.other) + i, count));
      (result * Values::load(gains + i, Values::kValues)).store(out + (i - begin), count, past_caches);
    });
  }

  FERRULE_INLINE Values gate(const Measured& row, int64_t i, int64_t count) const {
    return activated(args_.activation, Values::template load<T>(row.other, args_.gate.dtype, i, count));
  }

  FERRULE_INLINE Values value(const Measured& row, int64_t i, int64_t count) const {
    if constexpr (kForm == NormForm::kGateFirst) return Values::load(row.values + i, count) * gate(row, i, count);
    return Values::load(row.values + i, count);
  }

  NormArgs args_;
  float inverse_width_;
  int64_t rows_ahead_;
  int64_t x_ahead_;
  int64_t other_ahead_;
  const float* gains_ = nullptr;
};

/// A non-temporal store saves reading its line first. It pays where the next op would not find the line anyway.
template <class Simd>
bool outruns_caches(const Rows& out, const NormArgs& args) {
  constexpr int64_t kCacheBytes = 16 << 20;
  const bool in_place = out.data == args.x.data || out.data == args.residual.data || out.data == args.gate.data;
  return out.count * out.row_bytes() >= kCacheBytes && !in_place && out.aligned_to(kCacheLine) &&
         out.width % Pair<Simd>::kValues == 0;
}

template <class Simd, class T, NormForm kForm>
void norm(const NormArgs& args, const Queue& queue) {
  const bool streams = outruns_caches<Simd>(args.out, args);
  const bool streams_total = outruns_caches<Simd>(args.total, args) && args.x.width <= kKeptValues;
  parallel_for(queue, args.x.count, (args.gate.exists() ? 4 : 2) * args.x.row_bytes(),
               [&, streams, streams_total](int64_t begin, int64_t end) {
                 RowNorm<Simd, T, kForm> passes(args);
                 alignas(kCacheLine) float gains[kKeptValues];
                 if (end - begin >= 8) passes.share_weight(gains);
                 alignas(kCacheLine) T kept[kKeptValues];
                 typename RowNorm<Simd, T, kForm>::Measured rows[kBatchRows];
                 float inverse_rms[kBatchRows];
                 const int64_t width = args.x.width;
                 const int64_t batch = max_of<int64_t>(min_of(kBatchBytes / args.x.row_bytes(), kBatchRows), 1);
                 for (int64_t first = begin; first < end; first += batch) {
                   const int64_t count = min_of(batch, end - first);
                   for (int64_t i = 0; i < count; ++i) {
                     const auto row = passes.measure(first + i, streams_total ? kept + i * width : nullptr);
                     // Copied whole, it would be stored in pieces and stall the load that follows.
                     rows[i].values = row.values;
                     rows[i].x = row.x;
                     rows[i].other = row.other;
                     rows[i].weights = row.weights;
                     rows[i].squares = row.squares;
                   }
                   for (int64_t i = 0; i < count; ++i) inverse_rms[i] = passes.inverse_rms(rows[i]);
                   for (int64_t i = 0; i < count; ++i)
                     passes.finish(rows[i], inverse_rms[i], 0, width, args.out.row<T>(first + i), streams);
                 }
                 if (streams || streams_total) Simd::end_streams();
               });
}

}  // namespace ferrule::cpu
