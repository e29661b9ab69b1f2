// `SolveChunks` of delta_chunks.h by one warp, with `mma`, for bf16 keys of 128 channels.
//
// The warp multiplies the keys and queries with the keys, and then solves the triangular system by back substitution:
// each lane finds one column of M, and one of the transform that takes the keys to W. The transform is applied as the
// sum of two bf16 matrices, which keeps the digits that cancel when keys are alike.
#pragma once

#include "backends/cuda/deltanet/chunk_stage.cuh"

namespace ferrule::cuda {

struct WarpSolve {
  static constexpr int kTokens = kChunkTokens;
  static constexpr int kPitch = kTokens + 4;
  static constexpr int kHalfPitch = kTokens + simt::kPack;
  static_assert(kTokens == Simt::kLanes);
  using Column = Array<float, kTokens>;

  struct Overlaps {
    float of_keys[kTokens * kPitch];  // The matrix A.
    float of_queries[kTokens * kPitch];
  };

  struct Solution {
    BFloat16 high[kTokens * kHalfPitch];
    BFloat16 low[kTokens * kHalfPitch];
  };

  union Scratch {
    Overlaps overlaps;
    Solution solution;
  };

  /// Lane t holds the values of token t.
  struct Token {
    float from_start;  // The sum of the log2 of the decays.
    float beta;
    float key_norm;
    float query_norm;  // Times the scale.
  };

  const DeltaRuleArgs& args;
  Atom* key_atoms;  // Tokens past the sequence's end are zeros.
  Atom* query_atoms;
  Atom* solved;      // W may take the keys' place.
  Scratch& scratch;  // It may share its memory with the queries, or start where `solved` does.

  static FERRULE_INLINE Token gates_of(const simt::DeltaChunks& chunks, int first, int end, int head) {
    const DeltaRuleArgs::Gates gates = chunks.chunk_gates(Simt{}, first + Simt::lane(), end, head);
    float sum = gates.log2_decay;
    FERRULE_UNROLL
    for (int distance = 1; distance < kTokens; distance *= 2) {
      const float earlier = __shfl_up_sync(0xffffffffU, sum, distance);
      sum += Simt::lane() >= distance ? earlier : 0.0F;
    }
    return {sum, gates.beta};
  }

  FERRULE_INLINE void run(Token token) const {
    multiply(token);
    const float to_end = of_lane(token.from_start, kTokens - 1);
    solve(token.key_norm * Simt::exp2(to_end - token.from_start), token.beta);
    const float decay = Simt::exp2(token.from_start);
    const simt::DeltaChunks::Factors factors{decay * token.key_norm, decay * token.query_norm, Simt::exp2(to_end), 0};
    Simt::store16(piece_at(solved + 2, Simt::lane(), kTokens), bit_cast<simt::Bytes16>(factors));
    __syncwarp();
    transform_keys();
  }

 private:
  static FERRULE_INLINE float of_lane(float value, int lane) { return __shfl_sync(0xffffffffU, value, lane); }

  template <bool kTransposes>
  static FERRULE_INLINE Words4 chunk_tile(Atom* atoms, int top, int left) {
    return load_matrices<kTransposes>(piece_at(atoms, top + Simt::lane() % 16, left + Simt::lane() / 16 * 8));
  }

  static FERRULE_INLINE Words4 solution_tile(const BFloat16* matrix, int top, int left) {
    return load_matrices<false>(matrix + (top + Simt::lane() % 16) * kHalfPitch + left + Simt::lane() / 16 * 8);
  }

  /// The inverse norm of the lane's token, read off the two diagonal tiles of the Gram matrix.
  FERRULE_INLINE float norm_of(const float (&upper)[8], const float (&lower)[8]) const {
    const int place = Simt::lane() / 4 % 2;
    const float diagonal[] = {place == 0 ? upper[0] : upper[1], place == 0 ? upper[6] : upper[7],
                              place == 0 ? lower[0] : lower[1], place == 0 ? lower[6] : lower[7]};
    float squares = 0;
    FERRULE_UNROLL
    for (int octet = 0; octet < 4; ++octet) {
      const float found = of_lane(diagonal[octet], Simt::lane() % 8 * 4 + Simt::lane() % 8 / 2);
      squares = Simt::lane() / 8 == octet ? found : squares;
    }
    return args.l2norm ? Simt::rsqrt(squares + DeltaRuleArgs::kNormEps) : 1.0F;
  }

