// RMSNorm. A team of threads takes a row, each thread every team's-worth-th pack of 16 bytes.
//
// The team's size depends on the width and the dtype alone, and both kernels add in the same order. So a row's bits
// depend neither on the other rows nor on its alignment.
#pragma once

#include <bit>

#include "backends/simt/floats.h"
#include "kernel/define.h"

namespace ferrule::simt {

/// How a work-group is divided into teams.
struct NormTeams {
  int team_threads;  // A power of two up to a sub-group, or else a multiple of it.
  int teams;

  template <class Simt>
  static NormTeams of(int64_t packs, const Limits& limits) {
    constexpr int kUsualPacks = 2;  // 32 bytes in flight per thread cover the latency of memory.
    const auto wanted = static_cast<unsigned>(min_of<int64_t>(ceil_div(packs, kUsualPacks), limits.max_threads));
    const auto threads =
        static_cast<int>(wanted <= Simt::kLanes ? std::bit_ceil(wanted) : round_up(wanted, Simt::kLanes));
    return {threads, max_of(kUsualThreads / threads, 1)};
  }

  template <class Simt>
  Grid grid(int64_t rows) const {
    const int threads = teams * team_threads;
    return {ceil_div(rows, teams), threads, static_cast<int>(threads / Simt::kLanes * sizeof(float))};
  }

  /// From each thread's sum of squares. The whole work-group must call this.
  template <class Simt>
  FERRULE_INLINE float inverse_rms(const Simt& simt, float squares, const NormArgs& args) const {
    squares = sum_over_lanes(simt, squares, team_threads);
    if (team_threads > Simt::kLanes) {
      auto* partial = reinterpret_cast<float*>(simt.local());
      if (simt.lane() == 0) partial[simt.sub_group()] = squares;
      simt.barrier();
      const int sub_groups = team_threads / Simt::kLanes;
      partial += simt.thread() / team_threads * sub_groups;
      squares = 0.0F;
      for (int i = simt.lane(); i < sub_groups; i += Simt::kLanes) squares += partial[i];
      squares = sum_over_lanes(simt, squares);
    }
    return 1.0F / simt.sqrt(squares / static_cast<float>(args.x.width) + args.eps);
  }
};

template <int kCount, class Simt, class Values>
FERRULE_INLINE float pack_squares(const Simt& simt, const Values& values) {
  float sum = 0.0F;
  FERRULE_UNROLL
  for (int i = 0; i < kCount; ++i) sum = simt.fma(values[i], values[i], sum);
  return sum;
}

template <class T, int kCount, class Values>
FERRULE_INLINE Stored<T, kCount> rounded_sum(const Values& a, const Values& b) {
  Array<float, kCount> sum;
  FERRULE_UNROLL
  for (int i = 0; i < kCount; ++i) sum[i] = a[i] + b[i];
  return Stored<T, kCount>::round(sum);
}

template <int kCount, class Values, class Weights>
FERRULE_INLINE Array<float, kCount> normalised(const Values& values, float inverse_rms, const Weights& weights,
                                               const NormArgs& args) {
  Array<float, kCount> result;
  FERRULE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    result[i] = values[i] * inverse_rms * (args.weight != nullptr ? weights[i] + args.weight_offset : 1.0F);
  }
  return result;
}

/// Aligned rows that fit in the team's registers: each byte is read once.
template <class Simt, class T, class W, int kPacks, bool kAdds>
struct ResidentNorm {
  static constexpr int kMaxThreads = 1024;
  static constexpr bool kWantsRegisters = kPacks > 2 || sizeof(W) > sizeof(T);
  static constexpr int kPack = 16 / sizeof(T);
  NormArgs args;
  NormTeams shape;

  FERRULE_INLINE void operator()(const Simt& simt) const {
    using Pack = Stored<T, kPack>;
    const int team = simt.thread() / shape.team_threads;
    const int64_t row = simt.group() * shape.teams + team;
    const int first = (simt.thread() - team * shape.team_threads) * kPack;
    const int step = shape.team_threads * kPack;
    const int width = row < args.x.count ? static_cast<int>(args.x.width) : 0;

    Pack values[kPacks] = {};
    Pack residuals[kPacks] = {};
    Stored<W, kPack> weights[kPacks] = {};
    const T* x = args.x.row<T>(row);
    const T* residual = kAdds ? args.residual.row<T>(row) : nullptr;
    FERRULE_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      const int at = first + pack * step;
      if (at >= width) continue;
      values[pack] = Pack::load(simt, x + at);
      if constexpr (kAdds) residuals[pack] = Pack::load(simt, residual + at);
      if (args.weight != nullptr) weights[pack] = Stored<W, kPack>::load(simt, static_cast<const W*>(args.weight) + at);
    }

