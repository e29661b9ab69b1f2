// Gated DeltaNet's depthwise causal convolution. A thread slides a window over a block of tokens, for a pack of 8
// channels.
#pragma once

#include "backends/simt/norm/activation.h"
#include "backends/simt/primitives/search.h"
#include "kernel/define.h"

namespace ferrule::simt {

/// `kWidth` is the convolution's width, which keeps the window in registers, or 0 for any width. `T` is as in packs.h,
/// and a `T` other than void also means a dense weight and SiLU. A thread has the loads of `kBatch` tokens in flight.
template <class Simt, class T, int kWidth, int kBatch>
struct Conv {
  static constexpr int kMaxThreads = 128;
  static constexpr int kCoreThreads = 512;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr bool kNeedsRegisters = kWidth > 0;
  /// A sequence's first block holds every token that reads the state, so that block alone can safely write the state.
  static constexpr int kBlockTokens = ConvArgs::kMaxWidth;
  using Held = Stored<std::conditional_t<std::is_void_v<T>, float, T>, kPack>;
  using Window = Array<Pack, max_of(kWidth - 1, 1)>;
  ConvArgs args;
  int block_groups;
  bool whole_sequences;  // Each block of tokens is a whole sequence, which saves a search.

  static void run(const ConvArgs& args, const Queue& queue) {
    const int block_groups = ceil_div(args.run_count(kPack), kMaxThreads);
    const bool whole_sequences = args.pool.likely_longest() <= kBlockTokens;
    const int64_t blocks = whole_sequences ? args.pool.runs.count + 1 : args.pool.runs.block_count(kBlockTokens);
    Simt::launch(queue, {blocks * block_groups, kMaxThreads}, Conv{args, block_groups, whole_sequences});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t number = divide(simt.group(), block_groups);
    const ConvArgs::Run run =
        args.run(static_cast<int>(simt.group() - number * block_groups) * kMaxThreads + simt.thread(), kPack);
    if (whole_sequences && run.count > 0) prefetch(simt, run, args.pool.likely_slot(number));
    simt.await_earlier_kernels();
    const TokenBlock block = whole_sequences
                                 ? TokenBlock{number, 0, args.pool.runs.start(number), args.pool.runs.start(number + 1)}
                                 : find_block(simt, args.pool.runs, number, kBlockTokens);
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
    const int kept = block.begin == sequence.begin ? args.kept(sequence) : 0;
    if constexpr (kWidth > 0) {
      const Window window = slide(simt, run, sequence, block, bias);
      if (kept == kWidth - 1 && block.end == sequence.end) return store_taps(simt, run, sequence.slot, 0, window);
    } else {
      sum_taps(simt, run, sequence, block, bias);
    }
    // In this order, a tap is read before it is overwritten.
    FERRULE_NO_UNROLL
    for (int tap = 0; tap < kept; ++tap)
      store_taps<1>(simt, run, sequence.slot, tap, {input(simt, run, sequence, sequence.end - kept + tap)});
  }

 private:
  /// A decode step is so short that it mostly waits for the weights and the state.
  FERRULE_INLINE void prefetch(const Simt& simt, const ConvArgs::Run& run, int64_t slot) const {
    if constexpr (!std::is_void_v<T>) {
      simt.prefetch_line(args.weight.address(0, run.channel, 0));
      simt.prefetch_line(args.weight.address(0, run.channel + kPack / 2, 0));
      FERRULE_UNROLL
      for (int tap = 0; slot >= 0 && tap < kWidth - 1; ++tap)
        simt.prefetch_line(args.state.address(slot, run.channel, tap));
    }
  }

