// A strip of 64 rows of a head's state, in the accumulators of a warp group. Those become the next chunk's A operand
// without leaving the registers.
#pragma once

#include "backends/cuda/deltanet/chunk_stage.cuh"

namespace ferrule::cuda {

/// Where a strip's first row is stored.
struct StripRows {
  uint8_t* data;
  int64_t pitch;
  DType dtype;

  static FERRULE_INLINE StripRows in_pool(const DeltaRuleArgs& args, int64_t slot, int head, int strip) {
    return {args.state_row(slot, head, strip * kStripRows), args.state.pitches[0], args.state.dtype};
  }
};

/// `T` is the type of the values and the results.
template <class T, bool kGatesChannels>
class Strip {
 public:
  static FERRULE_INLINE int warp() { return Simt::sub_group() % 4; }

  FERRULE_INLINE void load(const StripRows& rows) {
    for_each_pair(rows, [&](const auto pair, int i) FERRULE_INLINE_LAMBDA {
      state_[i] = to_float(pair.first);
      state_[i + 1] = to_float(pair.second);
    });
  }

  FERRULE_INLINE void store(const StripRows& rows) const {
    for_each_pair(rows, [&]<class Pair>(Pair& pair, int i) FERRULE_INLINE_LAMBDA {
      pair = Pair{round_to<decltype(pair.first)>(state_[i]), round_to<decltype(pair.first)>(state_[i + 1])};
    });
  }

  /// Becomes this strip of the identity matrix.
  FERRULE_INLINE void set_identity(int strip) {
    FERRULE_UNROLL
    for (int i = 0; i < kChunkKeySize / 2; ++i)
      state_[i] = column_of(i) == strip * kStripRows + row() + i / 2 % 2 * 8 ? 1.0F : 0.0F;
  }

  /// Advances the state by a chunk of `count` tokens, whose values are zeros unless it `has_values`. With `kResults`,
  /// those overwrite the values. `meanwhile` runs during the last wgmmas.
  template <bool kResults, class Work>
  FERRULE_INLINE void advance(ChunkStage& stage, int strip, int count, bool has_values, const Work& meanwhile) {
    auto rounded = as_operands<BFloat16>(state_);
    TokenAccumulators recalled;
    TokenAccumulators results;
    pin(rounded);
    wgmma_fence();
    multiply_state(recalled, rounded, stage.keys);
    if constexpr (kResults) multiply_state(results, rounded, stage.queries);

    TokenPairs values{};
    if (kResults || has_values)
      values = {load_matrices<true>(stage.values[strip] + matrix_row(0)),
                load_matrices<true>(stage.values[strip] + matrix_row(1))};
    const TokenAccumulators key_factors = of_tokens(stage, &Factors::of_key);
    decay(stage);
    pin(state_);

    wgmma_wait<kResults ? 1 : 0>();
    pin(recalled);
    TokenPairs residuals = residuals_of(values, recalled, key_factors, count);
    pin(residuals);
    add_residuals(state_, residuals, stage.solved);

    if constexpr (kResults) {
      const TokenAccumulators query_factors = of_tokens(stage, &Factors::of_query);
      wgmma_wait<1>();
      pin(results);
      pin(rounded);
      FERRULE_UNROLL
      for (int i = 0; i < kChunkTokens / 2; ++i) results[i] *= query_factors[i];
      pin(results);
      add_residuals(results, residuals, stage.solved + 2);
    }
    meanwhile();
    wgmma_wait<0>();
    pin(state_);
    pin(residuals);
    if constexpr (kResults) {
      pin(results);
      const TokenPairs pairs = as_operands<T>(results);
      FERRULE_UNROLL
      for (int step = 0; step < kChunkTokens / 16; ++step)
        store_matrices<true>(stage.values[strip] + matrix_row(step), pairs[step]);
    }
  }

 private:
  using Factors = simt::DeltaChunks::Factors;
  using TokenAccumulators = Array<float, kChunkTokens / 2>;
  using TokenPairs = Array<Words4, kChunkTokens / 16>;

  /// The lane's first row, and the column of its accumulator i.
  static FERRULE_INLINE int row() { return 16 * warp() + Simt::lane() / 4; }
  static FERRULE_INLINE int column_of(int i) { return i / 4 * 8 + Simt::lane() % 4 * 2 + i % 2; }

