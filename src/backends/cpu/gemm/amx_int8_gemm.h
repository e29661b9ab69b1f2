// The int8 GEMM on AMX. It gives the bits of the kernel with VNNI.
//
// Tile: 16 tokens by a panel, whose words are already in the layout of AMX's B operand. Each run of codes has a scale
// of its own, so its sums leave the AMX tile at once. Vector code scales them while AMX multiplies later runs.
#pragma once

#include "backends/cpu/gemm/amx_tile_scope.h"
#include "backends/cpu/gemm/int8_gemm.h"
#include "backends/cpu/simd/avx512.h"

namespace ferrule::cpu {

template <class Coding>
class AmxTile {
  using Floats = Avx512::Floats;
  using Token = TokenSlice<Coding>[kChunkSlices];

  /// Its codes are signed, with their bias taken off.
  struct Slice : WeightSlice<Avx512Vnni, Coding, 1> {
    template <class Format>
    FERRULE_INLINE void dequantize(const PanelBlock<Avx512Vnni>& block, int slice, int /*vector*/) {
      Slice::WeightSlice::template dequantize<Format>(block, slice, 0);
      FERRULE_UNROLL
      for (auto& word : this->codes)
        word[0] =
            bit_cast<Avx512::Words>(_mm512_sub_epi8(bit_cast<__m512i>(word[0]), _mm512_set1_epi8(kCentreOf<Format>)));
    }
  };

 public:
  Slice slices[kChunkSlices];
  int count;

  void multiply(Floats* totals, const TokenSlice<Coding>* chunk, const Pairing* pairs, int64_t pair_count,
                NextTile next) const {
    const auto* tokens = reinterpret_cast<const Token*>(chunk);
    for (int64_t first = 0; first < pair_count; first += kTokens, next = {}) {
      const int64_t size = min_of<int64_t>(kTokens, pair_count - first);
      bool are_adjacent = size == kTokens;
      for (int i = 1; i < size; ++i) are_adjacent &= pairs[first + i].token == pairs[first].token + i;
      if (are_adjacent) {
        multiply_group(totals + first, tokens + pairs[first].token, next);
        continue;
      }
      Token gathered[kTokens];
      Floats own[kTokens] = {};
      for (int i = 0; i < size; ++i) memcpy(gathered[i], tokens[pairs[first + i].token], sizeof(Token));
      memset(gathered + size, 0, (kTokens - size) * sizeof(Token));
      memcpy(own, totals + first, size * sizeof(Floats));
      multiply_group(own, gathered, next);
      memcpy(totals + first, own, size * sizeof(Floats));
    }
  }

 private:
  static constexpr int kTokens = 16;
  static constexpr int kSumTiles = 4;
  using Dots = Avx512::Ints[kTokens];

  // GCC's intrinsics take only literal tile numbers, and do not tell the compiler what memory they touch.
  template <int kSums>
  FERRULE_INLINE void start(const Token* tokens, int run) const {
    const uint32_t* token_codes = tokens[0][run / Coding::kRuns].codes + kSums % Coding::kRuns * Coding::kRunWords;
    const auto* codes = slices[run / Coding::kRuns].codes + kSums % Coding::kRuns * Coding::kRunWords;
    asm volatile(
        "tilezero %%tmm%c0\n\ttileloadd (%3,%4,1), %%tmm%c1\n\ttileloadd (%5,%6,1), %%tmm%c2\n\t"
        "tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(kSums),
        "n"(4 + kSums % 2), "n"(6 + kSums % 2), "r"(token_codes), "r"(sizeof(Token)), "r"(codes), "r"(sizeof(Floats)));
  }

  template <int kSums>
  static FERRULE_INLINE void finish(Dots& dots) {
    asm volatile("tilestored %%tmm%c1, (%2,%3,1)" : "=m"(dots) : "n"(kSums), "r"(dots), "r"(sizeof(Floats)));
  }

  __attribute__((noinline)) void multiply_group(Floats* totals, const Token* tokens, const NextTile& next) const {
    const int runs = count * Coding::kRuns;
    Floats sums[kTokens];
    FERRULE_UNROLL
    for (int i = 0; i < kTokens; ++i) sums[i] = totals[i];
    Dots dots[kSumTiles];
    // A run is multiplied, stored one step later, and scaled two more steps later, so that nothing waits.
    const auto step = [&]<int kSums>(int run) FERRULE_INLINE_LAMBDA {
      constexpr int kStored = (kSums + 3) % kSumTiles;
      constexpr int kScaled = (kSums + 1) % kSumTiles;
      if (run < runs) {
        start<kSums>(tokens, run);
        if (kSums % Coding::kRuns == 0) next.fetch(run / Coding::kRuns);
        FERRULE_UNROLL
        for (size_t line = 0; line < sizeof(Token) / Coding::kRuns; line += kCacheLine)
          prefetch(tokens + kTokens, run * (sizeof(Token) / Coding::kRuns) + line);
      }
      if (run >= 1 && run <= runs) finish<kStored>(dots[kStored]);
      if (run < 3 || run >= runs + 3) return;
      const int slice = (run - 3) / Coding::kRuns;
      FERRULE_UNROLL
      for (int i = 0; i < kTokens; ++i)
        slices[slice].add_run(sums[i], dots[kScaled][i], tokens[i][slice], kScaled % Coding::kRuns, 0);
    };
    asm volatile("" ::: "memory");
    for (int run = 0; run < runs + 3; run += kSumTiles) {
      step.template operator()<0>(run);
      step.template operator()<1>(run + 1);
      step.template operator()<2>(run + 2);
      step.template operator()<3>(run + 3);
    }
    FERRULE_UNROLL
    for (int i = 0; i < kTokens; ++i) totals[i] = sums[i];
  }
};

template <class Format, class Coding = CodingOf<Avx512Vnni, Format>>
struct AmxInt8Matmul : TiledMatmul<Avx512Vnni, Format, AmxTile<Coding>> {
  static void multiply(const Batch& batch, int64_t begin, int64_t end) {
    const TileScope tiles(Coding::kRun);
    AmxInt8Matmul::TiledMatmul::multiply(batch, begin, end);
  }
};

}  // namespace ferrule::cpu
