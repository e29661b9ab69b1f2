// Dequantises a weight into the A operand of `wgmma`, two values at a time in bf16 arithmetic.
//
// The values keep their order, so TMA can read the tokens as they are. Of every 8 values of a row, the four threads
// that share the row each take two. Each thread works out the scales of one slice in four, and shuffles pass them on.
//
// A code needs no conversion: as the bits of a bf16 it is a subnormal, and reads as code * 2^-133. The scale can undo
// only part of that factor. The epilogue multiplies the accumulators by the rest.
#pragma once

#include "backends/cuda/gemm/weight_ring.cuh"
#include "backends/cuda/gemm/wgmma_gemm_layout.h"
#include "backends/cuda/primitives/mma.cuh"
#include "backends/simt/gemm/token_slice.h"
#include "formats/all.h"

namespace ferrule::cuda {

/// A thread's fragments for the four MMAs of an atom.
using AtomFragments = Array<Words4, kAtomValues / 16>;

/// Of every 16 bytes, it gives the four that a thread's fragment needs, as word 0.
template <class Format>
struct PairBlock : simt::LocalBlock<Simt, Format> {
  static FERRULE_INLINE int first() { return Simt::lane() % 4 * 2; }

  FERRULE_INLINE Array<uint32_t, 4> words(int at, int shift) const {
    const uint8_t* bytes = this->local + this->start + first() + at;
    const auto pair = [&](int i) -> uint32_t {
      if constexpr (Format::kAlignment == 1) return bytes[i + 1] * 256 + bytes[i];
      return *reinterpret_cast<const uint16_t*>(bytes + i);
    };
    const uint32_t word = pair(8) * 0x10000U + pair(0);
    return {shift >= 0 ? word >> shift : word << -shift};
  }

  FERRULE_INLINE uint32_t value_bits(int at) const {
    const uint32_t bits = this->word(at) >> first();
    return (bits & 0x00030003U) | (bits >> 6 & 0x000c000cU);
  }
};

/// The arithmetic that makes two codes two values.
template <class Format>
class PairScaling {
  /// MXFP4's scales need all of the exponent, so its codes go under the exponent of 128.
  static constexpr bool kSubnormal = Format::kType != QuantType::kMXFP4;
  static constexpr int kBias = Format::kSignedCodes ? 128 : Format::kCodeBias;
  /// A rounded scale would add a tenth to the error of codes this fine, so it is the sum of two numbers.
  static constexpr bool kSplitsScale = Format::kType == QuantType::kQ8_0;
  /// The code nearest to zero comes off first, unless its product with the rounded scale is exact. Otherwise the
  /// rounding of a large offset would go into every value.
  static constexpr bool kCentres = Format::kHasOffset || kSplitsScale || (kSubnormal && (kBias & (kBias - 1)) != 0);
  static constexpr float kScaleFactor = kSubnormal ? 0x1p104F : 1.0F;

 public:
  static constexpr float kSumFactor = kSubnormal ? 0x1p29F : 1.0F;

  uint32_t terms;  // The scale in the low half, and what is added in the high one.
  uint32_t centre = kBias;

  template <class Scaling>
  static FERRULE_INLINE PairScaling of(const Scaling& scaling) {
    const float scale = scaling.scale * kScaleFactor;
    if constexpr (Format::kHasOffset) {
      const float share = __saturatef(scaling.offset * Simt::reciprocal(scaling.scale) * (-1.0F / Format::kMaxCode));
      const float biased = Simt::fma(share, Format::kMaxCode, 0x1p23F);
      const float rest = Simt::fma(scaling.scale, biased - 0x1p23F, scaling.offset);
      return {round_pair<BFloat16>(scale, rest * (1 / kSumFactor)), bit_cast<uint32_t>(biased)};
    } else if constexpr (kSplitsScale) {
      const auto upper = bit_cast<float>(bit_cast<uint32_t>(scale) & 0xffff0000U);
      return {round_pair<BFloat16>(upper, scale - upper)};
    } else {
      constexpr float kOffset = kCentres ? 0 : -(kSubnormal ? kBias : 128 + kBias) / kSumFactor;
      return {round_pair<BFloat16>(scale, scaling.scale * kOffset)};
    }
  }

  /// That of the thread which is number `member` of the four.
  FERRULE_INLINE PairScaling of_member(int member) const {
    const auto from = [&](uint32_t word) { return __shfl_sync(0xffffffffU, word, member, 4); };
    return {from(terms), Format::kHasOffset ? from(centre) : kBias};
  }

  /// From the first two of a word's codes, or from the others.
  FERRULE_INLINE uint32_t values(uint32_t codes, int half) const {
    constexpr uint32_t kMinusOnes = 0xbf80bf80U;
    uint32_t pair = __byte_perm(Format::kSignedCodes ? codes ^ 0x80808080U : codes, kSubnormal ? 0 : 0x43,
                                half == 0 ? 0x4140 : 0x4342);
    if constexpr (kCentres) pair = fma(low(centre), kMinusOnes, pair);
    return fma(pair, low(terms), kSplitsScale ? fma(pair, high(terms), 0x80008000U) : high(terms));
  }