    float squares = 0.0F;
    T* total = kAdds ? args.total.row<T>(row) : nullptr;
    FERRULE_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      if constexpr (kAdds) {
        values[pack] = rounded_sum<T, kPack>(values[pack], residuals[pack]);
        if (first + pack * step < width) values[pack].store(simt, total + first + pack * step);
      }
      squares += pack_squares<kPack>(simt, values[pack]);
    }
    const float inverse_rms = shape.inverse_rms(simt, squares, args);

    T* out = args.out.row<T>(row);
    FERRULE_UNROLL
    for (int pack = 0; pack < kPacks; ++pack) {
      const int at = first + pack * step;
      if (at < width)
        Pack::round(normalised<kPack>(values[pack], inverse_rms, weights[pack], args)).store(simt, out + at);
    }
  }
};

/// Any width, alignment and weight dtype: the row is read twice.
template <class Simt, class T>
struct StreamingNorm {
  static constexpr int kMaxThreads = 1024;
  static constexpr int kPack = 16 / sizeof(T);
  NormArgs args;
  NormTeams shape;

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int team = simt.thread() / shape.team_threads;
    const int64_t row = simt.group() * shape.teams + team;
    const int first = (simt.thread() - team * shape.team_threads) * kPack;
    const int step = shape.team_threads * kPack;
    const int64_t width = row < args.x.count ? args.x.width : 0;
    const bool adds = args.residual.data != nullptr;
    const auto load = [&](const Rows& rows, int64_t at)
                          FERRULE_INLINE_LAMBDA { return load_run<kPack>(simt, rows.row<T>(row) + at, width - at); };

    float squares = 0.0F;
    for (int64_t at = first; at < width; at += step) {
      Array<float, kPack> values = load(args.x, at);
      if (adds) {
        values = rounded_sum<T, kPack>(values, load(args.residual, at)).values();
        store_run(simt, args.total.row<T>(row) + at, values, width - at);
      }
      squares += pack_squares<kPack>(simt, values);
    }
    const float inverse_rms = shape.inverse_rms(simt, squares, args);

    for (int64_t at = first; at < width; at += step) {
      Array<float, kPack> weights{};
      FERRULE_UNROLL
      for (int i = 0; i < kPack; ++i) {
        if (args.weight != nullptr && at + i < width) weights[i] = load_float(args.weight, args.weight_dtype, at + i);
      }
      const auto values = adds ? load(args.total, at) : load(args.x, at);
      store_run(simt, args.out.row<T>(row) + at, normalised<kPack>(values, inverse_rms, weights, args), width - at);
    }
  }
};

template <class Simt, class T>
class Norm {
 public:
  static Kernel choose(const NormArgs& args, const Queue& queue) {
    const bool aligned = args.x.width % kPack == 0 && reinterpret_cast<uintptr_t>(args.weight) % 16 == 0 &&
                         args.x.aligned_to(16) && args.out.aligned_to(16) && args.total.aligned_to(16) &&
                         args.residual.aligned_to(16);
    const int64_t packs_each = ceil_div(args.x.width, kPack * teams(args, queue).team_threads);
    if (aligned && args.weight_dtype == args.x.dtype && packs_each <= 2) return resident<T, 2>(args);
    if (aligned && args.weight_dtype == args.x.dtype && packs_each <= 4) return resident<T, 4>(args);
    if (aligned && args.weight_dtype == DType::kFloat32 && packs_each <= 2) return resident<float, 2>(args);
    return make_kernel<run<StreamingNorm<Simt, T>>>("streaming_norm");
  }

 private:
  static constexpr int kPack = 16 / sizeof(T);

  static NormTeams teams(const NormArgs& args, const Queue& queue) {
    return NormTeams::of<Simt>(ceil_div(args.x.width, kPack), Simt::limits(queue));
  }

  template <class W, int kPacks>
  static Kernel resident(const NormArgs& args) {
    if (args.residual.data != nullptr) return make_kernel<run<ResidentNorm<Simt, T, W, kPacks, true>>>("norm");
    return make_kernel<run<ResidentNorm<Simt, T, W, kPacks, false>>>("norm");
  }

  template <class Body>
  static void run(const NormArgs& args, const Queue& queue) {
    const NormTeams shape = teams(args, queue);
    Simt::launch(queue, shape.grid<Simt>(args.x.count), Body{args, shape});
  }
};

}  // namespace ferrule::simt
