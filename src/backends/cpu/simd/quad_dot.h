// The `Dot` of dot.h, for processors that add four int8 products to a 32-bit sum in one instruction.
#pragma once

#include "backends/cpu/simd/dot.h"

namespace ferrule::cpu {

/// With `kUnsignedWeights`, `Simd::add_quads` reads weights as unsigned, so signed ones are raised by 128.
template <class Simd, bool kUnsignedWeights>
struct QuadDot {
  using Words = typename Simd::Words;

  template <class Format>
  static constexpr CodeRange range() {
    return Format::kSignedCodes ? CodeRange::kSigned : CodeRange::kWide;
  }

  template <class Format>
  static constexpr int run_length() {
    return Format::kGroupSize;
  }

  template <CodeRange kRange>
  static FERRULE_INLINE uint32_t seed(Array<uint32_t, 2> halves, uint32_t bias) {
    return -(kRange == CodeRange::kSigned && kUnsignedWeights ? 128 : bias) * (halves[0] + halves[1]);
  }

  template <CodeRange kRange>
  static FERRULE_INLINE Words start(uint32_t seed) {
    return kRange == CodeRange::kSigned && !kUnsignedWeights ? Words{} : Simd::splat(seed);
  }

  template <CodeRange kRange>
  static FERRULE_INLINE Words add(Words sum, Words weights, Words token) {
    return Simd::add_quads(sum, kRange == CodeRange::kSigned && kUnsignedWeights ? weights ^ 0x80808080U : weights,
                           token);
  }

  template <CodeRange kRange>
  static FERRULE_INLINE typename Simd::Ints finish(Words sum) {
    return bit_cast<typename Simd::Ints>(sum);
  }
};

}  // namespace ferrule::cpu
