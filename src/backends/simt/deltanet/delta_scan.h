// The second kernel of delta_chunks.h: carries the state from chunk to chunk.
//
// Tile: a strip of 32 rows of one head's state, which stays in the accumulators of 8 sub-groups (warps).
//
// Pipeline: chunks pass through one or two stages of local (shared) memory.
#pragma once

#include "backends/simt/deltanet/delta_chunks.h"

namespace ferrule::simt {

/// A work-group (block) has one strip. Half of its sub-groups multiply the state with the keys, and the others with the
/// queries.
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

  int stages;  // With two, a chunk arrives while the previous one is multiplied.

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
    if (args.gates_channels()) {
      const BFloat16* decayed = decayed_of(strip.first_block + chunk, strip.head);
      FERRULE_NO_UNROLL
      for (int at = simt.thread() * kPack; at < 2 * kTokens * args.key_size(); at += kMaxThreads * kPack)
        simt.copy_async(stage.keys + at / args.key_size() * kKeyPitch + at % args.key_size(), decayed + at);
    } else {
      load_keys(simt, stage.keys, first, strip.sequence.end, strip.head);
    }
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
      if (!args.gates_channels()) sum *= has_keys ? factors(t)->of_key : factors(t)->of_query;
      if (!has_keys) return;
      const float value = load_float(stage.values, args.v.dtype, t * kPitch + top(simt) + row);
      local.residuals[(top(simt) + row) * kPitch + t] = round_to<BFloat16>(value - sum);
    });
    simt.barrier();

    for_each_of_state(simt, state, [&](float& sum, int /*row*/, int column) FERRULE_INLINE_LAMBDA {
      sum *= args.gates_channels() ? reinterpret_cast<const float*>(factors(column / 4))[column % 4]
                                   : factors(0)->of_state;
    });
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

}  // namespace ferrule::simt