  /// Convolves the block, and returns the window of its last inputs.
  FERRULE_INLINE Window slide(const Simt& simt, const ConvArgs::Run& run, const Sequence& sequence,
                              const TokenBlock& block, const Pack& bias) const {
    Held next = hold(simt, run, block.begin);
    const Array<Held, kWidth> held_weights = hold_weights(simt, run);
    Window window = window_before(simt, run, sequence, block.begin);
    Pack weights[kWidth];
    FERRULE_UNROLL
    for (int i = 0; i < kWidth * kPack; ++i) weights[i % kWidth][i / kWidth] = held_weights[i / kPack][i % kPack];
    uint8_t* out = args.out.row(block.begin);
    const auto step = [&](const Pack& newest) FERRULE_INLINE_LAMBDA {
      Pack sums = bias;
      FERRULE_UNROLL
      for (int tap = 0; tap < kWidth - 1; ++tap) {
        sums = fused_sum(simt, weights[tap], window[tap], sums);
        window[tap] = tap + 2 < kWidth ? window[min_of(tap + 1, kWidth - 2)] : newest;
      }
      sums = fused_sum(simt, weights[kWidth - 1], newest, sums);
      const ActivationFn activation = std::is_void_v<T> ? args.activation : ActivationFn::kSilu;
      store_pack<T>(simt, out, args.out.dtype, run.channel, apply_activation(simt, activation, sums), run.count);
      out += args.out.pitches[0];
    };
    int token = block.begin;
    FERRULE_NO_UNROLL
    for (; kBatch > 1 && token + kBatch <= block.end; token += kBatch) {
      Held batch[kBatch] = {next};
      FERRULE_UNROLL
      for (int i = 1; i < kBatch; ++i) batch[i] = hold(simt, run, token + i);
      next = hold(simt, run, min_of(token + kBatch, block.end - 1));
      FERRULE_UNROLL
      for (const Held& held : batch) step(held.values());
    }
    FERRULE_NO_UNROLL
    for (; token < block.end; ++token) {
      if constexpr (!Simt::kEarlyAccesses) next = hold(simt, run, token);
      const Pack newest = next.values();
      if (Simt::kEarlyAccesses && token + 1 < block.end) next = hold(simt, run, token + 1);
      step(newest);
    }
    return window;
  }

  /// Loads a token's values without converting them, so that the thread need not wait for the load yet.
  FERRULE_INLINE Held hold(const Simt& simt, const ConvArgs::Run& run, int token) const {
    if constexpr (std::is_void_v<T>) {
      return Held::round(load_floats<kPack>(simt, run.x(token), args.out.dtype, 0, run.count));
    } else {
      return Held::load(simt, reinterpret_cast<const T*>(run.x(token)));
    }
  }

  /// The weights, with each channel's taps together.
  FERRULE_INLINE Array<Held, kWidth> hold_weights(const Simt& simt, const ConvArgs::Run& run) const {
    Array<Held, kWidth> held;
    if constexpr (std::is_void_v<T>) {
      const Array<Pack, kWidth> taps = load_taps<kWidth>(simt, args.weight, run, 0, 0);
      FERRULE_UNROLL
      for (int i = 0; i < kWidth * kPack; ++i)
        held[i / kPack].pieces[i % kPack / 4][i % 4] = bit_cast<uint32_t>(taps[i % kWidth][i / kWidth]);
    } else {
      const T* weights = reinterpret_cast<const T*>(args.weight.data) + int64_t{run.channel} * kWidth;
      FERRULE_UNROLL
      for (int i = 0; i < kWidth; ++i) held[i] = Held::load(simt, weights + i * kPack);
    }
    return held;
  }

  FERRULE_INLINE Window window_before(const Simt& simt, const ConvArgs::Run& run, const Sequence& sequence,
                                      int token) const {
    if (token == sequence.begin)
      return sequence.has_state ? load_taps<kWidth - 1>(simt, args.state, run, sequence.slot, sequence.accepted - 1)
                                : Window{};
    Window window;
    FERRULE_UNROLL
    for (int tap = 0; tap < kWidth - 1; ++tap) window[tap] = hold(simt, run, token - (kWidth - 1) + tap).values();
    return window;
  }

  FERRULE_INLINE void sum_taps(const Simt& simt, const ConvArgs::Run& run, const Sequence& sequence,
                               const TokenBlock& block, const Pack& bias) const {
    FERRULE_NO_UNROLL
    for (int token = block.begin; token < block.end; ++token) {
      Pack sums = bias;
      FERRULE_NO_UNROLL
      for (int tap = 0; tap < args.width; ++tap)
        sums = fused_sum(simt, load_taps<1>(simt, args.weight, run, 0, tap)[0],
                         input(simt, run, sequence, token - (args.width - 1) + tap), sums);
      store(simt, run, token, apply_activation(simt, args.activation, sums));
    }
  }

