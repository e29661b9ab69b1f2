// F32, F16 and BF16 weights, multiplied in fp32 with nothing rounded.
#pragma once

#include "backends/cpu/parallel.h"
#include "backends/cpu/simd/vectors.h"

namespace ferrule::cpu {

template <class Simd, class W>
class FloatMatmul {
 public:
  static size_t scratch_bytes(const MatmulArgs& args) {
    return min_of(args.x.count, kPassTokens) * args.x.width * sizeof(float);
  }

  static void run(const MatmulArgs& args, const Queue& queue) {
    auto* x = reinterpret_cast<float*>(queue.scratch);
    const int64_t width = args.x.width;
    for (int64_t first_token = 0; first_token < args.x.count; first_token += kPassTokens) {
      const int64_t tokens = min_of(kPassTokens, args.x.count - first_token);
      on_float_type(args.x.dtype, [&]<class T>(T) {
        for (int64_t i = 0; i < tokens; ++i) convert<Simd>(x + i * width, args.x.row<T>(first_token + i), width);
      });
      parallel_for(queue, ceil_div(args.out.width, kRows), tokens * kRows * width, [&](int64_t begin, int64_t end) {
        for (int64_t group = begin; group < end; ++group)
          multiply<kTokens>(args, group * kRows, x, first_token, tokens);
      });
    }
  }

 private:
  // 12 sums, 3 tokens and a weight fill 16 registers.
  static constexpr int kRows = 4;
  static constexpr int kTokens = 3;
  static constexpr int64_t kPassTokens = 16 * kTokens;

  template <int kCount>
  static void multiply(const MatmulArgs& args, int64_t first_row, const float* x, int64_t token, int64_t tokens) {
    const int64_t width = args.x.width;
    const W* rows[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = args.weight.bytes.row<W>(min_of(first_row + r, args.out.width - 1));

    for (; tokens >= kCount; tokens -= kCount, token += kCount, x += kCount * width) {
      typename Simd::Floats sums[kCount][kRows] = {};
      for_each_vector<Simd>(0, width, [&](int64_t i, int64_t lanes) FERRULE_INLINE_LAMBDA {
        FERRULE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const auto weights = load_some<Simd>(rows[r] + i, lanes);
          FERRULE_UNROLL
          for (int t = 0; t < kCount; ++t) {
            sums[t][r] = Simd::fma(weights, load_some<Simd>(x + t * width + i, lanes), sums[t][r]);
          }
        }
      });
      FERRULE_UNROLL
      for (int t = 0; t < kCount; ++t) {
        FERRULE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const int64_t row = first_row + r;
          if (row < args.out.width) store_float(args.out.row(token + t), args.out.dtype, row, Simd::sum(sums[t][r]));
        }
      }
    }
    if constexpr (kCount > 1) {
      if (tokens > 0) multiply<kCount - 1>(args, first_row, x, token, tokens);
    }
  }
};

}  // namespace ferrule::cpu
