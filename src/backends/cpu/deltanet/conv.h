// Gated DeltaNet's depthwise causal convolution. Channels lie across the lanes, and a thread slides a window over a
// block of 128 tokens, for a run of channels.
#pragma once

#include "backends/cpu/norm/activation.h"
#include "kernel/deltanet_host.h"

namespace ferrule::cpu {

/// `kWidth` is the convolution's width, or 0 for any width.
template <class Simd, class T, int kWidth>
class Conv {
 public:
  static void run(const ConvArgs& args, const Queue& queue) {
    check_indices(args.pool);
    const TokenRuns& runs = args.pool.runs;
    const int64_t blocks = runs.block_count(kBlockTokens);
    const int channel_runs = args.run_count(kChannels);
    // Few tokens are shared out by channel alone, so that each weight is converted and transposed only once.
    const int64_t share = runs.tokens <= 8 * runs.count ? blocks : 1;
    const int64_t shares = ceil_div(blocks, share);
    const int64_t cost = (runs.tokens + runs.count * args.width) / shares * kChannels * 16;
    parallel_for(queue, shares * channel_runs, cost, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t first = item / channel_runs * share;
        Conv(args, args.run(static_cast<int>(item % channel_runs), kChannels)).convolve_blocks(first, first + share);
      }
    });
  }

 private:
  static constexpr int kChannels = kWidth == 0 ? 256 : 1024;
  static constexpr int kBlockTokens = 128;
  static constexpr int kMostTaps = kWidth == 0 ? ConvArgs::kMaxWidth : kWidth;
  using Values = Pair<Simd>;
  using Row = Array<float, kChannels>;

  Conv(const ConvArgs& args, const ConvArgs::Run& run) : args_(args), run_(run) {}

  int width() const { return kWidth == 0 ? args_.width : kWidth; }
  const T* x(int token) const { return reinterpret_cast<const T*>(run_.x(token)); }

  void convolve_blocks(int64_t first, int64_t last) {
    const TokenRuns& runs = args_.pool.runs;
    int64_t index = sequence_of_block(runs, first, kBlockTokens);
    bool has_weights = false;
    for (; index <= runs.count && runs.first_block(index, kBlockTokens) < last; ++index) {
      const Sequence sequence = args_.pool.sequence(index);
      const auto token_of = [&](int64_t block) {
        const int64_t before = max_of<int64_t>(block - runs.first_block(index, kBlockTokens), 0);
        return static_cast<int>(min_of<int64_t>(sequence.begin + before * kBlockTokens, sequence.end));
      };
      const int begin = token_of(first);
      const int end = token_of(last);
      if (sequence.skip != Skip::kNone) {
        for (int token = begin; token < end; ++token)
          memset(args_.out.row<T>(token) + run_.channel, 0, run_.count * sizeof(T));
      } else if (begin < end) {
        if (!std::exchange(has_weights, true)) load_weights();
        convolve(sequence, begin, end);
      }
    }
  }

  void load_weights() {
    gather(weights_, args_.weight, 0, 0, width());
    if (args_.bias.exists()) gather(&bias_, {args_.bias.data, 0, 1, 0, args_.bias.dtype}, 0, 0, 1);
  }

  /// A sequence's first block holds every token that reads the state, so that block alone can safely write the state.
  void convolve(const Sequence& sequence, int begin, int end) {
    const int history = width() - 1;
    if (begin > sequence.begin) {
      for (int tap = 0; tap < history; ++tap) load(window_[tap], x(begin - history + tap), 1);
    } else if (sequence.has_state) {
      gather(window_, args_.state, sequence.slot, sequence.accepted - 1, history);
    } else {
      memset(window_, 0, history * sizeof(Row));
    }
    if (begin == sequence.begin) save_state(sequence);
    for (int token = begin, oldest = 0; token < end; ++token, oldest = oldest + 1 < width() ? oldest + 1 : 0)
      step(token, oldest, token + 2 < end ? x(token + 2) : x(token));
  }

  /// The window is a ring, in which the new token takes the place before the oldest.
  FERRULE_INLINE void step(int token, int oldest, const T* later) {
    float* taps[kMostTaps];
    for (int tap = 0; tap < width(); ++tap) taps[tap] = window_[(oldest + tap) % width()].items;
    const T* from = x(token);
    T* out = args_.out.row<T>(token) + run_.channel;
    const bool has_bias = args_.bias.exists();
    const ActivationFn activation = args_.activation;
    for_each_pair<Simd>(0, run_.count, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
      const auto whole = [&](const float* row) FERRULE_INLINE_LAMBDA { return Values::load(row + i, Values::kValues); };
      prefetch(later + i);
      Values::load(from + i, count).store(taps[width() - 1] + i, Values::kValues);
      Values sums = has_bias ? whole(bias_.items) : Values{};
      for (int tap = 0; tap < width(); ++tap) sums = Values::fma(whole(taps[tap]), whole(weights_[tap].items), sums);
      apply_activation(activation, sums).store(out + i, count);
    });
  }

  void save_state(const Sequence& sequence) {
    const int kept = args_.kept(sequence);
    for (int tap = 0; tap < kept; ++tap) {
      const int token = sequence.end - kept + tap;
      on_float_type(args_.state.dtype, [&]<class S>(S) {
        S* to = reinterpret_cast<S*>(args_.state.data) + args_.state.index(sequence.slot, run_.channel, tap);
        if (token >= sequence.begin) return scatter(to, x(token));
        scatter(to, window_[width() - 1 + token - sequence.begin].items);
      });
    }
  }

  template <class S, class From>
  void scatter(S* to, const From* from) const {
    const int64_t stride = args_.state.channel_stride;
    const int count = run_.count;
    if (stride == 1) return convert<Simd>(to, from, count);
    S adjacent[kChannels];
    convert<Simd>(adjacent, from, count);
    for (int i = 0; i < count; ++i) to[i * stride] = adjacent[i];
  }

  void gather(Row* rows, const Taps& taps, int64_t slot, int first_tap, int count) const {
    on_float_type(taps.dtype, [&]<class S>(S) {
      const S* from = reinterpret_cast<const S*>(taps.data) + taps.index(slot, run_.channel, first_tap);
      for (int tap = 0; tap < count; ++tap) load(rows[tap], from + tap * taps.tap_stride, taps.channel_stride);
    });
  }

  /// Zeros fill the last pair.
  template <class S>
  void load(Row& row, const S* from, int64_t stride) const {
    const int count = run_.count;
    S adjacent[kChannels];
    for (int i = 0; stride != 1 && i < count; ++i) adjacent[i] = from[i * stride];
    if (stride != 1) from = adjacent;
    for_each_pair<Simd>(0, count, [&](int64_t i, int64_t some) FERRULE_INLINE_LAMBDA {
      Values::load(from + i, some).store(row.items + i, Values::kValues);
    });
  }

  const ConvArgs& args_;
  const ConvArgs::Run run_;
  alignas(kCacheLine) Row weights_[kMostTaps];
  Row window_[kMostTaps];
  Row bias_;
};

}  // namespace ferrule::cpu
