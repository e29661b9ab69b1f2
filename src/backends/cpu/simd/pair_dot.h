// Sums of int8 products for processors that can only add them in pairs, to 16 bits.
#pragma once

#include "backends/cpu/simd/dot.h"

namespace ferrule::cpu {

template <class Simd>
struct PairDot {
  using Words = typename Simd::Words;
  using Shorts = typename Simd::Shorts;

  /// Narrow codes are summed in 16-bit halves that may wrap on the way. Only the total, with the bias taken off, must
  /// fit, and each half takes half of the run.
  template <class Format>
  static constexpr CodeRange range() {
    if (Format::kSignedCodes) return CodeRange::kSigned;
    return kLargestProductOf<Format> * 8 <= INT16_MAX ? CodeRange::kNarrow : CodeRange::kWide;
  }

  template <class Format>
  static constexpr int run_length() {
    return range<Format>() != CodeRange::kNarrow || kLargestProductOf<Format> * 16 <= INT16_MAX ? Format::kGroupSize
                                                                                                : 16;
  }

  /// `halves` are the sums of the token's codes 0 and 1, and 2 and 3, of every 4.
  template <CodeRange kRange>
  static FERRULE_INLINE uint32_t seed(Array<uint32_t, 2> halves, uint32_t bias) {
    if constexpr (kRange == CodeRange::kWide) return -bias * (halves[0] + halves[1]);
    return (-bias * halves[0] & 0xffffU) | (-bias * halves[1] << 16);
  }

  template <CodeRange kRange>
  static FERRULE_INLINE Words start(uint32_t seed) {
    return kRange == CodeRange::kSigned ? Words{} : Simd::splat(seed);
  }

  template <CodeRange kRange>
  static FERRULE_INLINE Words add(Words sum, Words weights, Words token) {
    const Shorts pairs =
        kRange == CodeRange::kSigned ? Simd::signed_pairs(weights, token) : Simd::unsigned_pairs(weights, token);
    return Simd::in_order(kRange == CodeRange::kNarrow ? bit_cast<Words>(bit_cast<Shorts>(sum) + pairs)
                                                       : sum + bit_cast<Words>(Simd::add_halves(pairs)));
  }

  template <CodeRange kRange>
  static FERRULE_INLINE typename Simd::Ints finish(Words sum) {
    return kRange == CodeRange::kNarrow ? Simd::add_halves(bit_cast<Shorts>(sum)) : bit_cast<typename Simd::Ints>(sum);
  }
};

}  // namespace ferrule::cpu
