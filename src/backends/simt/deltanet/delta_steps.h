// The gated delta rule in its recurrent form, token by token, for decode and short sequences. A team of 16 lanes keeps
// up to four rows of the state in registers.
#pragma once

#include "backends/simt/deltanet/delta_vectors.h"

namespace ferrule::simt {

template <class Simt, class Vectors>
struct DeltaSteps {
  static constexpr int kPacks = Vectors::kPacks;
  static constexpr int kTeamRows = Vectors::kTeamRows;
  static constexpr int kMaxThreads = kDeltaThreads;
  static constexpr int kCoreThreads = kPacks == 1 ? 768 : 512;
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
    simt.await_earlier_kernels();
    const Sequence sequence = args.pool.sequence(index);
    if (sequence.skip != Skip::kNone) {
      FERRULE_NO_UNROLL
      for (int token = sequence.begin; token < sequence.end; ++token)
        store_result(simt, token, head, first_row, sequence.filler());
    } else if (sequence.length() < least_chunked) {
      recur(simt, index, sequence, head, first_row);
    }
  }

 private:
  static FERRULE_INLINE int member(const Simt& simt) { return simt.thread() % kTeam; }

  /// Member i has the result of row i.
  FERRULE_INLINE void store_result(const Simt& simt, int token, int head, int first_row, float result) const {
    if (member(simt) < kTeamRows && first_row + member(simt) < args.value_size())
      store_float(args.out.row(args.value_row(token, head)), args.out.dtype, first_row + member(simt), result);
  }

  FERRULE_INLINE Vector load(const Simt& simt, const Rows& rows, int token, int head) const {
    return Vectors::template load<false>(simt, rows.row(args.key_row(token, head)), rows, member(simt));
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
  FERRULE_INLINE void recur(const Simt& simt, int64_t index, const Sequence& sequence, int head, int first_row) const {
    const int rows = Vectors::kIsUsual ? kTeamRows : args.value_size() - first_row;
    const DType dtype = Vectors::kIsUsual ? DType::kBFloat16 : args.v.dtype;
    const int64_t pitch = args.state.pitches[0];
    Vector state[kTeamRows] = {};
    if (sequence.has_state && rows > 0) {
      const uint8_t* first = args.state_row(sequence.slot, head, first_row);
      FERRULE_UNROLL
      for (int row = 0; row < kTeamRows; ++row) {
        if (row < rows) state[row] = Vectors::template load<true>(simt, first + row * pitch, args.state, member(simt));
      }
    }
    FERRULE_NO_UNROLL
    for (int token = sequence.begin; token < sequence.end; ++token) {
      const Vector key = load(simt, args.k, token, head);
      // Only `UsualVectors` leave the registers to load the query this early.
      const Vector early_query = Vectors::kIsUsual ? load(simt, args.q, token, head) : Vector{};
      const uint8_t* value_row = args.v.row(args.value_row(token, head));
      float values[kTeamRows];
      FERRULE_UNROLL
      for (int row = 0; row < kTeamRows; ++row)
        values[row] = row < rows ? load_float(value_row, dtype, first_row + row) : 0.0F;
      const DeltaRuleArgs::Gates gates = args.gates(simt, token, head);
      const float decay = simt.exp2(gates.log2_decay);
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
          uint8_t* first = args.state_row(slot, head, first_row);
          FERRULE_UNROLL
          for (int row = 0; row < kTeamRows; ++row) {
            if (row < rows) Vectors::store(simt, first + row * pitch, args.state, member(simt), state[row]);
          }
        }
      };
      if constexpr (Simt::kEarlyAccesses) store_state();
      const Vector query = Vectors::kIsUsual ? early_query : load(simt, args.q, token, head);
      float result = 0;
      FERRULE_UNROLL
      for (int row = 0; row < kTeamRows; ++row) {
        const float sum = dot(simt, state[row], query);
        result = member(simt) == row ? sum : result;
      }
      store_result(simt, token, head, first_row, result * norm_factor(simt, query) * args.scale);
      if constexpr (!Simt::kEarlyAccesses) store_state();
    }
  }
};

}  // namespace ferrule::simt
