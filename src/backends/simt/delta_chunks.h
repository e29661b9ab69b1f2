// The delta rule in chunks of tokens, on bf16 tiles.
//
// With d(t) the decay from a chunk's start to token t, and S the state at that start, let r_t = v_t - d(t) S k_t. Then
//
//     o_t = d(t) S q_t + sum over j of r_j M[j, t]        S <- d(last) S + sum over j of r_j W[j]
//
// where [W | M] = beta (I + A)^-T [d(last, j) k_j | d(t, j) (q_t . k_j)], and A[t, j] = beta_t d(t, j) (k_t . k_j) for
// j < t. `SolveChunks` finds these for all chunks at once, and `ScanChunks` walks a sequence. The solve is in fp32:
// with similar keys, the terms of a rounded inverse would cancel.
#pragma once

#include "backends/simt/search.h"
#include "backends/simt/tile.h"

namespace ferrule::simt {

struct DeltaChunks {
  static constexpr int kTokens = 32;
  static constexpr int kMaxKeySize = 128;
  static constexpr int kStripRows = 32;
  static constexpr int kSubGroups = 8;
  static constexpr int kKeyPitch = kMaxKeySize + kPack;

  /// Ends a token's row of [W | M], which also keeps the rows out of each other's banks.
  struct Factors {
    float of_key;  // d(t), with the norm.
    float of_query;
    float of_state;  // d(last).
    float unused;
  };

  DeltaRuleArgs args;
  BFloat16* solved;

  static bool suit(const DeltaRuleArgs& args) {
    return args.pool.likely_longest() >= kTokens && !args.pool.slot_a_token && args.q.dtype != DType::kFloat32 &&
           args.key_size() % kTileSide == 0 && args.key_size() <= kMaxKeySize && args.value_size() % kStripRows == 0 &&
           args.q.aligned_to(16) && args.k.aligned_to(16) && args.v.aligned_to(16);
  }

  FERRULE_HOST_INLINE int solved_pitch() const { return args.key_size() + kTokens + kPack; }
  int64_t count() const { return (args.pool.runs.block_count(kTokens) - 1) * args.heads; }
  size_t scratch_bytes() const { return count() * kTokens * solved_pitch() * sizeof(BFloat16); }
  FERRULE_INLINE BFloat16* solved_of(int64_t block, int head) const {
    return solved + (block * args.heads + head) * kTokens * solved_pitch();
  }
  static FERRULE_INLINE bool takes(const Sequence& sequence) {
    return sequence.skip == Skip::kNone && sequence.length() >= kTokens;
  }

  /// Tokens from `end` on change nothing.
  template <class Simt>
  FERRULE_INLINE DeltaRuleArgs::Gates chunk_gates(const Simt& simt, int token, int end, int head) const {
    if (token >= end) return {};
    const DeltaRuleArgs::Gates gates = args.gates(simt, token, head);
    // This decay is 0 already, and a stronger one would swamp the sums.
    return {max_of(gates.log2_decay, -150.0F), gates.beta};
  }

  /// Starts to bring a chunk's keys, and then its queries, as bf16. Tokens from `end` on are zeros.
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

/// A work-group has one head of one chunk.
template <class Simt, class Tile>
struct SolveChunks : DeltaChunks {
  static constexpr int kMaxThreads = kSubGroups * Simt::kLanes;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kPitch = kTokens + 4;

  struct Local {
    float overlaps[2 * kTokens * kPitch];  // A, and then the like for the queries.
    float room[kSubGroups * kTileRoom];
    float log2_decays[kTokens];
    float from_start[kTokens];  // Their sums.
    float betas[kTokens];
    float norms[2 * kTokens];
    BFloat16 keys[2 * kTokens * kKeyPitch];
  };

  static void launch(const DeltaChunks& chunks, const Queue& queue) {
    Simt::launch(queue, {chunks.count(), kMaxThreads, sizeof(Local)}, SolveChunks{chunks});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t number = divide(simt.group(), args.heads);
    const auto head = static_cast<int>(simt.group() - number * args.heads);
    const TokenBlock block = find_block(simt, args.pool.runs, number, kTokens);
    if (block.begin >= block.end || !takes(args.pool.sequence(block.sequence))) return;
    Local& local = *reinterpret_cast<Local*>(simt.local());
    load_keys(simt, local.keys, block.begin, block.end, head);
    if (const int t = simt.thread(); t < kTokens) {
      const DeltaRuleArgs::Gates gates = chunk_gates(simt, block.begin + t, block.end, head);
      local.log2_decays[t] = gates.log2_decay;
      local.betas[t] = gates.beta;
    }
    settle(simt);
    sum_tokens(simt, local);
    simt.barrier();
    multiply(simt, local);
    simt.barrier();
    FERRULE_NO_UNROLL
    for (int column = simt.thread(); column < args.key_size() + kTokens; column += kMaxThreads)
      solve(simt, local, column, block.end - block.begin, solved_of(number, head));
    if (const int t = simt.thread(); t < kTokens) {
      const float decay = simt.exp2(local.from_start[t]);
      const Factors factors{decay * local.norms[t], decay * local.norms[kTokens + t],
                            simt.exp2(local.from_start[kTokens - 1]), 0};
      simt.store16(solved_of(number, head) + (t + 1) * solved_pitch() - kPack, bit_cast<Bytes16>(factors));
    }
  }