 private:
  static FERRULE_INLINE uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
  /// In this form the assembler makes the copy a part of the multiplication.
  static FERRULE_INLINE uint32_t low(uint32_t word) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(word));
    return word;
  }
  static FERRULE_INLINE uint32_t high(uint32_t word) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }" : "+r"(word));
    return word;
  }
};

/// A warp's 16 rows of one chunk.
template <class Format>
class PairFragments {
  static constexpr int kGroups = formats::kSliceSize / Format::kGroupSize;
  using Scaling = PairScaling<Format>;

 public:
  using Operand = BFloat16;
  static constexpr int kStages = 2;
  using Ring = WeightRing<Format, kStages, kTileRows>;
  static constexpr float kSumFactor = Scaling::kSumFactor;

  /// Where a format cannot be unpacked in parts, each thread unpacks a whole slice, and the codes change threads here.
  struct alignas(16) Exchange {
    uint8_t codes[Format::kSplitsByWords ? 1 : kTileRows][kStepValues + 16];
  };

  FERRULE_INLINE PairFragments(const Ring& ring, Exchange& exchange, int stage, int chunk)
      : ring_(ring), exchange_(exchange), stage_(stage), chunk_(chunk) {
    FERRULE_UNROLL
    for (int i = 0; i < 2 * kSteps; ++i) {
      const int slice = i / 2 * 4 + Simt::lane() % 4;
      const auto scalings = ring.scalings(ring.block(stage, chunk, slice, i % 2), chunk, slice);
      FERRULE_UNROLL
      for (int group = 0; group < kGroups; ++group) own_[i / 2][i % 2][group] = Scaling::of(scalings[group]);
    }
  }

  /// The atoms must be asked for in order.
  FERRULE_INLINE AtomFragments of(int atom) const {
    if constexpr (!Format::kSplitsByWords) {
      if (atom % 2 == 0) exchange_step(atom / 2);
    }
    AtomFragments fragments;
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int slice = 2 * atom + i / 2;
      const int odd = i % 2;
      const Array<uint32_t, 2> codes = codes_of(slice, odd);
      Scaling scaling{};
      FERRULE_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (half < kGroups) scaling = own_[slice / 4][odd][half].of_member(slice % 4);
        fragments[i / 2 * 2 + half][odd] = scaling.values(codes[half], 0);
        fragments[i / 2 * 2 + half][odd + 2] = scaling.values(codes[half], 1);
      }
    }
    return fragments;
  }

 private:
  static constexpr int kSteps = Ring::kChunk / kStepValues;

  FERRULE_INLINE Array<uint32_t, 2> codes_of(int slice, int odd) const {
    if constexpr (Format::kSplitsByWords) {
      const auto codes =
          Format::codes(PairBlock<Format>{ring_.block(stage_, chunk_, slice, odd)}, slice % Format::kSlices);
      return {codes[0], codes[4]};
    } else {
      const uint8_t* row = exchange_.codes[8 * odd + Simt::lane() / 4];
      return *reinterpret_cast<const Array<uint32_t, 2>*>(
          __builtin_assume_aligned(row + 32 * (Simt::lane() % 4) + 8 * (slice % 4), 8));
    }
  }

  FERRULE_INLINE void exchange_step(int step) const {
    const int slice = 4 * step + Simt::lane() % 4;
    Simt::sub_group_barrier();
    FERRULE_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const auto codes = Format::codes(ring_.block(stage_, chunk_, slice, odd), slice % Format::kSlices);
      FERRULE_UNROLL
      for (int member = 0; member < 4; ++member) {
        const auto word = [&](int first) {
          return __byte_perm(codes[first + member / 2], codes[first + member / 2 + 2],
                             member % 2 == 0 ? 0x5410 : 0x7632);
        };
        *reinterpret_cast<uint2*>(&exchange_.codes[8 * odd + Simt::lane() / 4][32 * member + 8 * (slice % 4)]) =
            make_uint2(word(0), word(4));
      }
    }
    Simt::sub_group_barrier();
  }

  const Ring& ring_;
  Exchange& exchange_;
  int stage_;
  int chunk_;
  Scaling own_[kSteps][2][kGroups];
};

/// 16-bit floats are the operand as they are. The weight has a tensor map, so they are zeros past a row's end.
template <class T>
class PairFragments<simt::FloatFormat<T>> {
 public:
  using Operand = T;
  static constexpr int kStages = 4;
  using Ring = WeightRing<simt::FloatFormat<T>, kStages, kTileRows>;
  static constexpr float kSumFactor = 1;
  struct Exchange {};

  FERRULE_INLINE PairFragments(const Ring& ring, Exchange& /*exchange*/, int stage, int /*chunk*/)
      : row_(ring.stage(stage) + Simt::lane() % 16 * Ring::kPitch + Simt::lane() / 16 * 16) {}

  FERRULE_INLINE AtomFragments of(int /*atom*/) const {
    static_assert(Ring::kChunk == kAtomValues);
    return {load_matrices<false>(row_), load_matrices<false>(row_ + 32), load_matrices<false>(row_ + 64),
            load_matrices<false>(row_ + 96)};
  }

 private:
  const uint8_t* row_;
};

}  // namespace ferrule::cuda
