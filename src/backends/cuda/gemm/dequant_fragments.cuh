// Dequantises slices of a weight to bf16, straight into the registers of the tensor cores' A operand.
#pragma once

#include "backends/cuda/gemm/dequant_gemm_layout.h"
#include "backends/cuda/gemm/weight_ring.cuh"

namespace ferrule::cuda {

/// The start of shared memory. Each warp's ring of weights follows.
template <int kTokens>
struct alignas(128) DequantGemmHeader {
  uint8_t* targets[kTokens];  // Each token's row of results, or null.
};

/// A thread's fragments of the A operand, for the 8 MMAs of a step.
using Fragments = Array<Array<uint32_t, 4>, formats::kSliceWords>;

/// One byte permutation makes a code a float, and one exact multiply-add makes that float the weight's value.
///
/// Placed under the exponent of 128, a byte below 128 reads as 128 + code, and a small bias comes off exactly. A
/// format's offset would not come off exactly, so such formats and signed codes go under a zero exponent, and read as
/// code * 2^-133. The scale can undo only part of that factor. The epilogue multiplies the accumulators by the rest.
template <class Format>
struct CodeFloats {
  static constexpr bool kSubnormal = Format::kHasOffset || Format::kSignedCodes;
  static constexpr float kSumFactor = kSubnormal ? 0x1p28F : 1.0F;

  float scale;
  float offset;

  template <class Scaling>
  FERRULE_INLINE explicit CodeFloats(const Scaling& scaling) {
    constexpr float kBias = Format::kSignedCodes ? 128 : 128 + Format::kCodeBias;
    scale = kSubnormal ? scaling.scale * 0x1p105F : scaling.scale;
    offset = Format::kHasOffset ? scaling.offset * (1 / kSumFactor) : scaling.scale * (-kBias / kSumFactor);
  }

  /// Two of a word's four codes, as bf16.
  FERRULE_INLINE uint32_t pair(uint32_t codes, int first) const {
    const auto value = [&](int byte) {
      const uint32_t bits = formats::pick_bytes(Format::kSignedCodes ? codes ^ 0x80808080U : codes,
                                                kSubnormal ? 0 : 0x43000000U, 0x7044 | byte << 8);
      return Simt::fma(bit_cast<float>(bits), scale, offset);
    };
    return round_pair<BFloat16>(value(first), value(first + 1));
  }
};

template <class Format, class Ring>
FERRULE_INLINE Fragments fragments_of(const Ring& ring, int stage, int chunk, int step) {
  const int slice = 4 * step + Simt::lane() % 4;
  Fragments fragments;
  FERRULE_UNROLL
  for (int odd = 0; odd < 2; ++odd) {
    const auto block = ring.block(stage, chunk, slice, odd);
    const auto codes = Format::codes(block, slice % Format::kSlices);
    const auto scalings = ring.scalings(block, chunk, slice);
    FERRULE_UNROLL
    for (int word = 0; word < formats::kSliceWords; ++word) {
      const CodeFloats<Format> floats(scalings[4 * word / Format::kGroupSize]);
      fragments[word][odd] = floats.pair(codes[word], 0);
      fragments[word][odd + 2] = floats.pair(codes[word], 2);
    }
  }
  return fragments;
}

}  // namespace ferrule::cuda
