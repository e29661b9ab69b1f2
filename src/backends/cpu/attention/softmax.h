// The steps of a softmax that the attention kernels take.
#pragma once

#include "backends/cpu/simd/powers.h"
#include "kernel/attention_args.h"

namespace ferrule::cpu {

/// From dot products to scores, as exponents of 2.
template <class Simd>
FERRULE_INLINE typename Simd::Floats scores_of(const AttentionArgs& args, typename Simd::Floats products) {
  if (args.softcap == 0) return products * (args.scale * kLog2E);
  return tanh<Simd>(products * (args.scale / args.softcap)) * args.softcap * kLog2E;
}

/// A query with no key has a total of 0, and gives zeros.
FERRULE_INLINE float inverse_total(float total) { return total == 0 ? 0 : 1 / total; }

/// The softmax's denominator with the sink, which has no value and so can join last. If its power overflows, the
/// result is 0, as it should be.
template <class Simd>
FERRULE_INLINE float with_sink(const AttentionArgs& args, int64_t row, float largest, float total) {
  return args.sinks.exists() && total != 0 ? total + exp2<Simd>(args.sink(row) * kLog2E - largest) : total;
}

}  // namespace ferrule::cpu
