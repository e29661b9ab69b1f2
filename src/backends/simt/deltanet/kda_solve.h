// The first kernel of delta_chunks.h for Kimi Delta Attention (Kimi Team, "Kimi Linear"), where each key channel has
// its own decay. It also writes the keys and queries as the scan needs them, decayed from the chunk's start.
//
// A[t, j] needs the decay from j to t inside a dot product. As the quotient of two decays from the start, that would
// overflow. So the chunk is halved five times. At each level, the pairs that a cut separates take the decays from j to
// the cut and from the cut to t, which are both at most 1. The 16 tokens after the cuts times the 16 before them are
// one tile of keys and one of queries.
#pragma once

#include "backends/simt/deltanet/delta_solve.h"

namespace ferrule::simt {

/// A work-group (block) has one head of one chunk. A thread holds some channels of one token.
template <class Simt, class Tile>
struct SolveChannels : DeltaChunks {
  static constexpr int kMaxThreads = kUsualThreads;  // At any width: with fewer, a thread's share spills on Alchemist.
  static constexpr int kCoreThreads = 3 * kMaxThreads;
  static constexpr bool kDependentLaunch = true;
  static constexpr bool kWantsRegisters = true;
  static constexpr int kTokenLanes = kMaxThreads / kTokens;
  static constexpr int kPacks = kMaxKeySize / kPack / kTokenLanes;
  static constexpr int kHalf = kTokens / 2;
  static constexpr int kSumPitch = kMaxKeySize + 4;

  struct Level {
    BFloat16 later[2][kHalf * kKeyPitch];  // Keys, and queries.
    BFloat16 earlier[kHalf * kKeyPitch];
  };

  struct Local {
    float sums[kTokens * kSumPitch];  // The log2 of the decays from the start. In the end, the keys decayed to the end.
    float overlaps[2 * kTokens * kOverlapPitch];
    float room[2 * kTileRoom];
    float betas[kTokens];
    Level levels[2];  // One is written while the other is multiplied.
  };

  /// The thread's packs. The key and the query are normalised.
  struct Own {
    int token;
    Pack sums[kPacks];
    Pack keys[kPacks];
    Pack queries[kPacks];
  };

  static void launch(const DeltaChunks& chunks, const Queue& queue) {
    Simt::launch(queue, {chunks.count(), kMaxThreads, sizeof(Local)}, SolveChannels{chunks});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t number = divide(simt.group(), args.heads);
    const auto head = static_cast<int>(simt.group() - number * args.heads);
    simt.await_earlier_kernels();
    const TokenBlock block = find_block(simt, args.pool.runs, number, kTokens);
    if (block.begin >= block.end || !takes(args.pool.sequence(block.sequence))) return;
    Local& local = *reinterpret_cast<Local*>(simt.local());
    Own own = load(simt, local, block, head);
    simt.barrier();
    FERRULE_NO_UNROLL
    for (int channel = simt.thread(); channel < args.key_size(); channel += kMaxThreads) {
      float sum = 0;
      FERRULE_UNROLL
      for (int t = 0; t < kTokens; ++t)
        local.sums[t * kSumPitch + channel] = sum += local.sums[t * kSumPitch + channel];
    }
    simt.barrier();
    for_each_pack(simt,
                  [&](int i, int at) FERRULE_INLINE_LAMBDA { own.sums[i] = sums_at(simt, local, own.token, at); });

    FERRULE_NO_UNROLL
    for (int level = 0; 1 << level < kTokens; ++level) {
      write_level(simt, local, own, level);
      simt.barrier();
      if (simt.sub_group() < 2) multiply(simt, local, level);
    }
    BFloat16* to = solved_of(number, head);
    write_decayed(simt, local, own, decayed_of(number, head), to);
    simt.barrier();
    FERRULE_NO_UNROLL
    for (int column = simt.thread(); column < args.key_size() + kTokens; column += kMaxThreads) {
      const int query = column - args.key_size();
      const float* from = query < 0 ? local.sums + column : local.overlaps + (kTokens + query) * kOverlapPitch;
      float unknowns[kTokens];
      FERRULE_UNROLL
      for (int j = 0; j < kTokens; ++j) unknowns[j] = query < 0 ? from[j * kSumPitch] : (j <= query ? from[j] : 0.0F);
      substitute_back(simt, unknowns, local.overlaps, local.betas, block.end - block.begin, to + column,
                      solved_pitch());
    }
  }

