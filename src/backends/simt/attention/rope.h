// Rotary position embedding (RoPE) of queries and keys, which can also write keys and values to the cache.
#pragma once

#include "backends/simt/primitives/floats.h"
#include "backends/simt/primitives/packs.h"
#include "kernel/define.h"

namespace ferrule::simt {

/// A thread rotates one pack of a head together with its partner in the second half of the rotated channels, and copies
/// its share of the unrotated ones. If `T` is not void, all tensors have that dtype and every pack is whole and
/// aligned, so the loads overlap.
template <class Simt, class T>
struct Rope {
  static constexpr int kMaxThreads = kUsualThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  RopeArgs args;

  static void run(const RopeArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_run(args.cos.count * args.token_heads(), args.cos.width / 2, kPack), Rope{args});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const RowRun run = row_run<kPack>(simt, args.cos.width / 2);
    const int64_t token = divide(run.row, args.token_heads());
    simt.await_earlier_kernels();
    if (token < args.cos.count) rotate(simt, token, args.head(token, run.row - token * args.token_heads()), run);
  }

  FERRULE_INLINE void rotate(const Simt& simt, int64_t token, const RopeArgs::Head& head, const RowRun& run) const {
    const int64_t half = args.cos.width / 2;
    const DType dtype = args.q.dtype;
    const auto load = [&](const uint8_t* row, DType type, int64_t at)
                          FERRULE_INLINE_LAMBDA { return load_pack<T>(simt, row, type, run.first + at, run.count); };
    const Pack low_cos = load(args.cos.row(token), args.cos.dtype, 0);
    const Pack high_cos = load(args.cos.row(token), args.cos.dtype, half);
    const Pack low_sin = load(args.sin.row(token), args.sin.dtype, 0);
    const Pack high_sin = load(args.sin.row(token), args.sin.dtype, half);
    // With interleaved pairs, the thread's values are one run of two packs.
    const int64_t count = min_of<int64_t>(run.count, kPack);
    const auto first_of = [&](bool is_adjacent, int pack) FERRULE_INLINE_LAMBDA {
      return is_adjacent ? 2 * run.first + pack * kPack : run.first + pack * half;
    };
    const auto count_of = [&](bool is_adjacent, int pack)
                              FERRULE_INLINE_LAMBDA { return is_adjacent ? 2 * count - pack * kPack : count; };
    const bool reads_adjacent = args.reads_adjacent && head.rotated > 0;
    const bool writes_adjacent = args.writes_adjacent && head.rotated > 0;
    Pack in[2];
    FERRULE_UNROLL
    for (int pack = 0; pack < 2; ++pack)
      in[pack] = load_pack<T>(simt, head.from, dtype, first_of(reads_adjacent, pack), count_of(reads_adjacent, pack));
    Pack rotated[2];
    FERRULE_UNROLL
    for (int i = 0; i < kPack; ++i) {
      const float low = reads_adjacent ? in[2 * i / kPack][2 * i % kPack] : in[0][i];
      const float high = reads_adjacent ? in[2 * i / kPack][2 * i % kPack + 1] : in[1][i];
      rotated[0][i] = head.rotated > 0 ? simt.fma(low, low_cos[i], -(high * low_sin[i])) : low;
      rotated[1][i] = head.rotated > 0 ? simt.fma(high, high_cos[i], low * high_sin[i]) : high;
    }
    if (head.to == nullptr) return;
    FERRULE_UNROLL
    for (int pack = 0; pack < 2; ++pack) {
      Pack out;
      FERRULE_UNROLL
      for (int i = 0; i < kPack; ++i)
        out[i] = writes_adjacent ? rotated[i % 2][(pack * kPack + i) / 2] : rotated[pack][i];
      store_pack<T>(simt, head.to, dtype, first_of(writes_adjacent, pack), out, count_of(writes_adjacent, pack));
    }
    FERRULE_NO_UNROLL
    for (int64_t at = 2 * half + run.first; at < args.q.width; at += round_up(half, kPack)) {
      const int64_t count = args.q.width - at;
      store_pack<T>(simt, head.to, dtype, at, load_pack<T>(simt, head.from, dtype, at, count), count);
    }
  }
};

template <class Visit>
Kernel visit_rope_type(const RopeArgs& args, const Visit& visit) {
  const DType dtype = args.cos.width / 2 % kPack == 0 ? args.q.dtype : DType::kFloat32;
  return visit_pack_type(dtype, {args.q_out, args.q, args.k_out, args.k, args.cos, args.sin, args.v_out, args.v},
                         visit);
}

template <class Simt>
Kernel rope_kernel(const RopeArgs& args) {
  return visit_rope_type(args, [&]<class T> { return make_kernel<Rope<Simt, T>::run>("rope"); });
}

}  // namespace ferrule::simt
