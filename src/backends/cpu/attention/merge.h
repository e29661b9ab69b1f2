// Joins attentions over different keys.
#pragma once

#include <cmath>

#include "backends/cpu/attention/softmax.h"
#include "backends/cpu/parallel.h"

namespace ferrule::cpu {

/// Joins parts' results, from `out_of(part)` and `lse_of(part)`, and returns their lse. The result may be one of them.
template <class Simd, class T, class Part, class Out, class Lse>
float merge_row(T* result, int64_t width, int parts, const Out& out_of, const Lse& lse_of) {
  constexpr int kMaxParts = 64;
  float largest = no_score();
  for (int part = 0; part < parts; ++part) largest = max_of(largest, lse_of(part));
  float weights[kMaxParts];
  const Part* rows[kMaxParts];
  int count = 0;
  float total = 0;
  for (int part = 0; part < parts; ++part) {
    if (lse_of(part) == no_score()) continue;
    rows[count] = out_of(part);
    total += weights[count++] = exp2<Simd>((lse_of(part) - score_base(largest)) * kLog2E);
  }
  const float inverse = inverse_total(total);
  for_each_vector<Simd>(0, width, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
    typename Simd::Floats sums{};
    for (int part = 0; part < count; ++part)
      sums = Simd::fma(load_some<Simd>(rows[part] + i, lanes), Simd::splat(weights[part]), sums);
    store_some<Simd>(result + i, lanes, sums * inverse);
  });
  return largest + logf(total);
}

template <class Simd, class T>
void merge(const MergeArgs& args, const Queue& queue) {
  const auto& [out, lse] = args.result;
  parallel_for(queue, lse.count, 3 * out.row_bytes() + 64, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      *lse.row<float>(row) = merge_row<Simd, T, T>(
          out.row<T>(row), out.width, 2, [&](int part) { return args.parts[part].out.template row<T>(row); },
          [&](int part) { return args.parts[part].lse_of(row); });
    }
  });
}

}  // namespace ferrule::cpu