  /// Calls `visit(pair, i)` with the stored place of the lane's accumulators i and i + 1.
  template <class Visit>
  static FERRULE_INLINE void for_each_pair(const StripRows& rows, const Visit& visit) {
    uint8_t* own[] = {rows.data + row() * rows.pitch, rows.data + (row() + 8) * rows.pitch};
    on_float_type(rows.dtype, [&]<class S>(S) FERRULE_INLINE_LAMBDA {
      struct alignas(2 * sizeof(S)) Pair {
        S first;
        S second;
      };
      FERRULE_UNROLL
      for (int i = 0; i < kChunkKeySize / 2; i += 2)
        visit(reinterpret_cast<Pair*>(own[i / 2 % 2])[column_of(i) / 2], i);
    });
  }

  /// The lane's row for `load_matrices` of 16 tokens by the warp's 16 values.
  static FERRULE_INLINE int matrix_row(int step) {
    return swizzled(16 * step + Simt::lane() / 16 * 8 + Simt::lane() % 8, 2 * warp() + Simt::lane() / 8 % 2);
  }

  static FERRULE_INLINE const Factors* factors(ChunkStage& stage, int token) {
    return reinterpret_cast<const Factors*>(piece_at(stage.solved + 2, token, kChunkTokens));
  }

  /// KDA's keys and queries have their factors already.
  static FERRULE_INLINE TokenAccumulators of_tokens(ChunkStage& stage, float Factors::* factor) {
    TokenAccumulators each;
    FERRULE_UNROLL
    for (int i = 0; i < kChunkTokens / 2; ++i) each[i] = kGatesChannels ? 1.0F : factors(stage, column_of(i))->*factor;
    return each;
  }

  FERRULE_INLINE void decay(ChunkStage& stage) {
    const float whole = factors(stage, 0)->of_state;
    FERRULE_UNROLL
    for (int i = 0; i < kChunkKeySize / 2; i += 4) {
      float2 pair{whole, whole};
      if constexpr (kGatesChannels)
        pair = reinterpret_cast<const float2*>(factors(stage, i / 2 + Simt::lane() % 4 / 2))[Simt::lane() % 2];
      FERRULE_UNROLL
      for (int k = 0; k < 4; ++k) state_[i + k] *= k % 2 == 0 ? pair.x : pair.y;
    }
  }

  template <int kSteps>
  static FERRULE_INLINE void multiply_state(TokenAccumulators& sums, const Array<Words4, kSteps>& state,
                                            const Atom* vectors) {
    const ChunkTile tile(*vectors);
    start_scores<BFloat16, false>(sums, state[0], tile.channels(0));
    FERRULE_UNROLL
    for (int step = 1; step < kSteps; ++step) start_scores<BFloat16, true>(sums, state[step], tile.channels(step));
    wgmma_commit();
  }

  template <class Accumulators>
  static FERRULE_INLINE void add_residuals(Accumulators& sums, const TokenPairs& residuals, const Atom* solved) {
    wgmma_fence();
    FERRULE_UNROLL
    for (int step = 0; step < kChunkTokens / 16; ++step)
      start_values<BFloat16>(sums, residuals[step], ChunkTile(*solved).rows(step));
    wgmma_commit();
  }

  /// Tokens from `count` on belong to another sequence, and their weight of 0 would not stop a NaN.
  static FERRULE_INLINE TokenPairs residuals_of(const TokenPairs& values, const TokenAccumulators& recalled,
                                                const TokenAccumulators& factors, int count) {
    TokenAccumulators residuals;
    FERRULE_UNROLL
    for (int i = 0; i < kChunkTokens / 2; ++i)
      residuals[i] = Simt::fma(recalled[i], -factors[i], simt::Stored<T, 8>{values[i / 8]}[i % 8]);
    if (count < kChunkTokens) [[unlikely]] {
      FERRULE_UNROLL
      for (int i = 0; i < kChunkTokens / 2; ++i) residuals[i] = column_of(i) < count ? residuals[i] : 0.0F;
    }
    return as_operands<BFloat16>(residuals);
  }

  Array<float, kChunkKeySize / 2> state_{};
};

}  // namespace ferrule::cuda
