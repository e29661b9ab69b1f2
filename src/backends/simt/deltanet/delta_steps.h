// The gated delta rule in its recurrent form, token by token, for decode and short sequences. A team of 16 lanes keeps
// up to four rows of the state in registers.
#pragma once

#include "backends/simt/deltanet/delta_vectors.h"

namespace ferrule::simt {

template <class Simt, class Vectors, bool kGatesChannels>
struct DeltaSteps {
  static constexpr int kPacks = Vectors::kPacks;
  static constexpr int kTeamRows = Vectors::kTeamRows;
  static constexpr int kMaxThreads = kDeltaThreads;
  static constexpr int kCoreThreads = kPacks == 1 && !kGatesChannels ? 768 : 512;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr bool kNeedsRegisters = kPacks > 1;
  static constexpr int kTeam = kDeltaTeam;
  static constexpr int kGroupRows = kMaxThreads / kTeam * kTeamRows;
  using Vector = typename Vectors::Vector;

  DeltaRuleArgs args;
  int least_chunked;  // Sequences of this length or more go to the chunked kernels.

  static void launch(const DeltaRuleArgs& args, int least_chunked, const Queue& queue) {
    const int64_t groups = (args.pool.runs.count + 1) * args.heads * ceil_div(args.value_size(), kGroupRows);
    Simt::launch(queue, {groups, kMaxThreads}, DeltaSteps{args, least_chunked});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int strips = ceil_div(args.value_size(), kGroupRows);
    const int64_t index = divide(simt.group(), args.heads * strips);
    const auto place = static_cast<int>(simt.group() - index * args.heads * strips);
    const int head = place / strips;
    const int first_row = place % strips * kGroupRows + simt.thread() / kTeam * kTeamRows;
    const Guess guess = guess_for(simt, index, head, first_row);
    simt.await_earlier_kernels();
    const Sequence sequence = args.pool.sequence(index);
    if (sequence.skip != Skip::kNone) {
      FERRULE_NO_UNROLL
      for (int token = sequence.begin; token < sequence.end; ++token)
        store_result(simt, args.out.row(args.value_row(token, head)), first_row, sequence.filler());
    } else if (sequence.length() < least_chunked) {
      recur(simt, index, sequence, head, first_row, guess);
    }
  }

 private:
  struct TokenRows {
    const uint8_t *q, *k, *v, *g, *beta;
    uint8_t* out;
  };

  /// A decode step is bound by latency. So its addresses are worked out while the previous kernel runs.
  struct Guess {
    int token = -1;
    int64_t slot = -1;
    TokenRows rows{};
    uint8_t* state = nullptr;
  };

  static FERRULE_INLINE int member(const Simt& simt) { return simt.thread() % kTeam; }

  FERRULE_INLINE TokenRows rows_of(int token, int head) const {
    const int64_t key_row = args.key_row(token, head);
    const int64_t row = args.value_row(token, head);
    return {args.q.row(key_row), args.k.row(key_row), args.v.row(row),
            args.g.row(row),     args.beta.row(row),  args.out.row(row)};
  }

  FERRULE_INLINE Guess guess_for(const Simt& simt, int64_t index, int head, int first_row) const {
    constexpr int kFewSequences = 4;
    const TokenRuns& runs = args.pool.runs;
    if (!Vectors::kIsUsual || !Simt::kEarlyAccesses || runs.tokens != runs.count) return {};
    const int64_t slot = args.pool.likely_slot(index);
    if (slot < 0) return {};
    const Guess guess{static_cast<int>(index), slot, rows_of(static_cast<int>(index), head),
                      args.state_row(slot, head, first_row)};
    if (runs.count <= kFewSequences)
      simt.prefetch_line(guess.state + member(simt) / 4 * args.state.pitches[0] + member(simt) % 4 * 128);
    return guess;
  }

  /// KDA's decay for each of the lane's key channels. Those past the last repeat it.
  FERRULE_INLINE Vector channel_decays(const Simt& simt, const uint8_t* g_row, int head) const {
    const auto gather = [&](const uint8_t* row, DType dtype) FERRULE_INLINE_LAMBDA {
      Vector values;
      on_float_type(dtype, [&]<class T>(T) FERRULE_INLINE_LAMBDA {
        FERRULE_UNROLL
        for (int i = 0; i < kPacks * kPack; ++i)
          values[i / kPack][i % kPack] =
              to_float(reinterpret_cast<const T*>(row)[min_of(Vectors::channel(member(simt), i), args.key_size() - 1)]);
      });
      return values;
    };
    Vector decays = gather(g_row, args.g.dtype);
    const Vector biases = args.a_log.exists() ? gather(args.dt_bias.row(head), args.dt_bias.dtype) : Vector{};
    const float rate = args.a_log.exists() ? args.decay_rate(simt, head) : 0.0F;
    FERRULE_UNROLL
    for (int i = 0; i < kPacks * kPack; ++i) {
      float& g = decays[i / kPack][i % kPack];
      g = simt.exp2(args.a_log.exists() ? args.raw_log2_decay(simt, g + biases[i / kPack][i % kPack], rate)
                                        : g * kLog2E);
    }
    return decays;
  }

