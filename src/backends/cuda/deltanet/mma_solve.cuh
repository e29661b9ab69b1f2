// `SolveChunks` of delta_chunks.h with `mma`, for bf16 keys of 128 channels.
//
// A block is one warp, with one head of one chunk of 32 tokens, so it needs no barrier. It multiplies the keys and
// queries with the keys, and then solves the triangular system by back substitution: each lane finds one column of M,
// and one of the transform that takes the keys to W. The transform is applied as the sum of two bf16 matrices, which
// keeps the digits that cancel when keys are alike.
#pragma once

#include "backends/cuda/primitives/mma.cuh"
#include "backends/simt/deltanet/delta_chunks.h"

namespace ferrule::cuda {

struct MmaSolve : simt::DeltaChunks {
  static constexpr int kMaxThreads = Simt::kLanes;
  static constexpr int kCoreThreads = 10 * Simt::kLanes;
  static constexpr bool kDependentLaunch = true;
  static constexpr int kPitch = kTokens + 4;
  static constexpr int kHalfPitch = kTokens + simt::kPack;
  static constexpr int kRowPitch = kMaxKeySize + kHalfPitch;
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

  struct SharedStorage {
    BFloat16 rows[kTokens * kRowPitch];  // The keys, which become W, and then M and the factors.
    union {
      BFloat16 queries[kTokens * kKeyPitch];
      Overlaps overlaps;
      Solution solution;
    };
    float betas[kTokens];
  };

  /// Lane t holds the values of token t.
  struct Token {
    float from_start;  // The sum of the log2 of the decays.
    float beta;
    float key_norm;
    float query_norm;  // Times the scale.
  };

  static void launch(const DeltaChunks& chunks, const Queue& queue) {
    Simt::launch(queue, {chunks.count(), kMaxThreads, sizeof(SharedStorage)}, MmaSolve{chunks});
  }

  FERRULE_INLINE void operator()(const Simt& simt) const {
    const int64_t number = divide(simt.group(), args.heads);
    const auto head = static_cast<int>(simt.group() - number * args.heads);
    Simt::await_earlier_kernels();
    const simt::TokenBlock block = simt::find_block(simt, args.pool.runs, number, kTokens);
    if (block.begin >= block.end || !takes(args.pool.sequence(block.sequence))) return;
    SharedStorage& shared = *reinterpret_cast<SharedStorage*>(Simt::local());
    fetch(shared.rows, kRowPitch, args.k, block, head);
    fetch(shared.queries, kKeyPitch, args.q, block, head);
    Simt::commit_copies();
    Token token = gates_of(simt, block, head);
    shared.betas[Simt::lane()] = token.beta;
    Simt::await_copies<0>();
    __syncwarp();
    multiply(shared, token);

    const float to_end = of_lane(token.from_start, kTokens - 1);
    solve(shared, token.key_norm * Simt::exp2(to_end - token.from_start));
    const float decay = Simt::exp2(token.from_start);
    const Factors factors{decay * token.key_norm, decay * token.query_norm, Simt::exp2(to_end), 0};
    Simt::store16(shared.rows + (Simt::lane() + 1) * kRowPitch - simt::kPack, bit_cast<simt::Bytes16>(factors));
    __syncwarp();
    transform_keys(shared);
    __syncwarp();
    write(shared, solved_of(number, head));
  }

 private:
  static FERRULE_INLINE float of_lane(float value, int lane) { return __shfl_sync(0xffffffffU, value, lane); }

  static FERRULE_INLINE Words4 left_tile(const BFloat16* matrix, int pitch, int top, int left) {
    return load_matrices<false>(matrix + (top + Simt::lane() % 16) * pitch + left + Simt::lane() / 16 * 8);
  }

  FERRULE_INLINE void fetch(BFloat16* to, int to_pitch, const Rows& rows, const simt::TokenBlock& block,
                            int head) const {
    const int64_t pitch = rows.row(args.key_row(1, 0)) - rows.data;
    const int piece = Simt::lane() % 16;
    const int odd = Simt::lane() / 16;
    const uint8_t* first = rows.row(args.key_row(block.begin, head)) + 16 * piece;
    to += odd * to_pitch + piece * simt::kPack;
    if (block.end - block.begin == kTokens) [[likely]] {
      const uint8_t* from = first + odd * pitch;
      FERRULE_UNROLL
      for (int t = 0; t < kTokens; t += 2, from += 2 * pitch) Simt::copy_async(to + t * to_pitch, from);
      return;
    }
    FERRULE_NO_UNROLL
    for (int t = 0; t < kTokens; t += 2) {
      const bool exists = block.begin + t + odd < block.end;
      exists ? Simt::copy_async(to + t * to_pitch, first + (t + odd) * pitch) : Simt::store16(to + t * to_pitch, {});
    }
  }