  /// Computes the overlaps, except for the tile above the diagonal, and the token's norms.
  FERRULE_INLINE void multiply(Token& token) const {
    float of_keys[3][8] = {};
    float of_queries[3][8] = {};
    float squares[2][8] = {};
#pragma unroll 2
    for (int at = 0; at < kChunkKeySize; at += 16) {
      const Words4 keys[] = {chunk_tile<false>(key_atoms, 0, at), chunk_tile<false>(key_atoms, 16, at)};
      const Words4 queries[] = {chunk_tile<false>(query_atoms, 0, at), chunk_tile<false>(query_atoms, 16, at)};
      const auto as_right = [](const Words4& left) { return Words4{left[0], left[2], left[1], left[3]}; };
      FERRULE_UNROLL
      for (int tile = 0; tile < 3; ++tile) {
        multiply_tile<BFloat16>(of_keys[tile], keys[(tile + 1) / 2], as_right(keys[tile / 2]));
        multiply_tile<BFloat16>(of_queries[tile], queries[(tile + 1) / 2], as_right(keys[tile / 2]));
        if (tile < 2) multiply_tile<BFloat16>(squares[tile], queries[tile], as_right(queries[tile]));
      }
    }
    token.key_norm = norm_of(of_keys[0], of_keys[2]);
    token.query_norm = norm_of(squares[0], squares[1]) * args.scale;
    __syncwarp();
    FERRULE_UNROLL
    for (int i = 0; i < 3 * 8; ++i) {
      const int t = (i / 8 + 1) / 2 * 16 + i / 2 % 2 * 8 + Simt::lane() / 4;
      const int j = i / 16 * 16 + i / 4 % 2 * 8 + Simt::lane() % 4 * 2 + i % 2;
      const float factor =
          Simt::exp2(of_lane(token.from_start, t) - of_lane(token.from_start, j)) * of_lane(token.key_norm, j);
      const float key_factor = of_lane(token.key_norm * token.beta, t) * factor;
      const float query_factor = of_lane(token.query_norm, t) * factor;
      scratch.overlaps.of_keys[t * kPitch + j] = of_keys[i / 8][i % 8] * key_factor;
      scratch.overlaps.of_queries[t * kPitch + j] = of_queries[i / 8][i % 8] * query_factor;
    }
    __syncwarp();
  }

  /// `key_factor` normalises the lane's key, and decays it to the chunk's end.
  FERRULE_INLINE void solve(float key_factor, float own_beta) const {
    const auto four_of = [](const float* values) { return simt::Stored<float, 4>::load(Simt{}, values); };
    Column transform;
    Column mixing;
    FERRULE_UNROLL
    for (int j = 0; j < kTokens; ++j) {
      transform[j] = j == Simt::lane() ? key_factor : 0.0F;
      const float overlap = four_of(scratch.overlaps.of_queries + Simt::lane() * kPitch + j / 4 * 4)[j % 4];
      mixing[j] = j <= Simt::lane() ? overlap : 0.0F;
    }
    FERRULE_UNROLL
    for (int t = kTokens - 1; t > 0; --t) {
      FERRULE_UNROLL
      for (int j = t - 1; j >= 0; --j) {
        const float overlap = four_of(scratch.overlaps.of_keys + t * kPitch + j / 4 * 4)[j % 4];
        transform[j] = Simt::fma(-overlap, transform[t], transform[j]);
        mixing[j] = Simt::fma(-overlap, mixing[t], mixing[j]);
      }
    }
    __syncwarp();
    FERRULE_UNROLL
    for (int j = 0; j < kTokens; ++j) {
      const float beta = of_lane(own_beta, j);
      const uint32_t pair = round_pair<BFloat16>(mixing[j] * beta, transform[j] * beta);
      const int at = j * kHalfPitch + Simt::lane();
      reinterpret_cast<uint16_t*>(piece_at(solved + 2, j, Simt::lane()))[Simt::lane() % 8] =
          static_cast<uint16_t>(pair);
      scratch.solution.high[at] = {static_cast<uint16_t>(pair >> 16)};
      const float rest = Simt::fma(transform[j], beta, -bit_cast<float>(pair & 0xffff0000U));
      scratch.solution.low[at] = {static_cast<uint16_t>(round_pair<BFloat16>(rest, 0))};
    }
  }

  /// W = transform times keys. The transform's tile below the diagonal is zero.
  FERRULE_INLINE void transform_keys() const {
    Words4 parts[3][2];
    FERRULE_UNROLL
    for (int tile = 0; tile < 3; ++tile) {
      parts[tile][0] = solution_tile(scratch.solution.low, tile / 2 * 16, (tile + 1) / 2 * 16);
      parts[tile][1] = solution_tile(scratch.solution.high, tile / 2 * 16, (tile + 1) / 2 * 16);
    }
#pragma unroll 2
    for (int at = 0; at < kChunkKeySize; at += 16) {
      const Words4 keys[] = {chunk_tile<true>(key_atoms, 0, at), chunk_tile<true>(key_atoms, 16, at)};
      float sums[2][8] = {};
      FERRULE_UNROLL
      for (int i = 0; i < 3 * 2; ++i) multiply_tile<BFloat16>(sums[i / 4], parts[i / 2][i % 2], keys[(i / 2 + 1) / 2]);
      __syncwarp();
      FERRULE_UNROLL
      for (int i = 0; i < 16; i += 2) {
        uint8_t* piece = piece_at(solved, i / 8 * 16 + i / 2 % 2 * 8 + Simt::lane() / 4, at + i / 4 % 2 * 8);
        reinterpret_cast<uint32_t*>(piece)[Simt::lane() % 4] =
            round_pair<BFloat16>(sums[i / 8][i % 8], sums[i / 8][i % 8 + 1]);
      }
    }
  }
};

}  // namespace ferrule::cuda