  /// Member i has the result of row i.
  FERRULE_INLINE void store_result(const Simt& simt, uint8_t* out, int first_row, float result) const {
    if (member(simt) < kTeamRows && first_row + member(simt) < args.value_size())
      store_float(out, args.out.dtype, first_row + member(simt), result);
  }

  FERRULE_INLINE Vector load(const Simt& simt, const Rows& rows, const uint8_t* row) const {
    return Vectors::template load<false>(simt, row, rows, member(simt));
  }

  static FERRULE_INLINE float dot(const Simt& simt, const Vector& a, const Vector& b) {
    float sum = 0;
    FERRULE_UNROLL
    for (int i = 0; i < kPacks * kPack; ++i) sum = simt.fma(a[i / kPack][i % kPack], b[i / kPack][i % kPack], sum);
    return sum_over_lanes(simt, sum, kTeam);
  }

  FERRULE_INLINE float norm_factor(const Simt& simt, const Vector& vector) const {
    return args.l2norm ? simt.rsqrt(dot(simt, vector, vector) + DeltaRuleArgs::kNormEps) : 1.0F;
  }

  /// Rows past the end take part in the shuffles, and touch no memory.
  FERRULE_INLINE void recur(const Simt& simt, int64_t index, const Sequence& sequence, int head, int first_row,
                            const Guess& guess) const {
    const int rows = Vectors::kIsUsual ? kTeamRows : args.value_size() - first_row;
    DType dtype = args.v.dtype;
    if constexpr (Vectors::kIsUsual) dtype = Vectors::kDType;
    const int64_t pitch = args.state.pitches[0];
    Vector state[kTeamRows] = {};
    uint8_t* const pooled = sequence.slot == guess.slot ? guess.state : args.state_row(sequence.slot, head, first_row);
    if (sequence.has_state && rows > 0) {
      FERRULE_UNROLL
      for (int row = 0; row < kTeamRows; ++row) {
        if (row < rows) state[row] = Vectors::template load<true>(simt, pooled + row * pitch, args.state, member(simt));
      }
    }
    TokenRows at = sequence.begin == guess.token ? guess.rows : rows_of(sequence.begin, head);
    FERRULE_NO_UNROLL
    for (int token = sequence.begin; true; at = rows_of(++token, head)) {
      const Vector key = load(simt, args.k, at.k);
      // Only `UsualVectors` leave the registers to load the query this early.
      const Vector early_query = Vectors::kIsUsual ? load(simt, args.q, at.q) : Vector{};
      float values[kTeamRows];
      FERRULE_UNROLL
      for (int row = 0; row < kTeamRows; ++row)
        values[row] = row < rows ? load_float(at.v, dtype, first_row + row) : 0.0F;
      const DeltaRuleArgs::Gates gates = args.gates(simt, at.g, at.beta, head);
      const float decay = kGatesChannels ? 1.0F : simt.exp2(gates.log2_decay);
      if constexpr (kGatesChannels) {
        const Vector decays = channel_decays(simt, at.g, head);
        FERRULE_UNROLL
        for (int i = 0; i < kTeamRows * kPacks; ++i)
          state[i / kPacks][i % kPacks] = state[i / kPacks][i % kPacks] * decays[i % kPacks];
      }
      const float key_factor = norm_factor(simt, key);
      FERRULE_UNROLL
      for (int row = 0; row < kTeamRows; ++row) {
        const float delta = gates.beta * (values[row] - dot(simt, state[row], key) * key_factor * decay) * key_factor;
        FERRULE_UNROLL
        for (int i = 0; i < kPacks * kPack; ++i) {
          float& element = state[row][i / kPack][i % kPack];
          element = simt.fma(delta, key[i / kPack][i % kPack], element * decay);
        }
      }
      const auto store_state = [&]() FERRULE_INLINE_LAMBDA {
        if (const int64_t slot = args.slot_after(index, sequence, token); slot >= 0 && rows > 0) {
          uint8_t* first = slot == sequence.slot ? pooled : args.state_row(slot, head, first_row);
          FERRULE_UNROLL
          for (int row = 0; row < kTeamRows; ++row) {
            if (row < rows) Vectors::store(simt, first + row * pitch, args.state, member(simt), state[row]);
          }
        }
      };
      if constexpr (Simt::kEarlyAccesses) store_state();
      const Vector query = Vectors::kIsUsual ? early_query : load(simt, args.q, at.q);
      float result = 0;
      FERRULE_UNROLL
      for (int row = 0; row < kTeamRows; ++row) {
        const float sum = dot(simt, state[row], query);
        result = member(simt) == row ? sum : result;
      }
      store_result(simt, at.out, first_row, result * norm_factor(simt, query) * args.scale);
      if constexpr (!Simt::kEarlyAccesses) store_state();
      if (token + 1 == sequence.end) return;
    }
  }
};

}  // namespace ferrule::simt