 private:
  FERRULE_INLINE void sum_tokens(const Simt& simt, Local& local) const {
    const int row = simt.thread();
    if (row >= 2 * kTokens) return;
    float squares = DeltaRuleArgs::kNormEps;
    FERRULE_NO_UNROLL
    for (int at = 0; args.l2norm && at < args.key_size(); at += kPack) {
      const auto pack = Stored<BFloat16, kPack>::load(simt, local.keys + row * kKeyPitch + at);
      FERRULE_UNROLL
      for (int i = 0; i < kPack; ++i) squares = simt.fma(pack[i], pack[i], squares);
    }
    local.norms[row] = (args.l2norm ? simt.rsqrt(squares) : 1.0F) * (row < kTokens ? 1.0F : args.scale);
    if (row >= kTokens) return;
    float sum = 0;
    for (int t = 0; t <= row; ++t) sum += local.log2_decays[t];
    local.from_start[row] = sum;
  }

  FERRULE_INLINE void multiply(const Simt& simt, Local& local) const {
    const int top = simt.sub_group() / 2 * kTileSide;
    const int left = simt.sub_group() % 2 * kTileSide;
    Tile tile(simt);
    tile.template add<true>(simt, {local.keys + top * kKeyPitch, kKeyPitch, kTileSide},
                            {local.keys + left * kKeyPitch, kKeyPitch, kTileSide}, args.key_size() / kTileSide,
                            {local.room + simt.sub_group() * kTileRoom, kTileSide});
    tile.for_each(simt, [&](float& sum, int row, int column) FERRULE_INLINE_LAMBDA {
      const int t = (top + row) % kTokens;
      const int j = left + column;
      const float factor =
          simt.exp2(local.from_start[t] - local.from_start[min_of(j, t)]) * (top < kTokens ? local.betas[t] : 1.0F);
      local.overlaps[(top + row) * kPitch + j] = j <= t ? sum * local.norms[top + row] * local.norms[j] * factor : 0.0F;
    });
  }

  FERRULE_INLINE void solve(const Simt& simt, const Local& local, int column, int count, BFloat16* to) const {
    float unknowns[kTokens];
    FERRULE_UNROLL
    for (int j = 0; j < kTokens; ++j) {
      unknowns[j] = column >= args.key_size() ? local.overlaps[(kTokens + column - args.key_size()) * kPitch + j]
                                              : to_float(local.keys[j * kKeyPitch + column]) * local.norms[j] *
                                                    simt.exp2(local.from_start[kTokens - 1] - local.from_start[j]);
    }
    FERRULE_UNROLL
    for (int t = kTokens - 1; t >= 0; --t) {
      FERRULE_UNROLL
      for (int first = 0; first < kTokens; first += 4) {
        // The branch also keeps a compiler from loading all rows at once.
        if (first >= t || t >= count) continue;
        const auto row = Stored<float, 4>::load(simt, local.overlaps + t * kPitch + first);
        FERRULE_UNROLL
        for (int i = 0; i < 4; ++i) {
          if (first + i < t) unknowns[first + i] = simt.fma(-row[i], unknowns[t], unknowns[first + i]);
        }
      }
      to[t * solved_pitch() + column] = round_to<BFloat16>(unknowns[t] * local.betas[t]);
    }
  }
};

/// A work-group has some rows of one head's state, in its tiles, which have those rows too. Half of the sub-groups
/// multiply the keys, and the others the queries.
template <class Simt, class Tile>
struct ScanChunks : DeltaChunks {
  static constexpr int kMaxThreads = kSubGroups * Simt::kLanes;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kPitch = kTokens + kPack;
  static constexpr int kStateTiles = kStripRows * kMaxKeySize / (kSubGroups * kTileSide * kTileSide);
  static_assert(kStripRows == kTokens && kStateTiles == 2);

  struct Stage {
    BFloat16 keys[2 * kTokens * kKeyPitch];
    BFloat16 solved[kTokens * (kMaxKeySize + kTokens + kPack)];
    uint16_t values[kTokens * kPitch];
  };

