// The gated delta rule: token by token for short sequences, and in chunks for the others.
#pragma once

#include "backends/cpu/deltanet/delta_chunks.h"
#include "backends/cpu/parallel.h"
#include "kernel/deltanet_host.h"

namespace ferrule::cpu {

template <class Simd>
class DeltaRule {
 public:
  /// Whether any sequence can be long enough for chunks, assuming that none is empty.
  static bool has_chunks(const DeltaRuleArgs& args) {
    return !args.pool.slot_a_token && args.pool.likely_longest() >= kLeastChunked;
  }

  static void run(const DeltaRuleArgs& args, const Queue& queue) {
    check_indices(args.pool);
    const TokenRuns& runs = args.pool.runs;
    const int rows = Strip::most_rows(args);
    const int strips = ceil_div(args.value_size(), rows);
    const int64_t strip_bytes = int64_t{4} * min_of(rows, args.value_size()) * args.key_size();
    const int64_t sequences = runs.count + (runs.start(runs.count) < runs.tokens ? 1 : 0);
    const int64_t cost = strip_bytes * max_of<int64_t>(runs.tokens / sequences, 1);
    // Heads are outermost, so that the threads share a long sequence among short ones.
    parallel_for(queue, sequences * args.heads * strips, cost, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t index = item % sequences;
        const auto first_row = static_cast<int>(item / sequences % strips * rows);
        compute({args, index, args.pool.sequence(index), static_cast<int>(item / sequences / strips), first_row,
                 min_of(rows, args.value_size() - first_row)});
      }
    });
  }

 private:
  using Strip = DeltaStrip<Simd>;
  using Values = Pair<Simd>;
  /// Transposing the state for the chunks' GEMMs costs as much as a few tokens.
  static constexpr int kLeastChunked = 12;

  static void compute(const Strip& strip) {
    const DeltaRuleArgs& args = strip.args;
    const Sequence& sequence = strip.sequence;
    if (sequence.skip != Skip::kNone) {
      const int bytes = size_of(args.out.dtype);
      for (int token = sequence.begin; token < sequence.end; ++token)
        memset(args.out.row(args.value_row(token, strip.head)) + strip.first_row * bytes, 0, strip.rows * bytes);
    } else if (sequence.length() >= kLeastChunked && !args.pool.slot_a_token) {
      DeltaChunks<Simd>(strip).run();
    } else if (sequence.length() == 1 && sequence.has_state && !args.pool.slot_a_token) {
      on_float_type(args.state.dtype, [&]<class S>(S) {
        step(strip, sequence.begin, [&](int row) FERRULE_INLINE_LAMBDA {
          return reinterpret_cast<S*>(args.state_row(sequence.slot, strip.head, strip.first_row + row));
        });
      });
    } else {
      recur(strip);
    }
  }

  static void recur(const Strip& strip) {
    alignas(kCacheLine) float state[Strip::kMostValues];
    const int pitch = Strip::padded_size(strip.args);
    const auto row_of = [&](int row) FERRULE_INLINE_LAMBDA { return state + row * pitch; };
    for (int row = 0; row < strip.rows; ++row) strip.load_state(row_of(row), row);
    for (int token = strip.sequence.begin; token < strip.sequence.end; ++token) {
      step(strip, token, row_of);
      const int64_t slot = strip.args.slot_after(strip.index, strip.sequence, token);
      for (int row = 0; slot >= 0 && row < strip.rows; ++row) strip.store_state(slot, row, row_of(row));
    }
  }

  template <class RowOf>
  static void step(const Strip& strip, int token, const RowOf& row_of) {
    strip.args.gates_channels() ? step<true>(strip, token, row_of) : step<false>(strip, token, row_of);
  }

  /// The result is d S q + u (k . q), so one pass over a row of S gives both S k and S q.
  template <bool kGatesChannels, class RowOf>
  static void step(const Strip& strip, int token, const RowOf& row_of) {
    constexpr int kRowsAhead = 12;
    alignas(kCacheLine) float key[DeltaRuleArgs::kMaxKeySize];
    alignas(kCacheLine) float query[DeltaRuleArgs::kMaxKeySize];
    alignas(kCacheLine) float decays[kGatesChannels ? DeltaRuleArgs::kMaxKeySize : 1];
    float values[Strip::kMostValues / 32];
    if constexpr (kGatesChannels) strip.load_decays(decays, token);
    strip.load_token(key, query, token);
    strip.load_values(values, token, 0, strip.rows);
    const auto gates = strip.gates(token);
    const int size = strip.args.key_size();
    const auto whole = [](const float* from) FERRULE_INLINE_LAMBDA { return Values::load(from, Values::kValues); };
    Values overlaps{};
    for (int i = 0; i < size; i += Values::kValues) overlaps = Values::fma(whole(key + i), whole(query + i), overlaps);
    const float overlap = overlaps.sum();

    for (int row = 0; row < strip.rows; ++row) {
      auto* state = row_of(row);
      Values by_key{};
      Values by_query{};
      for_each_pair<Simd>(0, size, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
        for (size_t line = 0; line < Values::kValues * sizeof(*state); line += kCacheLine)
          prefetch(state + i, kRowsAhead * size * sizeof(*state) + line);
        Values old = Values::load(state + i, count);
        if constexpr (kGatesChannels) old = old * whole(decays + i);
        by_key = Values::fma(old, whole(key + i), by_key);
        by_query = Values::fma(old, whole(query + i), by_query);
      });
      const float delta = gates.beta * (values[row] - gates.decay * by_key.sum());
      values[row] = gates.decay * by_query.sum() + delta * overlap;
      const Values deltas{Simd::splat(delta), Simd::splat(delta)};
      for_each_pair<Simd>(0, size, [&](int64_t i, int64_t count) FERRULE_INLINE_LAMBDA {
        const Values old = Values::load(state + i, count);
        Values::fma(deltas, whole(key + i), kGatesChannels ? old * whole(decays + i) : old * gates.decay)
            .store(state + i, count);
      });
    }
    strip.store_results(token, 0, strip.rows, values);
  }
};

}  // namespace ferrule::cpu
