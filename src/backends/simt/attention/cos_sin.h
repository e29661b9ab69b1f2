// RoPE's cos and sin, with a thread for each token and frequency.
#pragma once

#include "backends/simt/simt.h"

namespace ferrule::simt {

template <class Simt>
struct CosSin {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  CosSinArgs args;

  static void run(const CosSinArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_item(args.cos.count * args.inv_freq.width), CosSin{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t half = args.inv_freq.width;
    const RowRun run = row_run<1>(simt, half);
    simt.await_earlier_kernels();
    if (run.row >= args.cos.count) return;
    const float angle =
        args.position(run.row, run.first) * load_float(args.inv_freq.data, args.inv_freq.dtype, run.first);
    const auto store = [&](const Rows& rows, float value) FERRULE_INLINE_LAMBDA {
      store_float(rows.row(run.row), rows.dtype, run.first, value * args.scale);
      store_float(rows.row(run.row), rows.dtype, half + run.first, value * args.scale);
    };
    store(args.cos, simt.cos(angle));
    store(args.sin, simt.sin(angle));
  }
};

}  // namespace ferrule::simt