  struct Local {
    float room[kSubGroups * kTileRoom];
    BFloat16 state[kStripRows * kKeyPitch];
    BFloat16 residuals[kStripRows * kPitch];
  };

  struct Strip {
    Sequence sequence;
    int head;
    int first_row;
    int64_t first_block;
  };

  int stages;  // With two, a chunk arrives while the one before it is multiplied.

  static constexpr int local_bytes(int stages) { return static_cast<int>(sizeof(Local) + stages * sizeof(Stage)); }

  static void launch(const DeltaChunks& chunks, const Queue& queue) {
    const DeltaRuleArgs& args = chunks.args;
    const int stages = local_bytes(2) <= Simt::limits(queue).local_bytes ? 2 : 1;
    const int64_t groups = args.pool.runs.count * args.heads * (args.value_size() / kStripRows);
    Simt::launch(queue, {groups, kMaxThreads, local_bytes(stages)}, ScanChunks{chunks, stages});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int strips = args.value_size() / kStripRows;
    const int64_t index = divide(simt.group(), args.heads * strips);
    const auto place = static_cast<int>(simt.group() - index * args.heads * strips);
    const Strip strip{args.pool.sequence(index), place / strips, place % strips * kStripRows,
                      args.pool.runs.first_block(index, kTokens)};
    if (!takes(strip.sequence)) return;
    Local& local = *reinterpret_cast<Local*>(simt.local());
    auto* ring = reinterpret_cast<Stage*>(&local + 1);
    Tile state[] = {Tile(simt), Tile(simt)};
    if (strip.sequence.has_state) load_state(simt, state, strip, reinterpret_cast<float*>(ring));
    const int chunks = ceil_div(strip.sequence.length(), kTokens);
    FERRULE_NO_UNROLL
    for (int chunk = 1 - stages; chunk < chunks; ++chunk) {
      const int ahead = chunk + stages - 1;
      if (ahead < chunks) load(simt, ring[ahead & (stages - 1)], strip, ahead);
      simt.commit_copies();
      if (chunk < 0) continue;
      for_each_of_state(simt, state, [&](float& sum, int row, int column) FERRULE_INLINE_LAMBDA {
        local.state[row * kKeyPitch + column] = round_to<BFloat16>(sum);
      });
      stages == 2 ? simt.template await_copies<1>() : simt.template await_copies<0>();
      simt.barrier();
      advance(simt, local, ring[chunk & (stages - 1)], state, strip, strip.sequence.begin + chunk * kTokens);
      simt.barrier();
    }
    store_state(simt, state, strip, reinterpret_cast<float*>(ring));
  }

 private:
  static FERRULE_INLINE int top(const Simt& simt) { return simt.sub_group() % 2 * kTileSide; }
  static FERRULE_INLINE int state_column(const Simt& simt, int tile) {
    return (simt.sub_group() / 2 + tile * kSubGroups / 2) * kTileSide;
  }

  template <class Visit>
  FERRULE_INLINE void for_each_of_state(const Simt& simt, Tile* state, const Visit& visit) const {
    FERRULE_UNROLL
    for (int i = 0; i < kStateTiles; ++i) {
      if (state_column(simt, i) >= args.key_size()) continue;
      state[i].for_each(simt, [&](float& sum, int row, int column) FERRULE_INLINE_LAMBDA {
        visit(sum, top(simt) + row, state_column(simt, i) + column);
      });
    }
  }

  /// Calls `visit(place, row, column)` for the thread's packs of the state, which passes through a stage's memory.
  template <class Visit>
  FERRULE_INLINE void for_each_pack(const Simt& simt, const Strip& strip, float* staged, const Visit& visit) const {
    static_assert(kStripRows * kKeyPitch * sizeof(float) <= sizeof(Stage));
    FERRULE_NO_UNROLL
    for (int at = simt.thread() * kPack; at < kStripRows * kMaxKeySize; at += kMaxThreads * kPack) {
      const int row = at / kMaxKeySize;
      if (const int column = at % kMaxKeySize; column < args.key_size())
        visit(staged + row * kKeyPitch + column, args.state_row(strip.sequence.slot, strip.head, strip.first_row + row),
              column);
    }
  }

  FERRULE_INLINE void load_state(const Simt& simt, Tile* state, const Strip& strip, float* staged) const {
    for_each_pack(simt, strip, staged, [&](float* place, const uint8_t* row, int column) FERRULE_INLINE_LAMBDA {
      Stored<float, kPack>::round(load_floats<kPack>(simt, row, args.state.dtype, column, kPack)).store(simt, place);
    });
    simt.barrier();
    for_each_of_state(simt, state, [&](float& sum, int row, int column) FERRULE_INLINE_LAMBDA {
      sum = staged[row * kKeyPitch + column];
    });
    simt.barrier();
  }

