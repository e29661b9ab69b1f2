// The microkernel of the int8 GEMM and GEMV. Both use it, so a token's result does not depend on the batch.
#pragma once

#include "backends/cpu/gemm/int8_activations.h"
#include "backends/cpu/gemm/panel.h"
#include "backends/cpu/simd/dot.h"

namespace ferrule::cpu {

/// An unpacked slice of `kVectors` vectors of weight rows: its integer codes, scales and offsets.
template <class Simd, class Coding, int kVectors>
struct WeightSlice {
  typename Simd::Words codes[kSliceWords][kVectors];
  typename Simd::Floats scales[Coding::kRuns][kVectors];
  typename Simd::Floats offsets[Coding::kRuns][kVectors];

  template <class Format>
  FERRULE_INLINE void dequantize(const PanelBlock<Simd>& block, int slice, int vector) {
    const auto words = Format::codes(block, slice);
    FERRULE_UNROLL
    for (int i = 0; i < kSliceWords; ++i) codes[i][vector] = words[i];
    FERRULE_UNROLL
    for (int run = 0; run < Coding::kRuns; ++run) {
      const auto scaling = Format::scaling(block, (slice * kSliceSize + run * Coding::kRun) / Format::kGroupSize);
      scales[run][vector] = scaling.scale;
      if constexpr (Coding::kHasOffset) offsets[run][vector] = scaling.offset;
      if constexpr (kCentreOf<Format> != Format::kCodeBias)
        offsets[run][vector] = Simd::fma(scaling.scale, Simd::splat(float{kCentreOf<Format>}), scaling.offset);
    }
  }

  /// Scales a run's dot products. Every kernel ends with this, and so gives the same bits.
  FERRULE_INLINE void add_run(typename Simd::Floats& total, typename Simd::Ints dots, const TokenSlice<Coding>& token,
                              int run, int vector) const {
    auto product = Simd::to_floats(dots) * scales[run][vector];
    if constexpr (Coding::kHasOffset)
      product = Simd::fma(offsets[run][vector], Simd::splat(token.code_sums[run]), product);
    // The token's scale comes last: it may be huge, and then only a huge result overflows.
    total = Simd::fma(product, Simd::splat(token.scale), total);
  }
};

/// totals[token][vector] += weights . tokens[token][index]
template <int kTokens, class Simd, class Coding, int kVectors>
FERRULE_INLINE void add_slice_product(typename Simd::Floats* totals, const WeightSlice<Simd, Coding, kVectors>& weights,
                                      const Array<const TokenSlice<Coding>*, kTokens>& tokens, int index) {
  using Dot = typename Simd::Dot;
  constexpr CodeRange kRange = Coding::kRange;
  FERRULE_UNROLL
  for (int run = 0; run < Coding::kRuns; ++run) {
    typename Simd::Words sums[kTokens][kVectors];
    FERRULE_UNROLL
    for (int i = run * Coding::kRunWords; i < (run + 1) * Coding::kRunWords; ++i) {
      FERRULE_UNROLL
      for (int token = 0; token < kTokens; ++token) {
        const TokenSlice<Coding>& slice = tokens[token][index];
        const auto codes = Simd::splat(slice.codes[i]);
        FERRULE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector) {
          auto& sum = sums[token][vector];
          if (i == run * Coding::kRunWords) sum = Dot::template start<kRange>(slice.seeds[run]);
          sum = Dot::template add<kRange>(sum, weights.codes[i][vector], codes);
        }
      }
    }
    FERRULE_UNROLL
    for (int i = 0; i < kTokens * kVectors; ++i) {
      weights.add_run(totals[i], Dot::template finish<kRange>(sums[i / kVectors][i % kVectors]),
                      tokens[i / kVectors][index], run, i % kVectors);
    }
  }
}

}  // namespace ferrule::cpu
