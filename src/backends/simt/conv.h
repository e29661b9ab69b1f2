// The causal convolution. A thread walks a block of tokens for a pack of channels.
#pragma once

#include "backends/simt/gate.h"
#include "backends/simt/search.h"
#include "kernel/define.h"

namespace ferrule::simt {

/// `kWidth` is the convolution's, whose window then stays in registers, or 0 for any. `T` is as in packs.h.
template <class Simt, class T, int kWidth>
struct Conv {
  static constexpr int kMaxThreads = 128;
  static constexpr bool kStartsEarly = true;
  static constexpr bool kWantsRegisters = true;
  /// The block that has a sequence's first token also has all that read the state, so it alone writes it.
  static constexpr int kBlockTokens = ConvArgs::kMaxWidth;
  ConvArgs args;
  int block_groups;

  static void run(const ConvArgs& args, const Queue& queue) {
    const int block_groups = ceil_div(args.run_count(kPack), kMaxThreads);
    Simt::launch(queue, {args.pool.runs.block_count(kBlockTokens) * block_groups, kMaxThreads},
                 Conv{args, block_groups});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t number = divide(simt.group(), block_groups);
    const ConvArgs::Run run =
        args.run(static_cast<int>(simt.group() - number * block_groups) * kMaxThreads + simt.thread(), kPack);
    simt.await_earlier_kernels();
    const TokenBlock block = find_block(simt, args.pool.runs, number, kBlockTokens);
    if (run.count == 0 || block.begin >= block.end) return;
    const Sequence sequence = args.pool.sequence(block.sequence);
    if (sequence.skip != Skip::kNone) {
      FERRULE_NO_UNROLL
      for (int token = block.begin; token < block.end; ++token)
        store(simt, run, token, filled<kPack>(sequence.filler()));
      return;
    }
    const Pack bias =
        args.bias.exists() ? load_floats<kPack>(simt, args.bias.data, args.bias.dtype, run.channel, run.count) : Pack{};
    if constexpr (kWidth > 0) {
      slide(simt, run, sequence, block, bias);
    } else {
      sum_taps(simt, run, sequence, block, bias);
    }
    // In this order, a tap is read before it is overwritten.
    const int kept = block.begin == sequence.begin ? args.kept(sequence) : 0;
    FERRULE_NO_UNROLL
    for (int tap = 0; tap < kept; ++tap)
      store_tap(simt, run, sequence.slot, tap, input(simt, run, sequence, sequence.end - kept + tap));
  }

 private:
  FERRULE_INLINE void slide(const Simt& simt, const ConvArgs::Run& run, const Sequence& sequence,
                            const TokenBlock& block, const Pack& bias) const {
    Pack weights[kWidth];
    Pack window[kWidth];
    FERRULE_UNROLL
    for (int tap = 0; tap < kWidth; ++tap) {
      weights[tap] = load_tap(simt, args.weight, run, 0, tap);
      window[tap] = input(simt, run, sequence, block.begin - (kWidth - 1) + tap);
    }
    FERRULE_NO_UNROLL
    for (int token = block.begin; token < block.end; ++token) {
      const Pack next = load_pack<T>(simt, run.x(min_of(token + 1, block.end - 1)), args.out.dtype, 0, run.count);
      Pack sums = bias;
      FERRULE_UNROLL
      for (int tap = 0; tap < kWidth; ++tap) {
        sums = fused_sum(simt, weights[tap], window[tap], sums);
        window[tap] = tap + 1 < kWidth ? window[min_of(tap + 1, kWidth - 1)] : next;
      }
      store(simt, run, token, on_curve(simt, args.curve, sums));
    }
  }

  FERRULE_INLINE void sum_taps(const Simt& simt, const ConvArgs::Run& run, const Sequence& sequence,
                               const TokenBlock& block, const Pack& bias) const {
    FERRULE_NO_UNROLL
    for (int token = block.begin; token < block.end; ++token) {
      Pack sums = bias;
      FERRULE_NO_UNROLL
      for (int tap = 0; tap < args.width; ++tap)
        sums = fused_sum(simt, load_tap(simt, args.weight, run, 0, tap),
                         input(simt, run, sequence, token - (args.width - 1) + tap), sums);
      store(simt, run, token, on_curve(simt, args.curve, sums));
    }
  }

  static FERRULE_INLINE Pack fused_sum(const Simt& simt, const Pack& a, const Pack& b, Pack sums) {
    FERRULE_UNROLL
    for (int i = 0; i < kPack; ++i) sums[i] = simt.fma(a[i], b[i], sums[i]);
    return sums;
  }

  /// Tokens before the sequence come from its state.
  FERRULE_INLINE Pack input(const Simt& simt, const ConvArgs::Run& run, const Sequence& sequence, int token) const {
    if (token >= sequence.begin) return load_pack<T>(simt, run.x(token), args.out.dtype, 0, run.count);
    if (!sequence.has_state) return {};
    return load_tap(simt, args.state, run, sequence.slot,
                    sequence.accepted - 1 + args.width - 1 + token - sequence.begin);
  }

  FERRULE_INLINE void store(const Simt& simt, const ConvArgs::Run& run, int token, const Pack& values) const {
    store_pack<T>(simt, args.out.row(token), args.out.dtype, run.channel, values, run.count);
  }

  static FERRULE_INLINE Pack load_tap(const Simt& simt, const Taps& taps, const ConvArgs::Run& run, int64_t slot,
                                      int tap) {
    Pack values;
    on_float_type(taps.dtype, [&]<class S>(S) FERRULE_INLINE_LAMBDA {
      const S* from = reinterpret_cast<const S*>(taps.data) + taps.index(slot, run.channel, tap);
      if (taps.channel_stride == 1 && run.count == kPack && is_aligned(from))
        return void(values = Stored<S, kPack>::load(simt, from).values());
      FERRULE_UNROLL
      for (int i = 0; i < kPack; ++i) values[i] = to_float(from[min_of(i, run.count - 1) * taps.channel_stride]);
    });
    return values;
  }

  FERRULE_INLINE void store_tap(const Simt& simt, const ConvArgs::Run& run, int64_t slot, int tap,
                                const Pack& values) const {
    const Taps& taps = args.state;
    on_float_type(taps.dtype, [&]<class S>(S) FERRULE_INLINE_LAMBDA {
      S* to = reinterpret_cast<S*>(taps.data) + taps.index(slot, run.channel, tap);
      if (taps.channel_stride == 1 && run.count == kPack && is_aligned(to))
        return Stored<S, kPack>::round(values).store(simt, to);
      FERRULE_UNROLL
      for (int i = 0; i < kPack; ++i) {
        if (i < run.count) to[i * taps.channel_stride] = round_to<S>(values[i]);
      }
    });
  }
};

template <class Simt>
Kernel conv_kernel(const ConvArgs& args) {
  constexpr int kUsualWidth = 4;
  if (args.width != kUsualWidth) return make_kernel<Conv<Simt, void, 0>::run>("conv");
  return visit_pack_type(args.out.dtype, {args.out, args.x[0].rows, args.x[1].rows, args.x[2].rows},
                         [&]<class T> { return make_kernel<Conv<Simt, T, kUsualWidth>::run>("sliding_conv"); });
}

}  // namespace ferrule::simt
