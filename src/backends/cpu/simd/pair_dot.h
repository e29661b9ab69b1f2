// Sums of int8 products for processors that can only add them in pairs, to 16 bits.
#pragma once

#include "backends/cpu/simd/dot.h"

namespace ferrule::cpu {

template <class Simd>
struct PairDot {
  using Words = typename Simd::Words;
  using Shorts = typename Simd::Shorts;

  /// Unsigned codes are summed in 16-bit halves that may wrap on the way. Only the total, with the bias taken off,
  /// must fit, and each half takes half of the run.
  template <class Format>
  static constexpr int run_length() {
    constexpr int kLargest = max_of(kCentreOf<Format>, Format::kMaxCode - kCentreOf<Format>) * 127;
    static_assert(Format::kSignedCodes || kLargest * 8 <= INT16_MAX, "describe such wide codes as signed");
    return Format::kSignedCodes || kLargest * 16 <= INT16_MAX ? Format::kGroupSize : 16;
  }

  /// `halves` are the sums of the token's codes 0 and 1, and 2 and 3, of every 4.
  template <bool kSigned>
  static FERRULE_INLINE uint32_t seed(Array<uint32_t, 2> halves, uint32_t bias) {
    return (-bias * halves[0] & 0xffffU) | (-bias * halves[1] << 16);
  }

  template <bool kSigned>
  static FERRULE_INLINE Words start(uint32_t seed) {
    return kSigned ? Words{} : Simd::splat(seed);
  }

  template <bool kSigned>
  static FERRULE_INLINE Words add(Words sum, Words weights, Words token) {
    if constexpr (kSigned) {
      return Simd::in_order(sum + bit_cast<Words>(Simd::add_halves(Simd::signed_pairs(weights, token))));
    } else {
      return Simd::in_order(bit_cast<Words>(bit_cast<Shorts>(sum) + Simd::unsigned_pairs(weights, token)));
    }
  }

  template <bool kSigned>
  static FERRULE_INLINE typename Simd::Ints finish(Words sum) {
    return kSigned ? bit_cast<typename Simd::Ints>(sum) : Simd::add_halves(bit_cast<Shorts>(sum));
  }
};

}  // namespace ferrule::cpu
