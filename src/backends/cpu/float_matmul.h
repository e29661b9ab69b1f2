// F32, F16 and BF16 weights, multiplied in fp32 with nothing rounded.
#pragma once

#include "backends/cpu/product.h"

namespace ferrule::cpu {

template <class Simd, class W>
class FloatMatmul {
 public:
  static constexpr int64_t kBatch = 48;

  static size_t prepared_bytes(int64_t tokens, int64_t width) { return tokens * width * sizeof(float); }

  static void prepare(const Prepared& prepared, int64_t token, const void* values, DType dtype) {
    on_float_type(dtype, [&]<class T>(T) {
      convert<Simd>(row_of(prepared, token), static_cast<const T*>(values), prepared.width);
    });
  }

  static void multiply(const Batch& batch, int64_t begin, int64_t end) {
    for (int64_t row = begin * kPanelRows; row < min_of(end * kPanelRows, batch.out.width); row += kRows) {
      multiply_rows<kTokens>(batch, row, batch.pairs, batch.count);
    }
  }

 private:
  // 12 sums, 3 tokens and a weight fill 16 registers.
  static constexpr int kRows = 4;
  static constexpr int kTokens = 3;

  static float* row_of(const Prepared& prepared, int64_t token) {
    return reinterpret_cast<float*>(prepared.data) + token * prepared.width;
  }

  template <int kCount>
  static void multiply_rows(const Batch& batch, int64_t first_row, const Pairing* pairs, int64_t count) {
    const Rows& out = batch.out;
    const int64_t width = batch.weight.width;
    const W* rows[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = batch.weight.bytes.row<W>(min_of(first_row + r, out.width - 1));

    for (; count >= kCount; count -= kCount, pairs += kCount) {
      const float* x[kCount];
      for (int t = 0; t < kCount; ++t) x[t] = row_of(batch.prepared, pairs[t].token);
      typename Simd::Floats sums[kCount][kRows] = {};
      for_each_vector<Simd>(0, width, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
        FERRULE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const auto weights = load_some<Simd>(rows[r] + i, lanes);
          FERRULE_UNROLL
          for (int t = 0; t < kCount; ++t) {
            sums[t][r] = Simd::fma(weights, load_some<Simd>(x[t] + i, lanes), sums[t][r]);
          }
        }
      });
      FERRULE_UNROLL
      for (int t = 0; t < kCount; ++t) {
        FERRULE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const int64_t row = first_row + r;
          if (row < out.width) store_float(out.row(pairs[t].out_row), out.dtype, row, Simd::sum(sums[t][r]));
        }
      }
    }
    if constexpr (kCount > 1) {
      if (count > 0) multiply_rows<kCount - 1>(batch, first_row, pairs, count);
    }
  }
};

}  // namespace ferrule::cpu