 private:
  template <class Visit>
  FERRULE_INLINE void for_each_pack(const Simt& simt, const Visit& visit) const {
    FERRULE_UNROLL
    for (int i = 0; i < kPacks; ++i) {
      if (const int at = (i * kTokenLanes + simt.thread() % kTokenLanes) * kPack; at < args.key_size()) visit(i, at);
    }
  }

  FERRULE_INLINE Pack values_of(const Bytes16& pack) const {
    return args.q.dtype == DType::kBFloat16 ? Stored<BFloat16, kPack>{pack}.values()
                                            : Stored<Half, kPack>{pack}.values();
  }

  static FERRULE_INLINE Pack sums_at(const Simt& simt, const Local& local, int token, int at) {
    return Stored<float, kPack>::load(simt, local.sums + token * kSumPitch + at).values();
  }

  /// 2^(sign * (sums - others))
  static FERRULE_INLINE Pack decays(const Simt& simt, Pack sums, const Pack& others, float sign) {
    FERRULE_UNROLL
    for (int i = 0; i < kPack; ++i) sums[i] = simt.exp2(sign * (sums[i] - others[i]));
    return sums;
  }

  static FERRULE_INLINE void store(const Simt& simt, BFloat16* to, const Pack& values) {
    Stored<BFloat16, kPack>::round(values).store(simt, to);
  }

  /// Tokens from the block's end on are zeros, and leave the state as it is.
  FERRULE_INLINE Own load(const Simt& simt, Local& local, const TokenBlock& block, int head) const {
    Own own{simt.thread() / kTokenLanes, {}, {}, {}};
    Bytes16 keys[kPacks] = {};
    Bytes16 queries[kPacks] = {};
    const int token = block.begin + own.token;
    if (token < block.end) {
      for_each_pack(simt, [&](int i, int at) FERRULE_INLINE_LAMBDA {
        keys[i] = simt.load16(args.k.row<Half>(args.key_row(token, head)) + at);
        queries[i] = simt.load16(args.q.row<Half>(args.key_row(token, head)) + at);
      });
      for_each_pack(simt, [&](int i, int at) FERRULE_INLINE_LAMBDA {
        own.sums[i] = load_floats<kPack>(simt, args.g.row(args.value_row(token, head)), args.g.dtype, at);
      });
    }
    const float beta = chunk_gates(simt, token, block.end, head).beta;
    float products[3] = {};
    for_each_pack(simt, [&](int i, int at) FERRULE_INLINE_LAMBDA {
      Pack gates = own.sums[i] * filled<kPack>(kLog2E);
      if (args.a_log.exists() && token < block.end) {
        gates = own.sums[i] + load_floats<kPack>(simt, args.dt_bias.row(head), args.dt_bias.dtype, at);
        const float rate = args.decay_rate(simt, head);
        FERRULE_UNROLL
        for (float& gate : gates.items) gate = args.raw_log2_decay(simt, gate, rate);
      }
      const Pack key = own.keys[i] = values_of(keys[i]);
      const Pack query = own.queries[i] = values_of(queries[i]);
      FERRULE_UNROLL
      for (int k = 0; k < kPack; ++k) {
        gates[k] = max_of(gates[k], float{kLeastLog2Decay});
        products[0] = simt.fma(key[k], key[k], products[0]);
        products[1] = simt.fma(query[k], query[k], products[1]);
        products[2] = simt.fma(query[k], key[k], products[2]);
      }
      Stored<float, kPack>::round(gates).store(simt, local.sums + own.token * kSumPitch + at);
    });
    FERRULE_UNROLL
    for (float& product : products) product = sum_over_lanes(simt, product, kTokenLanes);
    const float key_norm = args.l2norm ? simt.rsqrt(products[0] + DeltaRuleArgs::kNormEps) : 1.0F;
    const float query_norm = (args.l2norm ? simt.rsqrt(products[1] + DeltaRuleArgs::kNormEps) : 1.0F) * args.scale;
    if (simt.thread() % kTokenLanes == 0) {
      local.betas[own.token] = beta;
      local.overlaps[(kTokens + own.token) * kOverlapPitch + own.token] = products[2] * key_norm * query_norm;
    }
    for_each_pack(simt, [&](int i, int /*at*/) FERRULE_INLINE_LAMBDA {
      own.keys[i] = own.keys[i] * filled<kPack>(key_norm);
      own.queries[i] = own.queries[i] * filled<kPack>(query_norm);
    });
    return own;
  }