  FERRULE_INLINE Token gates_of(const Simt& simt, const simt::TokenBlock& block, int head) const {
    const DeltaRuleArgs::Gates gates = chunk_gates(simt, block.begin + Simt::lane(), block.end, head);
    float sum = gates.log2_decay;
    FERRULE_UNROLL
    for (int distance = 1; distance < kTokens; distance *= 2) {
      const float earlier = __shfl_up_sync(0xffffffffU, sum, distance);
      sum += Simt::lane() >= distance ? earlier : 0.0F;
    }
    return {sum, gates.beta};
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
  FERRULE_INLINE void multiply(SharedStorage& shared, Token& token) const {
    float of_keys[3][8] = {};
    float of_queries[3][8] = {};
    float squares[2][8] = {};
#pragma unroll 2
    for (int at = 0; at < kMaxKeySize; at += 16) {
      const Words4 keys[] = {left_tile(shared.rows, kRowPitch, 0, at), left_tile(shared.rows, kRowPitch, 16, at)};
      const Words4 queries[] = {left_tile(shared.queries, kKeyPitch, 0, at),
                                left_tile(shared.queries, kKeyPitch, 16, at)};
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
      shared.overlaps.of_keys[t * kPitch + j] = of_keys[i / 8][i % 8] * key_factor;
      shared.overlaps.of_queries[t * kPitch + j] = of_queries[i / 8][i % 8] * query_factor;
    }
    __syncwarp();
  }

  /// `key_factor` normalises the lane's key, and decays it to the chunk's end.
  static FERRULE_INLINE void solve(SharedStorage& shared, float key_factor) {
    const auto four_of = [](const float* values) { return simt::Stored<float, 4>::load(Simt{}, values); };
    Column transform;
    Column mixing;
    FERRULE_UNROLL
    for (int j = 0; j < kTokens; ++j) {
      transform[j] = j == Simt::lane() ? key_factor : 0.0F;
      const float overlap = four_of(shared.overlaps.of_queries + Simt::lane() * kPitch + j / 4 * 4)[j % 4];
      mixing[j] = j <= Simt::lane() ? overlap : 0.0F;
    }
    FERRULE_UNROLL
    for (int t = kTokens - 1; t > 0; --t) {
      FERRULE_UNROLL
      for (int j = t - 1; j >= 0; --j) {
        const float overlap = four_of(shared.overlaps.of_keys + t * kPitch + j / 4 * 4)[j % 4];
        transform[j] = Simt::fma(-overlap, transform[t], transform[j]);
        mixing[j] = Simt::fma(-overlap, mixing[t], mixing[j]);
      }
    }
    __syncwarp();
    FERRULE_UNROLL
    for (int j = 0; j < kTokens; ++j) {
      const float beta = four_of(shared.betas + j / 4 * 4)[j % 4];
      const uint32_t pair = round_pair<BFloat16>(mixing[j] * beta, transform[j] * beta);
      const int at = j * kHalfPitch + Simt::lane();
      shared.rows[j * kRowPitch + kMaxKeySize + Simt::lane()] = {static_cast<uint16_t>(pair)};
      shared.solution.high[at] = {static_cast<uint16_t>(pair >> 16)};
      const float rest = Simt::fma(transform[j], beta, -bit_cast<float>(pair & 0xffff0000U));
      shared.solution.low[at] = {static_cast<uint16_t>(round_pair<BFloat16>(rest, 0))};
    }
  }

  /// W = transform times keys. The transform's tile below the diagonal is zero.
  static FERRULE_INLINE void transform_keys(SharedStorage& shared) {
    Words4 parts[3][2];
    FERRULE_UNROLL
    for (int tile = 0; tile < 3; ++tile) {
      parts[tile][0] = left_tile(shared.solution.low, kHalfPitch, tile / 2 * 16, (tile + 1) / 2 * 16);
      parts[tile][1] = left_tile(shared.solution.high, kHalfPitch, tile / 2 * 16, (tile + 1) / 2 * 16);
    }
#pragma unroll 2
    for (int at = 0; at < kMaxKeySize; at += 16) {
      const auto key_tile = [&](int top) {
        return load_tile<false>(reinterpret_cast<const uint8_t*>(shared.rows + top * kRowPitch + at), 2 * kRowPitch);
      };
      const Words4 keys[] = {key_tile(0), key_tile(16)};
      float sums[2][8] = {};
      FERRULE_UNROLL
      for (int i = 0; i < 3 * 2; ++i) multiply_tile<BFloat16>(sums[i / 4], parts[i / 2][i % 2], keys[(i / 2 + 1) / 2]);
      __syncwarp();
      FERRULE_UNROLL
      for (int i = 0; i < 16; i += 2) {
        BFloat16* row = shared.rows + (i / 8 * 16 + i / 2 % 2 * 8 + Simt::lane() / 4) * kRowPitch;
        reinterpret_cast<uint32_t*>(row + at + i / 4 % 2 * 8)[Simt::lane() % 4] =
            round_pair<BFloat16>(sums[i / 8][i % 8], sums[i / 8][i % 8 + 1]);
      }
    }
  }

  static FERRULE_INLINE void write(const SharedStorage& shared, BFloat16* to) {
    const int first = Simt::lane() * simt::kPack;
    FERRULE_UNROLL
    for (int at = 0; at < kTokens * kRowPitch; at += Simt::kLanes * simt::kPack)
      Simt::store16(to + first + at, Simt::load16(shared.rows + first + at));
  }
};

}  // namespace ferrule::cuda
