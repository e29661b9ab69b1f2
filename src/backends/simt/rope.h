#pragma once

#include "backends/simt/memory.h"
#include "backends/simt/teams.h"

namespace ferrule::simt {

/// A thread turns a pack of a head with the pack half the angles further on, and copies its share of what is left.
template <class Simt>
struct Rope {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kStartsEarly = true;
  static constexpr bool kWantsRegisters = true;
  RopeArgs args;

  static void run(const RopeArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_run(args.cos.count * args.token_heads(), args.cos.width / 2, kPack), Rope{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t half = args.cos.width / 2;
    const RowRun run = row_run<kPack>(simt, half);
    const int64_t token = divide(run.row, args.token_heads());
    simt.await_earlier_kernels();
    if (token >= args.cos.count) return;
    const RopeArgs::Head head = args.head(token, run.row - token * args.token_heads());
    if (head.to == nullptr) return;
    const DType dtype = args.q.dtype;
    const auto load = [&](const uint8_t* row, DType type, int64_t at) FERRULE_INLINE_LAMBDA {
      return load_floats<kPack>(simt, row, type, run.first + at, run.count);
    };
    Pack low = load(head.from, dtype, 0);
    Pack high = load(head.from, dtype, half);
    if (head.turned > 0) {
      const Pack low_sin = low * load(args.sin.row(token), args.sin.dtype, half);
      const Pack high_sin = high * load(args.sin.row(token), args.sin.dtype, 0);
      const Pack low_cos = load(args.cos.row(token), args.cos.dtype, 0);
      const Pack high_cos = load(args.cos.row(token), args.cos.dtype, half);
      FERRULE_UNROLL
      for (int i = 0; i < kPack; ++i) {
        low[i] = simt.fma(low[i], low_cos[i], -high_sin[i]);
        high[i] = simt.fma(high[i], high_cos[i], low_sin[i]);
      }
    }
    store_floats(simt, head.to, dtype, run.first, low, run.count);
    store_floats(simt, head.to, dtype, run.first + half, high, run.count);
    FERRULE_NO_UNROLL
    for (int64_t at = 2 * half + run.first; at < args.q.width; at += round_up(half, kPack)) {
      const int64_t count = args.q.width - at;
      store_floats(simt, head.to, dtype, at, load_floats<kPack>(simt, head.from, dtype, at, count), count);
    }
  }
};

}  // namespace ferrule::simt
