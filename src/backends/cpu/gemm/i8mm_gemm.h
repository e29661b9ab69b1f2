// The int8 GEMM with Arm's i8mm, whose SMMLA multiplies two tokens by two weight rows, 8 codes deep. That is twice the
// work of a dot product instruction. It gives the bits of the kernel with those.
#pragma once

#include "backends/cpu/gemm/int8_gemm.h"
#include "backends/cpu/simd/neon.h"

namespace ferrule::cpu {

template <class Coding>
class I8mmTile {
  using Floats = Neon::Floats;
  static constexpr int kVectors = kPanelRows / Neon::kLanes;

  /// Of two adjacent words of four rows, the first vector has both words of two rows, and the second those of the
  /// others.
  struct Slice : WeightSlice<Neon, Coding, kVectors> {
    template <class Format>
    FERRULE_INLINE void dequantize(const PanelBlock<Neon>& block, int slice, int vector) {
      Slice::WeightSlice::template dequantize<Format>(block, slice, vector);
      FERRULE_UNROLL
      for (int i = 0; i < kSliceWords; i += 2) {
        const uint32x4x2_t rows = vzipq_u32(this->codes[i][vector], this->codes[i + 1][vector]);
        this->codes[i][vector] = rows.val[0];
        this->codes[i + 1][vector] = rows.val[1];
      }
    }
  };

 public:
  Slice slices[kChunkSlices];
  int count;

  void multiply(Floats* totals, const TokenSlice<Coding>* chunk, const Pairing* pairs, int64_t pair_count,
                NextTile next) const {
    for (int64_t first = 0; first < pair_count; first += kTokens, next = {}) {
      const int64_t size = min_of<int64_t>(kTokens, pair_count - first);
      Array<const TokenSlice<Coding>*, kTokens> tokens;
      for (int i = 0; i < kTokens; ++i)
        tokens[i] = chunk + pairs[first + min_of<int64_t>(i, size - 1)].token * kChunkSlices;
      Floats own[kTokens * kVectors] = {};
      memcpy(own, totals + first * kVectors, size * kVectors * sizeof(Floats));
      for (int slice = 0; slice < count; ++slice) {
        next.fetch(slice);
        FERRULE_UNROLL
        for (int run = 0; run < Coding::kRuns; ++run) add_run(own, tokens, slice, run);
      }
      memcpy(totals + first * kVectors, own, size * kVectors * sizeof(Floats));
    }
  }

 private:
  static constexpr int kTokens = 4;

  FERRULE_INLINE void add_run(Floats* totals, const Array<const TokenSlice<Coding>*, kTokens>& tokens, int slice,
                              int run) const {
    constexpr int kSteps = Coding::kRunWords / 2;
    FERRULE_UNROLL
    for (int first = 0; first < kTokens; first += 2) {
      const TokenSlice<Coding>& one = tokens[first][slice];
      const TokenSlice<Coding>& other = tokens[first + 1][slice];
      const auto seeds = bit_cast<int32x4_t>(vcombine_u32(vdup_n_u32(one.seeds[run]), vdup_n_u32(other.seeds[run])));
      int8x16_t codes[kSteps];
      FERRULE_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        const int word = run * Coding::kRunWords + 2 * i;
        codes[i] = bit_cast<int8x16_t>(vcombine_u32(vld1_u32(one.codes + word), vld1_u32(other.codes + word)));
      }
      FERRULE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        int32x4_t sums[2] = {seeds, seeds};
        FERRULE_UNROLL
        for (int i = 0; i < 2 * kSteps; ++i)
          sums[i % 2] = vmmlaq_s32(sums[i % 2], codes[i / 2],
                                   bit_cast<int8x16_t>(slices[slice].codes[run * Coding::kRunWords + i][vector]));
        slices[slice].add_run(totals[first * kVectors + vector],
                              vcombine_s32(vget_low_s32(sums[0]), vget_low_s32(sums[1])), one, run, vector);
        slices[slice].add_run(totals[(first + 1) * kVectors + vector],
                              vcombine_s32(vget_high_s32(sums[0]), vget_high_s32(sums[1])), other, run, vector);
      }
    }
  }
};

template <class Format>
using I8mmMatmul = TiledMatmul<Neon, Format, I8mmTile<CodingOf<Neon, Format>>>;

}  // namespace ferrule::cpu
