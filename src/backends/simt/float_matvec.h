// A few tokens times F32, F16 or BF16 weights, in fp32: a sub-group for each row and token.
#pragma once

#include "backends/simt/floats.h"
#include "backends/simt/routing.h"
#include "formats/all.h"

namespace ferrule::simt {

template <class Simt>
struct FloatMatvec {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr int kRun = 8;
  MatmulArgs args;
  DType weight_dtype;

  static void run(const MatmulArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_item(args.out.count * args.out.width * Simt::kLanes),
                 FloatMatvec{args, formats::float_dtype(args.weight.type)});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    // The tokens of a row are neighbours, so that they share its bytes in the cache.
    const int64_t item = global_thread(simt) / Simt::kLanes;
    const int64_t row = divide(item, args.out.count);
    const int64_t pair = item - row * args.out.count;
    const int64_t expert = args.has_experts ? expert_of(args.expert_ids, pair, args.experts) : 0;
    const int64_t width = row < args.out.width && expert >= 0 ? args.x.width : 0;
    const uint8_t* weight_row = args.weight.bytes.row(max_of<int64_t>(expert, 0) * args.out.width + row);
    const uint8_t* x_row = args.x.row(divide(pair, args.pairs_per_token));

    float sum = result_without(expert);
    for (int64_t at = simt.lane() * kRun; at < width; at += Simt::kLanes * kRun) {
      const auto weights = load_floats<kRun>(simt, weight_row, weight_dtype, at, width - at);
      const auto values = load_floats<kRun>(simt, x_row, args.x.dtype, at, width - at);
      FERRULE_UNROLL
      for (int i = 0; i < kRun; ++i) sum = simt.fma(weights[i], values[i], sum);
    }
    sum = sum_over_lanes(simt, sum);
    if (row < args.out.width && simt.lane() == 0) store_float(args.out.row(pair), args.out.dtype, row, sum);
  }
};

}  // namespace ferrule::simt
