// AVX-512 F, BW, DQ and VL, and the same with VNNI.
#pragma once

// GCC 12 takes the undefined operands in its own header for uninitialised ones.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "backends/cpu/simd/pair_dot.h"
#include "backends/cpu/simd/quad_dot.h"

namespace ferrule::cpu {

struct Avx512 : Vectors<16> {
  using Dot = PairDot<Avx512>;
  static constexpr int kTileTokens = 8;

  static FERRULE_INLINE Floats load(const float* values) { return _mm512_loadu_ps(values); }
  static FERRULE_INLINE Floats load(const Half* values) { return _mm512_cvtph_ps(load_unaligned<__m256i>(values)); }
  static FERRULE_INLINE Floats load(const BFloat16* values) {
    return bit_cast<Floats>(bit_cast<Words>(_mm512_cvtepu16_epi32(load_unaligned<__m256i>(values))) << 16);
  }

  static FERRULE_INLINE void store(float* to, Floats values) { _mm512_storeu_ps(to, values); }
  static FERRULE_INLINE void store(Half* to, Floats values) { store_unaligned(to, halves(values)); }
  static FERRULE_INLINE void store(BFloat16* to, Floats values) {
    store_unaligned(to, _mm512_cvtepi32_epi16(raw(bfloat16_bits<Avx512>(values))));
  }

  static FERRULE_INLINE Words pack(Half /*type*/, Floats first, Floats second) {
    return bit_cast<Words>(_mm512_inserti64x4(_mm512_castsi256_si512(halves(first)), halves(second), 1));
  }
  /// The processor's own conversion would flush subnormals.
  static FERRULE_INLINE Words pack(BFloat16 /*type*/, Floats first, Floats second) {
    const __m512i lower_first = _mm512_set4_epi32(0x0f0e0b0a, 0x07060302, 0x0d0c0908, 0x05040100);
    const __m512i a = _mm512_shuffle_epi8(raw(first), lower_first);
    const __m512i b = _mm512_shuffle_epi8(raw(second), lower_first);
    const __m512i even = _mm512_setr_epi64(0, 2, 4, 6, 8, 10, 12, 14);
    return bit_cast<Words>(round_upper_halves(bit_cast<Shorts>(_mm512_permutex2var_epi64(a, even + 1, b)),
                                              bit_cast<Shorts>(_mm512_permutex2var_epi64(a, even, b))));
  }

  static FERRULE_INLINE void stream(void* to, Words words) {
    _mm512_stream_si512(static_cast<__m512i*>(to), raw(words));
  }
  static FERRULE_INLINE void end_streams() { _mm_sfence(); }

  static FERRULE_INLINE void store_bytes(uint8_t* to, Words words) {
    store_unaligned(to, _mm512_cvtepi32_epi8(raw(words)));
  }

  static FERRULE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static FERRULE_INLINE Floats clamp(Floats values, Floats least, Floats most) {
    return _mm512_min_ps(most, _mm512_max_ps(least, values));
  }

  /// What is left beyond the nearest whole number.
  static FERRULE_INLINE Floats fraction(Floats values) { return _mm512_reduce_ps(values, _MM_FROUND_NO_EXC); }
  /// values * 2^wholes
  static FERRULE_INLINE Floats scale(Floats values, Floats wholes) { return _mm512_scalef_ps(values, wholes); }

  template <bool kSigned>
  static FERRULE_INLINE Floats widen_bytes(const void* bytes) {
    const auto packed = load_unaligned<__m128i>(bytes);
    return _mm512_cvtepi32_ps(kSigned ? _mm512_cvtepi8_epi32(packed) : _mm512_cvtepu8_epi32(packed));
  }

  static FERRULE_INLINE Ints store_rounded(int8_t* to, Floats values) {
    const __m512i rounded = _mm512_cvtps_epi32(values);
    store_unaligned(to, _mm512_cvtepi32_epi8(rounded));
    return bit_cast<Ints>(rounded);
  }

