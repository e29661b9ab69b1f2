// The gated delta rule (Yang et al., "Gated Delta Networks") in chunks of 32 tokens, on bf16 matrix tiles.
//
// With d(t) the decay from a chunk's start to token t, and S the state at that start, let r_t = v_t - d(t) S k_t. Then
//
//     o_t = d(t) S q_t + sum over j of r_j M[j, t]        S <- d(last) S + sum over j of r_j W[j]
//
// where [W | M] = beta (I + A)^-T [d(last, j) k_j | d(t, j) (q_t . k_j)], and A[t, j] = beta_t d(t, j) (k_t . k_j) for
// j < t. `SolveChunks` finds these for all chunks at once, and `ScanChunks` walks a sequence. The solve is in fp32:
// with similar keys, the terms of a rounded inverse would cancel.
//
// With a decay for each key channel (KDA), the d's move into the keys and queries: see kda_solve.h.
#pragma once

#include "backends/simt/primitives/search.h"
#include "backends/simt/primitives/tile.h"

namespace ferrule::simt {

struct DeltaChunks {
  static constexpr int kTokens = 32;
  static constexpr int kMaxKeySize = 128;
  static constexpr int kStripRows = 32;
  static constexpr int kSubGroups = 8;
  static constexpr int kKeyPitch = kMaxKeySize + kPack;
  /// This decay is 0 already, and a stronger one would swamp the running sum of the logarithms.
  static constexpr float kLeastLog2Decay = -150;

  /// Follows W and M in a token's row. It also pads the rows, so that they fall in different banks. For KDA, token t
  /// has d(last) of the channels from 4 t on instead.
  struct Factors {
    float of_key;  // d(t), with the norm.
    float of_query;
    float of_state;  // d(last).
    float unused;
  };

  DeltaRuleArgs args;
  BFloat16* solved;

  static bool suit(const DeltaRuleArgs& args, const Queue& queue) {
    // Beside empty sequences, one can be longer than is likely.
    const bool may_be_long = queue.is_batch_invariant && args.pool.draft < 0;
    return (may_be_long ? args.pool.runs.tokens : args.pool.likely_longest()) >= kTokens && !args.pool.slot_a_token &&
           args.q.dtype != DType::kFloat32 && args.key_size() % kTileSide == 0 && args.key_size() <= kMaxKeySize &&
           args.value_size() % kStripRows == 0 && args.q.aligned_to(16) && args.k.aligned_to(16) &&
           args.v.aligned_to(16);
  }

  FERRULE_HOST_INLINE int solved_pitch() const { return args.key_size() + kTokens + kPack; }
  FERRULE_HOST_INLINE int64_t count() const { return (args.pool.runs.block_count(kTokens) - 1) * args.heads; }
  FERRULE_HOST_INLINE int64_t solved_size() const { return count() * kTokens * solved_pitch(); }
  size_t scratch_bytes(bool copies_keys = false) const {
    const int64_t copies = copies_keys || args.gates_channels() ? count() * 2 * kTokens * args.key_size() : 0;
    return (solved_size() + copies) * sizeof(BFloat16);
  }
  /// For KDA: a chunk's keys, and then its queries, normalised and decayed from its start.
  FERRULE_HOST_INLINE BFloat16* decayed_of(int64_t block, int head) const {
    return solved + solved_size() + (block * args.heads + head) * 2 * kTokens * args.key_size();
  }
  FERRULE_INLINE BFloat16* solved_of(int64_t block, int head) const {
    return solved + (block * args.heads + head) * kTokens * solved_pitch();
  }
  static FERRULE_INLINE bool takes(const Sequence& sequence) {
    return sequence.skip == Skip::kNone && sequence.length() >= kTokens;
  }

  /// Tokens from `end` on get gates that leave the state as it is.
  template <class Simt>
  FERRULE_INLINE DeltaRuleArgs::Gates chunk_gates(const Simt& simt, int token, int end, int head) const {
    if (token >= end) return {};
    const DeltaRuleArgs::Gates gates = args.gates(simt, token, head);
    return {max_of(gates.log2_decay, float{kLeastLog2Decay}), gates.beta};
  }

  /// Starts to copy a chunk's keys, and then its queries, as bf16. Tokens from `end` on are zeros.
  template <class Simt>
  FERRULE_INLINE void load_keys(const Simt& simt, BFloat16* to, int first, int end, int head) const {
    constexpr int kRowLanes = 4;
    FERRULE_NO_UNROLL
    for (int row = simt.thread() / kRowLanes; row < 2 * kTokens; row += simt.threads() / kRowLanes) {
      const int token = first + row % kTokens;
      const int64_t index = args.key_row(min_of(token, end - 1), head);
      const Half* from = row < kTokens ? args.k.row<Half>(index) : args.q.row<Half>(index);
      FERRULE_NO_UNROLL
      for (int at = simt.thread() % kRowLanes * kPack; at < args.key_size(); at += kRowLanes * kPack) {
        BFloat16* place = to + row * kKeyPitch + at;
        if (token >= end) {
          simt.store16(place, Bytes16{});
        } else if (args.q.dtype == DType::kBFloat16) {
          simt.copy_async(place, from + at);
        } else {
          Stored<BFloat16, kPack>::round(Stored<Half, kPack>::load(simt, from + at).values()).store(simt, place);
        }
      }
    }
  }
};

}  // namespace ferrule::simt