  FERRULE_INLINE void store_state(const Simt& simt, Tile* state, const Strip& strip, float* staged) const {
    for_each_of_state(simt, state, [&](float& sum, int row, int column) FERRULE_INLINE_LAMBDA {
      staged[row * kKeyPitch + column] = sum;
    });
    simt.barrier();
    for_each_pack(simt, strip, staged, [&](const float* place, uint8_t* row, int column) FERRULE_INLINE_LAMBDA {
      store_floats(simt, row, args.state.dtype, column, Stored<float, kPack>::load(simt, place).values(), kPack);
    });
  }

  FERRULE_INLINE void load(const Simt& simt, Stage& stage, const Strip& strip, int chunk) const {
    const int first = strip.sequence.begin + chunk * kTokens;
    load_keys(simt, stage.keys, first, strip.sequence.end, strip.head);
    const BFloat16* from = solved_of(strip.first_block + chunk, strip.head);
    FERRULE_NO_UNROLL
    for (int at = simt.thread() * kPack; at < kTokens * solved_pitch(); at += kMaxThreads * kPack)
      simt.copy_async(stage.solved + at, from + at);
    FERRULE_NO_UNROLL
    for (int at = simt.thread() * kPack; at < kTokens * kStripRows; at += kMaxThreads * kPack) {
      const int token = min_of(first + at / kStripRows, strip.sequence.end - 1);
      simt.copy_async(stage.values + at / kStripRows * kPitch + at % kStripRows,
                      args.v.row<uint16_t>(args.value_row(token, strip.head)) + strip.first_row + at % kStripRows);
    }
  }

  FERRULE_INLINE void advance(const Simt& simt, Local& local, Stage& stage, Tile* state, const Strip& strip,
                              int first) const {
    const int vector = simt.sub_group() / 2 * kTileSide;
    const bool has_keys = vector < kTokens;
    const int left = vector % kTokens;
    const LocalTiles<float> room{local.room + simt.sub_group() * kTileRoom, kTileSide};
    const auto factors = [&](int t) FERRULE_INLINE_LAMBDA {
      return reinterpret_cast<const Factors*>(stage.solved + (t + 1) * solved_pitch() - kPack);
    };
    const auto add_residuals = [&](Tile& tile, int column) FERRULE_INLINE_LAMBDA {
      tile.template add<false>(simt, {local.residuals + top(simt) * kPitch, kPitch, kTileSide},
                               {stage.solved + column, solved_pitch(), kTileSide * solved_pitch()}, kTokens / kTileSide,
                               room);
    };

    Tile tile(simt);
    tile.template add<true>(simt, {local.state + top(simt) * kKeyPitch, kKeyPitch, kTileSide},
                            {stage.keys + vector * kKeyPitch, kKeyPitch, kTileSide}, args.key_size() / kTileSide, room);
    tile.for_each(simt, [&](float& sum, int row, int column) FERRULE_INLINE_LAMBDA {
      const int t = left + column;
      if (!has_keys) return void(sum *= factors(t)->of_query);
      const float value = load_float(stage.values, args.v.dtype, t * kPitch + top(simt) + row);
      local.residuals[(top(simt) + row) * kPitch + t] = round_to<BFloat16>(value - sum * factors(t)->of_key);
    });
    simt.barrier();

    const float decay = factors(0)->of_state;
    for_each_of_state(simt, state,
                      [&](float& sum, int /*row*/, int /*column*/) FERRULE_INLINE_LAMBDA { sum *= decay; });
    FERRULE_UNROLL
    for (int i = 0; i < kStateTiles; ++i) {
      if (state_column(simt, i) < args.key_size()) add_residuals(state[i], state_column(simt, i));
    }
    if (has_keys) return;
    add_residuals(tile, args.key_size() + left);
    tile.for_each(simt, [&](float& sum, int row, int column) FERRULE_INLINE_LAMBDA {
      if (const int token = first + left + column; token < strip.sequence.end)
        store_float(args.out.row(args.value_row(token, strip.head)), args.out.dtype, strip.first_row + top(simt) + row,
                    sum);
    });
  }
};

template <class Simt, class Tile>
void run_delta_chunks(const DeltaChunks& chunks, const Queue& queue) {
  SolveChunks<Simt, Tile>::launch(chunks, queue);
  ScanChunks<Simt, Tile>::launch(chunks, queue);
}

}  // namespace ferrule::simt
