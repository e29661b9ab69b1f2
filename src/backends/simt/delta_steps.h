// The delta rule token by token. A team of lanes keeps a few rows of the state in registers.
#pragma once

#include "backends/simt/teams.h"

namespace ferrule::simt {

/// A lane has `kPacks` packs of each of its rows.
template <class Simt, int kPacks>
struct DeltaSteps {
  static constexpr int kMaxThreads = 128;
  static constexpr bool kStartsEarly = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr bool kNeedsRegisters = kPacks > 1;
  static constexpr int kTeam = 16;
  static constexpr int kKeySize = kTeam * kPacks * kPack;
  static constexpr int kTeamRows = kPacks == 1 ? 4 : 1;
  static constexpr int kGroupRows = kMaxThreads / kTeam * kTeamRows;
  using Vector = Array<Pack, kPacks>;

  DeltaRuleArgs args;
  int least_chunked;  // Sequences of this length or more are another kernel's.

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

  FERRULE_INLINE Vector load(const Simt& simt, const uint8_t* row, DType dtype) const {
    Vector vector;
    FERRULE_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const int first = (i * kTeam + member(simt)) * kPack;
      vector[i] = load_floats<kPack>(simt, row, dtype, first, args.key_size() - first);
    }
    return vector;
  }

  FERRULE_INLINE void store(const Simt& simt, uint8_t* row, const Vector& vector) const {
    FERRULE_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const int first = (i * kTeam + member(simt)) * kPack;
      store_floats(simt, row, args.state.dtype, first, vector[i], args.key_size() - first);
    }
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
    const int rows = args.value_size() - first_row;
    Vector state[kTeamRows];
    FERRULE_UNROLL
    for (int row = 0; row < kTeamRows; ++row)
      state[row] = sequence.has_state && row < rows
                       ? load(simt, args.state_row(sequence.slot, head, first_row + row), args.state.dtype)
                       : Vector{};
    FERRULE_NO_UNROLL
    for (int token = sequence.begin; token < sequence.end; ++token) {
      const Vector key = load(simt, args.k.row(args.key_row(token, head)), args.k.dtype);
      const uint8_t* values = args.v.row(args.value_row(token, head));
      const DeltaRuleArgs::Gates gates = args.gates(simt, token, head);
      const float decay = simt.exp2(gates.log2_decay);
      const float key_factor = norm_factor(simt, key);
      FERRULE_UNROLL
      for (int row = 0; row < kTeamRows; ++row) {
        const float value = row < rows ? load_float(values, args.v.dtype, first_row + row) : 0.0F;
        const float delta = gates.beta * (value - dot(simt, state[row], key) * key_factor * decay) * key_factor;
        FERRULE_UNROLL
        for (int i = 0; i < kPacks * kPack; ++i) {
          float& element = state[row][i / kPack][i % kPack];
          element = simt.fma(delta, key[i / kPack][i % kPack], element * decay);
        }
      }
      const Vector query = load(simt, args.q.row(args.key_row(token, head)), args.q.dtype);
      float result = 0;
      FERRULE_UNROLL
      for (int row = 0; row < kTeamRows; ++row) {
        const float sum = dot(simt, state[row], query);
        result = member(simt) == row ? sum : result;
      }
      store_result(simt, token, head, first_row, result * norm_factor(simt, query) * args.scale);
      const int64_t slot = args.slot_after(index, sequence, token);
      FERRULE_UNROLL
      for (int row = 0; row < kTeamRows; ++row) {
        if (slot >= 0 && row < rows) store(simt, args.state_row(slot, head, first_row + row), state[row]);
      }
    }
  }
};

}  // namespace ferrule::simt