  /// A token's row among the 16 on its side of a level's cuts is its number without that level's bit.
  static FERRULE_INLINE int token_of(int row, int level) { return row + (row >> level << level); }

  FERRULE_INLINE void write_level(const Simt& simt, Local& local, const Own& own, int level) const {
    const bool is_later = (own.token >> level & 1) != 0;
    const int start = own.token >> (level + 1) << (level + 1);
    const int row = (start / 2 + (own.token & ((1 << level) - 1))) * kKeyPitch;
    Level& rows = local.levels[level % 2];
    for_each_pack(simt, [&](int i, int at) FERRULE_INLINE_LAMBDA {
      const Pack at_cut = sums_at(simt, local, start + (1 << level) - 1, at);
      const Pack factors = decays(simt, own.sums[i], at_cut, is_later ? 1.0F : -1.0F);
      store(simt, (is_later ? rows.later[0] : rows.earlier) + row + at, own.keys[i] * factors);
      if (is_later) store(simt, rows.later[1] + row + at, own.queries[i] * factors);
    });
  }

  /// The first sub-group takes the keys, and the second the queries.
  FERRULE_INLINE void multiply(const Simt& simt, Local& local, int level) const {
    const int which = simt.sub_group();
    Level& rows = local.levels[level % 2];
    Tile tile(simt);
    tile.template add<true>(simt, {rows.later[which], kKeyPitch, kTileSide}, {rows.earlier, kKeyPitch, kTileSide},
                            args.key_size() / kTileSide, {local.room + which * kTileRoom, kTileSide});
    tile.for_each(simt, [&](float& sum, int row, int column) FERRULE_INLINE_LAMBDA {
      if (row >> level != column >> level) return;
      const int t = token_of(row, level) + (1 << level);
      local.overlaps[(which * kTokens + t) * kOverlapPitch + token_of(column, level)] =
          which == 0 ? sum * local.betas[t] : sum;
    });
  }

  FERRULE_INLINE void write_decayed(const Simt& simt, Local& local, const Own& own, BFloat16* decayed,
                                    BFloat16* rows) const {
    Pack to_end[kPacks];
    for_each_pack(simt, [&](int i, int at) FERRULE_INLINE_LAMBDA {
      const Pack key = own.keys[i];
      const Pack from_start = decays(simt, own.sums[i], {}, 1);
      BFloat16* to = decayed + own.token * args.key_size() + at;
      store(simt, to, key * from_start);
      store(simt, to + kTokens * args.key_size(), own.queries[i] * from_start);
      to_end[i] = key * decays(simt, own.sums[i], sums_at(simt, local, kTokens - 1, at), -1);
    });
    if (const int t = simt.thread(); t < kTokens) {
      Array<float, 4> whole{};
      FERRULE_UNROLL
      for (int i = 0; i < 4; ++i)
        whole[i] = 4 * t < args.key_size() ? simt.exp2(local.sums[(kTokens - 1) * kSumPitch + 4 * t + i]) : 0.0F;
      simt.store16(rows + (t + 1) * solved_pitch() - kPack, bit_cast<Bytes16>(whole));
    }
    simt.barrier();
    for_each_pack(simt, [&](int i, int at) FERRULE_INLINE_LAMBDA {
      Stored<float, kPack>::round(to_end[i]).store(simt, local.sums + own.token * kSumPitch + at);
    });
  }
};

}  // namespace ferrule::simt
