// The first kernel of delta_chunks.h: finds W and M. It computes A on matrix tiles in local (shared) memory, and then
// each thread solves for one column by back substitution.
#pragma once

#include "backends/simt/deltanet/delta_chunks.h"

namespace ferrule::simt {

inline constexpr int kOverlapPitch = DeltaChunks::kTokens + 4;

/// Writes the column beta (I + A)^-T `unknowns`, for a chunk of `count` tokens.
template <class Simt>
FERRULE_INLINE void substitute_back(const Simt& simt, float* unknowns, const float* overlaps, const float* betas,
                                    int count, BFloat16* to, int pitch) {
  FERRULE_UNROLL
  for (int t = DeltaChunks::kTokens - 1; t >= 0; --t) {
    FERRULE_UNROLL
    for (int first = 0; first < DeltaChunks::kTokens; first += 4) {
      // The branch also keeps a compiler from loading all rows at once.
      if (first >= t || t >= count) continue;
      const auto row = Stored<float, 4>::load(simt, overlaps + t * kOverlapPitch + first);
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (first + i < t) unknowns[first + i] = simt.fma(-row[i], unknowns[t], unknowns[first + i]);
      }
    }
    to[t * pitch] = round_to<BFloat16>(unknowns[t] * betas[t]);
  }
}

/// A work-group (block) has one head of one chunk.
template <class Simt, class Tile>
struct SolveChunks : DeltaChunks {
  static constexpr int kMaxThreads = kSubGroups * Simt::kLanes;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kPitch = kOverlapPitch;

  struct Local {
    float overlaps[2 * kTokens * kPitch];  // A, and then the same matrix for the queries.
    float room[kSubGroups * kTileRoom];
    float log2_decays[kTokens];
    float from_start[kTokens];  // The prefix sums of `log2_decays`.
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
    substitute_back(simt, unknowns, local.overlaps, local.betas, count, to + column, solved_pitch());
  }
};

}  // namespace ferrule::simt
