// GEMV for a few tokens and F32, F16 or BF16 weights, in fp32. A sub-group (warp) takes one weight row and one token.
#pragma once

#include "backends/simt/moe/sort_by_expert.h"
#include "backends/simt/primitives/floats.h"
#include "formats/all.h"
#include "kernel/define.h"

namespace ferrule::simt {

template <class Simt>
struct FloatMatvec {
  static constexpr int kMaxThreads = kUsualThreads;
  MatmulArgs args;
  DType weight_dtype;

  static void run(const MatmulArgs& args, const Queue& queue) {
    Simt::launch(queue, thread_per_item(args.out.count * args.out.width * Simt::kLanes),
                 FloatMatvec{args, formats::float_dtype(args.weight.type)});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    // Neighbouring sub-groups take the same row for different tokens, so that they share its bytes in the cache.
    const int64_t item = global_thread(simt) / Simt::kLanes;
    const int64_t row = divide(item, args.out.count);
    const int64_t pair = item - row * args.out.count;
    const int64_t expert = args.has_experts ? expert_of(args.expert_ids, pair, args.experts) : 0;
    const int64_t width = row < args.out.width && expert >= 0 ? args.x.width : 0;
    const uint8_t* weight_row = args.weight.bytes.row(max_of<int64_t>(expert, 0) * args.out.width + row);
    const uint8_t* x_row = args.x.row(divide(pair, args.pairs_per_token));

    float sum = result_without(expert);
    for (int64_t at = simt.lane() * kPack; at < width; at += Simt::kLanes * kPack) {
      const auto weights = load_floats<kPack>(simt, weight_row, weight_dtype, at, width - at);
      const auto values = load_floats<kPack>(simt, x_row, args.x.dtype, at, width - at);
      FERRULE_UNROLL
      for (int i = 0; i < kPack; ++i) sum = simt.fma(weights[i], values[i], sum);
    }
    sum = sum_over_lanes(simt, sum);
    if (row < args.out.width && simt.lane() == 0) store_float(args.out.row(pair), args.out.dtype, row, sum);
  }
};

/// The same for aligned rows of one dtype. It keeps several loads in flight, and uses each weight for `kTokens` tokens.
template <class Simt, class T, int kTokens>
struct AlignedMatvec {
  using Piece = Stored<T, 16 / sizeof(T)>;
  static constexpr int kMaxThreads = 128;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kLoads = 4;
  static constexpr int kSubGroups = kMaxThreads / Simt::kLanes;
  // The first wave of work-groups prefetches this much while the previous kernel drains. In later waves it costs time.
  static constexpr int kPrefetchBytes = 4096;
  MatmulArgs args;
  int row_threads;  // A sub-group, or for long rows the work-group, so that small matrices fill the GPU too.
  int64_t first_wave;

  static void run(const MatmulArgs& args, const Queue& queue) {
    const int64_t items = ceil_div(args.out.count, kTokens) * args.out.width;
    const int threads = args.x.row_bytes() >= int64_t{kMaxThreads} * kLoads * 16 ? kMaxThreads : Simt::kLanes;
    Simt::launch(queue, {ceil_div(items * threads, kMaxThreads), kMaxThreads, kTokens * kSubGroups * 4},
                 AlignedMatvec{args, threads, int64_t{8} * Simt::limits(queue).cores});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const bool shares = row_threads == kMaxThreads;
    const int64_t item = shares ? simt.group() : global_thread(simt) / Simt::kLanes;
    const int member = shares ? simt.thread() : simt.lane();
    const int64_t batches = ceil_div(args.out.count, kTokens);
    const int64_t row = divide(item, batches);
    const int64_t first_pair = (item - row * batches) * kTokens;
    if (args.has_experts) simt.await_earlier_kernels();
    const int64_t expert = args.has_experts ? expert_of(args.expert_ids, first_pair, args.experts) : 0;
    const int width = row < args.out.width && expert >= 0 ? static_cast<int>(args.x.width) : 0;
    const uint8_t* weights = args.weight.bytes.row(max_of<int64_t>(expert, 0) * args.out.width + row);
    if (member == 0 && simt.group() < first_wave)
      simt.prefetch(weights, min_of<int>(width * sizeof(T), int{kPrefetchBytes}));
    const T* tokens[kTokens];
    float sums[kTokens];
    FERRULE_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      tokens[t] = args.x.row<T>(divide(min_of(first_pair + t, args.out.count - 1), args.pairs_per_token));
      sums[t] = result_without(expert);
    }
    simt.await_earlier_kernels();

    const int step = row_threads * Piece::kPerPiece;
    FERRULE_NO_UNROLL
    for (int at = member * Piece::kPerPiece; at < width; at += kLoads * step)
      add(simt, sums, weights, tokens, at, step, width);
    FERRULE_UNROLL
    for (float& sum : sums) sum = sum_over_lanes(simt, sum);
    if (shares) sum_over_group(simt, sums);
    FERRULE_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      if (member == 0 && row < args.out.width && first_pair + t < args.out.count)
        args.out.row<T>(first_pair + t)[row] = round_to<T>(sums[t]);
    }
  }

  static FERRULE_INLINE void sum_over_group(const Simt& simt, float* sums) {
    auto* parts = reinterpret_cast<float*>(simt.local());
    FERRULE_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      if (simt.lane() == 0) parts[simt.sub_group() * kTokens + t] = sums[t];
    }
    simt.barrier();
    FERRULE_UNROLL
    for (int i = kTokens; i < kSubGroups * kTokens; ++i) sums[i % kTokens] += parts[i];
  }

  static FERRULE_INLINE void add(const Simt& simt, float* sums, const uint8_t* row, const T* const* tokens, int at,
                                 int step, int width) {
    Piece weights[kLoads];
    FERRULE_UNROLL
    for (int i = 0; i < kLoads; ++i)
      weights[i] =
          at + i * step < width ? Piece{simt.load16_once(reinterpret_cast<const T*>(row) + at + i * step)} : Piece{};
    FERRULE_UNROLL
    for (int i = 0; i < kLoads * kTokens; ++i) {
      const int place = at + i / kTokens * step;
      const Piece values = place < width ? Piece::load(simt, tokens[i % kTokens] + place) : Piece{};
      FERRULE_UNROLL
      for (int k = 0; k < Piece::kPerPiece; ++k)
        sums[i % kTokens] = simt.fma(weights[i / kTokens][k], values[k], sums[i % kTokens]);
    }
  }
};

template <class Simt>
Kernel float_matvec(const MatmulArgs& args) {
  if (formats::float_dtype(args.weight.type) != args.x.dtype || !args.x.in_whole_pieces() ||
      !args.weight.bytes.in_whole_pieces() || args.x.width > INT32_MAX / 8)
    return make_kernel<FloatMatvec<Simt>::run>("float_matvec");
  return visit_float_type(args.x.dtype, [&]<class T>(T) {
    return args.has_experts || args.out.count == 1 ? make_kernel<AlignedMatvec<Simt, T, 1>::run>("float_matvec")
                                                   : make_kernel<AlignedMatvec<Simt, T, 4>::run>("float_matvec");
  });
}

}  // namespace ferrule::simt