  static FERRULE_INLINE Pack fused_sum(const Simt& simt, const Pack& a, const Pack& b, Pack sums) {
    FERRULE_UNROLL
    for (int i = 0; i < kPack; ++i) sums[i] = simt.fma(a[i], b[i], sums[i]);
    return sums;
  }

  /// Tokens before the sequence come from its state.
  FERRULE_INLINE Pack input(const Simt& simt, const ConvArgs::Run& run, const Sequence& sequence, int token) const {
    if (token >= sequence.begin) return hold(simt, run, token).values();
    if (!sequence.has_state) return {};
    return load_taps<1>(simt, args.state, run, sequence.slot,
                        sequence.accepted - 1 + args.width - 1 + token - sequence.begin)[0];
  }

  FERRULE_INLINE void store(const Simt& simt, const ConvArgs::Run& run, int token, const Pack& values) const {
    store_pack<T>(simt, args.out.row(token), args.out.dtype, run.channel, values, run.count);
  }

  template <class S>
  static FERRULE_INLINE bool in_whole_packs(const Taps& taps, const ConvArgs::Run& run, const S* first) {
    return taps.channel_stride == 1 && run.count == kPack && is_aligned(first) && is_aligned(first + taps.tap_stride);
  }

  template <int kCount>
  static FERRULE_INLINE Array<Pack, kCount> load_taps(const Simt& simt, const Taps& taps, const ConvArgs::Run& run,
                                                      int64_t slot, int first) {
    Array<Pack, kCount> values;
    on_float_type(taps.dtype, [&]<class S>(S) FERRULE_INLINE_LAMBDA {
      const S* from = reinterpret_cast<const S*>(taps.data) + taps.index(slot, run.channel, first);
      if (in_whole_packs(taps, run, from)) {
        FERRULE_UNROLL
        for (int tap = 0; tap < kCount; ++tap)
          values[tap] = Stored<S, kPack>::load(simt, from + tap * taps.tap_stride).values();
        return;
      }
      FERRULE_UNROLL
      for (int i = 0; i < kCount * kPack; ++i)
        values[i % kCount][i / kCount] = to_float(from[taps.index(0, min_of(i / kCount, run.count - 1), i % kCount)]);
    });
    return values;
  }

  template <int kCount>
  FERRULE_INLINE void store_taps(const Simt& simt, const ConvArgs::Run& run, int64_t slot, int first,
                                 const Array<Pack, kCount>& values) const {
    const Taps& taps = args.state;
    on_float_type(taps.dtype, [&]<class S>(S) FERRULE_INLINE_LAMBDA {
      S* to = reinterpret_cast<S*>(taps.data) + taps.index(slot, run.channel, first);
      if (in_whole_packs(taps, run, to)) {
        FERRULE_UNROLL
        for (int tap = 0; tap < kCount; ++tap)
          Stored<S, kPack>::round(values[tap]).store(simt, to + tap * taps.tap_stride);
        return;
      }
      FERRULE_UNROLL
      for (int i = 0; i < kCount * kPack; ++i) {
        if (i / kCount < run.count)
          to[taps.index(0, i / kCount, i % kCount)] = round_to<S>(values[i % kCount][i / kCount]);
      }
    });
  }
};

template <class Simt, int kBatch>
Kernel conv_kernel(const ConvArgs& args) {
  constexpr int kUsualWidth = 4;
  if (args.width != kUsualWidth) return make_kernel<Conv<Simt, void, 0, 1>::run>("conv");
  const auto sliding = [&]<class T> {
    const bool is_step = args.pool.likely_longest() <= kBatch;
    return is_step ? make_kernel<Conv<Simt, T, kUsualWidth, 1>::run>("sliding_conv")
                   : make_kernel<Conv<Simt, T, kUsualWidth, std::is_void_v<T> ? 1 : kBatch>::run>("sliding_conv");
  };
  const Taps& weight = args.weight;
  if (args.activation != ActivationFn::kSilu || weight.tap_stride != 1 || weight.channel_stride != kUsualWidth)
    return sliding.template operator()<void>();
  const Rows weights = Rows::dense(weight.data, weight.dtype, 1, args.out.width * kUsualWidth);
  return visit_pack_type(args.out.dtype, {args.out, args.x[0].rows, args.x[1].rows, args.x[2].rows, weights}, sliding);
}

}  // namespace ferrule::simt
