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

/// A query with no key has no weights, and gives zeros.
FERRULE_INLINE float inverse_total(float total) { return total == 0 ? 0 : 1 / total; }

}  // namespace ferrule::cpu
