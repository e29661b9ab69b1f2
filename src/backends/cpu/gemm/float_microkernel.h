// The microkernel of every fp32 GEMM, attention's and the delta rule's too. One operand lies across the lanes, and 6
// rows of the other are broadcast.
#pragma once

#include "backends/cpu/simd/vectors.h"

namespace ferrule::cpu {

template <class Simd, int kLineWidth = max_of(16, 2 * Simd::kLanes)>
struct FloatPanel {
  static constexpr int kWidth = kLineWidth;
  static constexpr int kVectors = kWidth / Simd::kLanes;
  /// The accumulators of this many rows, a line and a broadcast value fill the registers. Fewer than eight would
  /// not hide the latency of a multiply-add.
  static constexpr int kRows = kVectors > 1 ? 6 : 8;

  struct Line {
    typename Simd::Floats vectors[kVectors];

    FERRULE_INLINE float* lanes() { return reinterpret_cast<float*>(vectors); }
  };

  /// totals[i] += the sum over each step of panel[step] * row(i)[step * pitch], for i in [begin, end).
  template <int kCount = kRows, class Row>
  static void multiply(Line* totals, const Line* panel, int64_t steps, const Row& row, int64_t pitch, int64_t begin,
                       int64_t end) {
    for (; begin + kCount <= end; begin += kCount) {
      Array<const float*, kCount> rows;
      FERRULE_UNROLL
      for (int i = 0; i < kCount; ++i) rows[i] = row(begin + i);
      multiply_rows<kCount>(totals + begin, panel, steps, rows, pitch);
    }
    if constexpr (kCount > 1) {
      if (begin < end) multiply<kCount - 1>(totals, panel, steps, row, pitch, begin, end);
    }
  }

  /// panel[step] = element `step` of each of kWidth rows, which must be readable up to a multiple of 4.
  static FERRULE_INLINE void transpose(Line* panel, const uint8_t* const* rows, int64_t steps) {
    for (int vector = 0; vector < kVectors; ++vector) {
      for (int64_t step = 0; step < steps; step += 4) {
        const auto words = Simd::transpose(rows + vector * Simd::kLanes, step * int64_t{sizeof(float)});
        FERRULE_UNROLL
        for (int i = 0; i < 4; ++i) panel[step + i].vectors[vector] = bit_cast<typename Simd::Floats>(words[i]);
      }
    }
  }

 private:
  template <int kCount>
  __attribute__((noinline)) static void multiply_rows(Line* totals, const Line* panel, int64_t steps,
                                                      const Array<const float*, kCount> rows, int64_t pitch) {
    typename Simd::Floats sums[kCount][kVectors];
    FERRULE_UNROLL
    for (int i = 0; i < kCount * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = totals[i / kVectors].vectors[i % kVectors];
    const Line* const end = panel + steps;
    for (int64_t at = 0; panel != end; ++panel, at += pitch) {
      FERRULE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto value = Simd::splat(rows[i][at]);
        FERRULE_UNROLL
        for (int vector = 0; vector < kVectors; ++vector)
          sums[i][vector] = Simd::fma(panel->vectors[vector], value, sums[i][vector]);
      }
    }
    FERRULE_UNROLL
    for (int i = 0; i < kCount * kVectors; ++i)
      totals[i / kVectors].vectors[i % kVectors] = sums[i / kVectors][i % kVectors];
  }
};

}  // namespace ferrule::cpu