  static FERRULE_INLINE Words load_bytes(const uint8_t* bytes) {
    return bit_cast<Words>(_mm512_cvtepu8_epi32(load_unaligned<__m128i>(bytes)));
  }
  static FERRULE_INLINE Words pick_bytes(Words table, Words picks) {
    return bit_cast<Words>(_mm512_shuffle_epi8(raw(table), raw(picks)));
  }

  static FERRULE_INLINE Floats low_half(Words words) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(raw(words))); }

  static FERRULE_INLINE Words lookup(const uint32_t* table, Words indices) {
    return bit_cast<Words>(_mm512_i32gather_epi32(raw(indices), table, 4));
  }

  static FERRULE_INLINE Array<Words, 4> transpose(const uint8_t* const* rows, int64_t at) {
    __m512i quads[4];
    FERRULE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto piece = [&](int row) FERRULE_INLINE_LAMBDA { return load_unaligned<__m128i>(rows[i + row] + at); };
      quads[i] = _mm512_mask_broadcast_i32x4(_mm512_castsi128_si512(piece(0)), 0x00f0, piece(4));
      quads[i] = _mm512_mask_broadcast_i32x4(quads[i], 0x0f00, piece(8));
      quads[i] = _mm512_mask_broadcast_i32x4(quads[i], 0xf000, piece(12));
    }
    const __m512i low01 = _mm512_unpacklo_epi32(quads[0], quads[1]);
    const __m512i low23 = _mm512_unpacklo_epi32(quads[2], quads[3]);
    const __m512i high01 = _mm512_unpackhi_epi32(quads[0], quads[1]);
    const __m512i high23 = _mm512_unpackhi_epi32(quads[2], quads[3]);
    return {bit_cast<Words>(_mm512_unpacklo_epi64(low01, low23)), bit_cast<Words>(_mm512_unpackhi_epi64(low01, low23)),
            bit_cast<Words>(_mm512_unpacklo_epi64(high01, high23)),
            bit_cast<Words>(_mm512_unpackhi_epi64(high01, high23))};
  }

  static FERRULE_INLINE Shorts unsigned_pairs(Words weights, Words token) {
    return bit_cast<Shorts>(_mm512_maddubs_epi16(raw(weights), raw(token)));
  }
  /// The instruction wants one side unsigned, so the weights' signs move to the token, whose codes are never -128.
  static FERRULE_INLINE Shorts signed_pairs(Words weights, Words token) {
    const __m512i flipped = _mm512_mask_sub_epi8(raw(token), _mm512_movepi8_mask(raw(weights)), __m512i{}, raw(token));
    return bit_cast<Shorts>(_mm512_maddubs_epi16(_mm512_abs_epi8(raw(weights)), flipped));
  }
  static FERRULE_INLINE Ints add_halves(Shorts halves) {
    return bit_cast<Ints>(_mm512_madd_epi16(raw(halves), _mm512_set1_epi16(1)));
  }

  /// Stops the compiler from regrouping a chain of integer additions, which would spill their terms.
  static FERRULE_INLINE Words in_order(Words sum) {
    asm("" : "+v"(sum));
    return sum;
  }

 protected:
  template <class Vector>
  static FERRULE_INLINE __m512i raw(Vector vector) {
    return bit_cast<__m512i>(vector);
  }

  static FERRULE_INLINE __m256i halves(Floats values) { return _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT); }
};

#ifdef __AVX512VNNI__
struct Avx512Vnni : Avx512 {
  using Dot = QuadDot<Avx512Vnni, true>;

  static FERRULE_INLINE Words add_quads(Words sum, Words weights, Words token) {
    return bit_cast<Words>(_mm512_dpbusd_epi32(raw(sum), raw(weights), raw(token)));
  }
};
#endif

}  // namespace ferrule::cpu
